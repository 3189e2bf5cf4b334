"""Carries an OpenTelemetry trace from emit to the handler, in programs that use OpenTelemetry."""

import functools
import sys
from contextlib import AbstractContextManager, nullcontext

lazy from opentelemetry import trace
lazy from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tailbox.event import Event


def is_active() -> bool:
    return "opentelemetry.trace" in sys.modules


@functools.cache
def _get_propagator() -> TraceContextTextMapPropagator:
    return TraceContextTextMapPropagator()


@functools.lru_cache(maxsize=1)
def _get_tracer(provider: trace.TracerProvider) -> trace.Tracer:
    return provider.get_tracer("tailbox")


def get_current_traceparent() -> str | None:
    if not is_active():
        return None
    carrier: dict[str, str] = {}
    _get_propagator().inject(carrier)
    return carrier.get("traceparent")


def open_span(events: list[Event]) -> AbstractContextManager[object]:
    """Return a span that continues one event's trace, or that links to those of several."""
    if not is_active():
        return nullcontext()
    parents = [_get_propagator().extract({"traceparent": event.traceparent}) for event in events if event.traceparent]
    if not parents:
        return nullcontext()
    tracer, name = _get_tracer(trace.get_tracer_provider()), f"process {events[0].type}"
    if len(events) == 1:
        span = tracer.start_span(name, parents[0], trace.SpanKind.CONSUMER, {"messaging.message.id": str(events[0].id)})
    else:
        links = [trace.Link(trace.get_current_span(parent).get_span_context()) for parent in parents]
        span = tracer.start_span(name, kind=trace.SpanKind.CONSUMER, links=links)
    return trace.use_span(span, end_on_exit=True)
