"""The recent values of the main metrics, for the charts of the live view and the console."""

from collections.abc import Callable, Iterator

import msgspec

from tailbox_cli.diagnostics.checks.slot import forecast_slot_loss
from tailbox_cli.diagnostics.snapshot import PipelineSnapshot
from tailbox_cli.formatting import format_bytes, format_duration

type _Sample = tuple[str, float | None, Callable[[float], str]]

_format_number = "{:,.0f}".format


class Series(msgspec.Struct, frozen=True):
    label: str
    values: tuple[float, ...]  # oldest first, and never empty
    format_value: Callable[[float], str]


def _format_latency(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else format_duration(seconds)


class MetricHistory:
    """One thread adds snapshots, and any thread may list the series."""

    def __init__(self, length: int) -> None:
        self._length = length
        self._series: dict[str, Series] = {}
        self._previous_total: tuple[float, int] | None = None

    def list_series(self) -> list[Series]:
        return list(self._series.values())

    def add_snapshot(self, snapshot: PipelineSnapshot, now: float, latency_seconds: float | None = None) -> None:
        """A metric that `snapshot` lacks loses its series, so that no stale value passes as current."""
        updated = {}
        for label, value, format_value in self._iter_samples(snapshot, now, latency_seconds):
            if value is not None:
                earlier = self._series[label].values if label in self._series else ()
                updated[label] = Series(label, (*earlier, value)[-self._length :], format_value)
        self._series = updated

    def _measure_throughput(self, snapshot: PipelineSnapshot, now: float) -> float | None:
        previous = self._previous_total
        self._previous_total = None if snapshot.record_counts is None else (now, sum(snapshot.record_counts.values()))
        if previous is None or self._previous_total is None:
            return None
        return max(0, self._previous_total[1] - previous[1]) / (now - previous[0])

    def _iter_samples(self, snapshot: PipelineSnapshot, now: float, latency_seconds: float | None) -> Iterator[_Sample]:
        yield "published per second", self._measure_throughput(snapshot, now), _format_number
        yield "publication latency", latency_seconds, _format_latency
        if outbox := snapshot.outbox:
            yield "undelivered events", outbox.backlog.event_count, _format_number
            yield "oldest undelivered", outbox.backlog.oldest_age_seconds, format_duration
        if slot := snapshot.slot:
            yield "retained WAL", slot.retained_bytes, format_bytes
            yield "slot lag", slot.lag_bytes, format_bytes
            yield "slot's time left if stalled", forecast_slot_loss(snapshot), format_duration
        for consumer in snapshot.consumers:
            yield f"{consumer.name} lag", consumer.lag, _format_number
            yield f"{consumer.name} parked", consumer.parked_count, _format_number
