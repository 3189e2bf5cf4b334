"""Combining the middleware and the handlers of one event type into a single handler.

The result is async only if every part is. Otherwise it is plain, and runs its async parts on the event loop.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from tailbox.consumer.handlers import Handler
from tailbox.consumer.signatures import is_async_function
from tailbox.event import Event

# The event, the tx, and the payload as each handler's own type.
type _Step = Callable[[Event, Any, Sequence[Any]], Any]


def refuse_awaitable(result: object) -> None:
    """A decorator without functools.wraps hides an `async def` at registration."""
    if inspect.isawaitable(result):
        getattr(result, "close", lambda: None)()
        raise TypeError("a plain function returned an awaitable, which nothing awaits; declare it with `async def`")


def wrap_as_plain(handler: Handler) -> Callable[[Any, Any], object]:
    """Return a function that takes a Tx, and that has finished when it returns."""
    if handler.is_async:
        return lambda argument, tx: tx.run_async(lambda async_tx: handler.function(argument, async_tx))
    return handler.function


def _build_argument(handler: Handler, position: int, event: Event, payloads: Sequence[Any]) -> Any:
    """Middleware sees the first handler's payload, and may have replaced it."""
    own_event = replace(event, payload=payloads[position]) if position else event
    return [own_event] if handler.takes_batch else own_event


def _chain_plain_handlers(handlers: Sequence[Handler]) -> _Step:
    functions = list(map(wrap_as_plain, handlers))
    if len(handlers) == 1 and not handlers[0].takes_batch:
        (function,) = functions

        def call_handler(event: Event, tx: Any, _: Sequence[Any]) -> None:
            if (result := function(event, tx)) is not None:
                refuse_awaitable(result)

        return call_handler

    def call_handlers(event: Event, tx: Any, payloads: Sequence[Any]) -> None:
        for position, handler in enumerate(handlers):
            if (result := functions[position](_build_argument(handler, position, event, payloads), tx)) is not None:
                refuse_awaitable(result)

    return call_handlers


def _chain_async_handlers(handlers: Sequence[Handler]) -> _Step:
    async def call_handlers(event: Event, tx: Any, payloads: Sequence[Any]) -> None:
        for position, handler in enumerate(handlers):
            await handler.function(_build_argument(handler, position, event, payloads), tx)

    return call_handlers


def _apply_middleware(middleware: Callable[..., Any], next_step: _Step) -> _Step:
    """Both are plain, or both are async."""

    def call_middleware(event: Event, tx: Any, payloads: Sequence[Any]) -> Any:
        return middleware(event, tx, lambda event=event, tx=tx: next_step(event, tx, payloads))

    return call_middleware


def _apply_async_middleware_to_plain(middleware: Callable[..., Any], next_step: _Step) -> _Step:
    def call_next(event: Event, async_tx: Any, payloads: Sequence[Any]) -> Any:
        return async_tx.run_sync(lambda tx: refuse_awaitable(next_step(event, tx, payloads)))

    call_middleware = _apply_middleware(middleware, call_next)
    return lambda event, tx, payloads: tx.run_async(lambda async_tx: call_middleware(event, async_tx, payloads))


def compose_handlers(handlers: Sequence[Handler], middleware: Sequence[Callable[..., object]]) -> Handler:
    """The first middleware is the outermost. A batch handler that is not alone gets one event at a time."""
    first = handlers[0]
    if len(handlers) == 1 and not middleware:
        return first
    is_async = all(handler.is_async for handler in handlers) and all(map(is_async_function, middleware))
    step = _chain_async_handlers(handlers) if is_async else _chain_plain_handlers(handlers)
    for function in reversed(middleware):
        is_same_kind = is_async_function(function) == is_async
        step = (_apply_middleware if is_same_kind else _apply_async_middleware_to_plain)(function, step)
    composed = replace(first, takes_batch=False, is_async=is_async, origin=first.function)
    if len(handlers) == 1:
        composed.function = lambda event, tx: step(event, tx, ())
    else:
        # Each handler decodes a payload of its own, so none sees another's changes to it.
        composed.has_several_payloads = True
        composed.decode = lambda value: [handler.decode(value) for handler in handlers]
        composed.function = lambda event, tx: step(replace(event, payload=event.payload[0]), tx, event.payload)
    return composed
