"""Router: the decorators that register handlers, effects and hooks."""

from collections.abc import Awaitable, Callable
from typing import Any

from tailbox.codec.payload_types import decoder_for
from tailbox.consumer.config import MAX_TIMEOUT_SECONDS
from tailbox.consumer.handlers import Call, Effect, Handler
from tailbox.consumer.registry import Registry
from tailbox.consumer.signatures import check_function, get_payload_type, is_async_function
from tailbox.errors import SetupError
from tailbox.event import Event
lazy from tailbox.consumer.async_tx import AsyncTx
lazy from tailbox.consumer.tx import Tx

type HandlerFunction[A] = Callable[[A, Tx], None] | Callable[[A, AsyncTx], Awaitable[None]]
type MiddlewareFunction = (
    Callable[[Event[Any], Tx, Callable[..., None]], None]
    | Callable[[Event[Any], AsyncTx, Callable[..., Awaitable[None]]], Awaitable[None]]
)
type ResetFunction = Callable[[Tx], None] | Callable[[AsyncTx], Awaitable[None]]
type _Registration = Callable[[Registry], None]


def _check_event_types(types: tuple[str, ...]) -> None:
    if not types or not all(isinstance(name, str) and name for name in types):
        raise SetupError('Name the event types, as in @consumer.on("OrderPlaced").')
    if patterns := [name for name in types if "*" in name]:
        raise SetupError(f"Event types are matched exactly, got {patterns[0]!r}. Name each type, or use on_any.")


class Router:
    """Collects registrations in one module, for a consumer in another to include. Any function may be async."""

    def __init__(self) -> None:
        self._registrations: list[_Registration] = []
        self._subscribers: list[Callable[[_Registration], None]] = []

    def _register(self, registration: _Registration) -> None:
        for subscriber in self._subscribers:
            subscriber(registration)
        self._registrations.append(registration)

    def include_router(self, router: Router) -> None:
        """Add what `router` has registered, and whatever it registers later."""
        if not isinstance(router, Router) or router is self:
            raise SetupError(f"router must be another tailbox.Router, got {router!r}.")
        Router._subscribe(router, self._register)

    def _subscribe(self, subscriber: Callable[[_Registration], None]) -> None:
        for registration in self._registrations:
            subscriber(registration)
        self._subscribers.append(subscriber)

    def on[F: HandlerFunction[Event[Any]]](self, *types: str, schema_version: int | None = None) -> Callable[[F], F]:
        """Register `handler(event, tx)` for these event types, in one schema version or in any."""
        _check_event_types(types)
        return lambda function: self._add_handler(function, types, schema_version, takes_batch=False)

    def on_batch[F: HandlerFunction[list[Event[Any]]]](
        self, *types: str, schema_version: int | None = None
    ) -> Callable[[F], F]:
        """Register `handler(events, tx)`, for set-based SQL. The list may hold an aggregate several times."""
        _check_event_types(types)
        return lambda function: self._add_handler(function, types, schema_version, takes_batch=True)

    def on_any[F: HandlerFunction[Event[Any]]](self, function: F) -> F:
        """Register `handler(event, tx)` for every event type, in addition to the type's own handlers."""
        return self._add_handler(function, (None,), None, takes_batch=False)

    def _add_handler[F: Callable[..., object]](
        self, function: F, types: tuple[str | None, ...], schema_version: int | None, *, takes_batch: bool
    ) -> F:
        check_function(function, "events" if takes_batch else "event", "tx")
        payload_type = get_payload_type(function)
        handler = Handler(function, decoder_for(payload_type), takes_batch, payload_type, is_async_function(function))

        def add_to_registry(registry: Registry) -> None:
            for event_type in types:
                registry.add_handler(event_type, schema_version, handler)

        self._register(add_to_registry)
        return function

    def middleware[F: MiddlewareFunction](self, function: F) -> F:
        """Register `function(event, tx, call_next)`, which runs around the handlers of every event."""
        check_function(function, "event", "tx", "call_next")
        self._register(lambda registry: registry.add_middleware(function))
        return function

    def on_error[F: Callable[[Event[Any], Any], object]](self, function: F) -> F:
        """Register `function(event, exception)`, which is called after each failed attempt has been stored."""
        check_function(function, "event", "exception")
        self._register(lambda registry: registry.error_hooks.append(function))
        return function

    def on_reset[F: ResetFunction](self, function: F) -> F:
        """Register `function(tx)`, which empties the consumer's tables in the transaction that starts a full replay."""
        check_function(function, "tx")
        call_hook: Callable[[Any], Any] = function
        handler = Handler(
            lambda _, tx: call_hook(tx), decoder_for(Any), False, Any, is_async_function(function), origin=function
        )
        self._register(lambda registry: registry.add_reset_handler(handler))
        return function

    def effect[F: Callable[[Call[Any]], object]](
        self,
        name: str,
        *,
        idempotent: bool = False,
        reconcile: Callable[[Call[Any]], bool | Awaitable[bool | None] | None] | None = None,
        timeout: float | None = None,
    ) -> Callable[[F], F]:
        """Register `function(call)`, which runs after the commit of a handler that called `tx.effect`.

        Say `idempotent=True` if the provider honours `call.key`. Otherwise a call of unknown outcome goes
        to `reconcile`, which answers whether it happened, or None to leave it to an operator.
        """
        if not isinstance(name, str):
            raise SetupError('Give each effect a name of its own, as in @consumer.effect("charge").')
        if timeout is not None and not 0 < timeout <= MAX_TIMEOUT_SECONDS:
            raise SetupError(f"timeout must be above 0 and at most {MAX_TIMEOUT_SECONDS:,} seconds, got {timeout!r}.")
        if reconcile:
            check_function(reconcile, "call")

        def register(function: F) -> F:
            check_function(function, "call")
            decode = decoder_for(get_payload_type(function))
            self._register(
                lambda registry: registry.add_effect(
                    name, Effect(function, decode, idempotent, reconcile, timeout or registry.handler_timeout)
                )
            )
            return function

        return register
