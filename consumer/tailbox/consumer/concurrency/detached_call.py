"""A handler call that starts without a transaction, and joins one when it returns or first needs the database."""

import asyncio
import contextvars
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any
from uuid import UUID

from msgspec.structs import replace

from tailbox.clients import tracing
from tailbox.clients.watchdog import HandlerTimeout, raise_in_thread
from tailbox.codec.records import MUTED, Record
from tailbox.consumer.async_tx import AsyncCall
from tailbox.consumer.batch.failures import ForeignWriteError
from tailbox.consumer.batch.scope import NO_CALL, HandlerScope, active_scope, derive_effect_key
from tailbox.consumer.composition import refuse_awaitable
from tailbox.consumer.event_loop import CoroutineFactory, ThreadBridge
from tailbox.consumer.handlers import Handler
from tailbox.consumer.orm.session import Session
from tailbox.consumer.tx import DetachedTx
from tailbox.consumer.writes.buffer import Write
from tailbox.event import Event
from tailbox.producer.metadata import active_tx, is_emit_muted


class CallAbandonedError(BaseException):
    """Ends a call whose result is no longer needed. Not an Exception, so that the handler does not catch it."""


class DetachedCall:
    """Until it is attached, it stands in for the HandlerScope and the Session, and records what the handler queues."""

    prepare_statement = None
    watch = None

    def __init__(
        self,
        record: Record,
        handler: Handler,
        template: Session,
        create_tx: Callable[[DetachedCall], DetachedTx],
        request_transaction: Callable[[DetachedCall], None],
    ) -> None:
        """`template` is a session whose settings this call shares. Its connection is not used."""
        self.record = record
        self.handler = handler
        self.event: Event = record.event
        self.event_loop = template.event_loop
        self.state = template.state
        self._template = template
        self._request_transaction = request_transaction
        self._writes: list[Write] = []
        self._hooks: list[Callable[[], object]] = []
        self._effects: list[tuple[str, Event, str, str]] = []
        self._effect_counts: defaultdict[tuple[UUID, str], int] = defaultdict(int)
        # One task of the handler may queue something while a connection's thread attaches the call for another.
        self._lock = threading.Lock()
        self._orm_session: Any = None
        self._bridge: ThreadBridge | None = None
        self._attached: threading.Event | None = None
        self._runner: asyncio.Task[Any] | threading.Thread | None = None
        self._scope: HandlerScope | None = None
        self._session: Session | None = None
        self._is_abandoned = False
        self.call_index = 0
        self.is_interrupted = False  # it has passed its deadline
        self.started_at = time.monotonic()
        self.seconds = 0.0
        self.error: BaseException | None = None
        self.needs_own_transaction = False  # it must run again, in a transaction from its start
        self.is_consumed = False  # a batch must call the handler itself, instead of joining this call
        self.is_muted = (lambda: True) if record.flags & MUTED else None
        self._tx = create_tx(self)

    # The handler's side.

    def run_on_thread(self, context: contextvars.Context) -> None:
        self._runner = threading.current_thread()
        try:
            try:
                context.run(self._call_plain_handler)
            finally:
                with self._lock:  # so that no interruption reaches this thread's next call
                    self._runner = None
        except BaseException as error:
            self.error = self.error or error
        self.seconds = time.monotonic() - self.started_at

    def _call_plain_handler(self) -> None:
        with self._prepare():
            refuse_awaitable(self.handler.function(self.event, self._tx))

    async def run_on_loop(self) -> None:
        self._runner = asyncio.current_task()
        try:
            with self._prepare():
                await AsyncCall(self._tx, self._run_sync, self.get_orm_session).run(self.handler.function, self.event)
        except BaseException as error:
            self.error = self.error or error
        self._runner = None
        self.seconds = time.monotonic() - self.started_at

    def _prepare(self) -> Any:
        """Returns the tracing span. The context is this call's own, so its variables need no reset."""
        if self._is_abandoned:
            raise CallAbandonedError
        active_scope.set(self)
        active_tx.set(self._tx)
        if self.is_muted:
            is_emit_muted.set(self.is_muted)
        try:
            self.event = replace(self.event, payload=self.handler.decode(self.record.value or b""))
        except Exception:
            self.is_consumed = True  # the batch decodes it again, and classifies the failure
            raise
        return tracing.open_span([self.event]) if self.event.traceparent else nullcontext()

    def add_write(self, write: Write) -> None:
        with self._lock:
            if (scope := self._scope) is None:
                self._writes.append(write)
                return
        scope.add_write((write[0], write[1], scope.call_index))

    def add_hook(self, hook: Callable[[], object]) -> None:
        with self._lock:
            if self._scope is None:
                self._hooks.append(hook)
            else:
                self._scope.add_hook(hook)

    def add_effect(self, consumer: str, event: Event, name: str, payload: str) -> UUID:
        with self._lock:
            if self._scope is not None:
                return self._scope.add_effect(consumer, event, name, payload)
            self._effects.append((consumer, event, name, payload))
            self._effect_counts[event.id, name] += 1
            return derive_effect_key(consumer, event, name, self._effect_counts[event.id, name])

    def get_event(self, _call_index: int) -> Event:
        return self.event

    @property
    def has_requested_transaction(self) -> bool:
        return self._bridge is not None

    def _open_bridge(self) -> ThreadBridge:
        with self._lock:
            if self._is_abandoned:
                raise CallAbandonedError
            if self._bridge is not None:
                return self._bridge
            self._attached, self._bridge = threading.Event(), ThreadBridge()
        self._request_transaction(self)
        return self._bridge

    async def _run_sync[T](self, function: Callable[..., T], /, *args: Any) -> T:
        return await self._open_bridge().run_sync(function, *args)

    def attach(self) -> tuple[HandlerScope, Session]:
        """Wait until a connection's thread has reached this call in a transaction."""
        self._open_bridge()
        assert self._attached is not None
        self._attached.wait()
        if self._is_abandoned or self._scope is None or self._session is None:
            raise CallAbandonedError
        return self._scope, self._session

    def get_orm_session(self, *, is_async: bool = False) -> Any:
        if self._is_abandoned or self.call_index == NO_CALL:
            raise CallAbandonedError
        with self._lock:
            if self._session is not None:
                return self._session.get_orm_session(is_async=is_async)
            if self._orm_session is None:
                self._orm_session = self._template.create_unbound_orm_session(self.attach)
            return self._orm_session.get_facade(is_async=is_async)

    def run_coroutine[T](self, create_coroutine: CoroutineFactory[T], watch: None = None) -> T:
        return self.event_loop.run_coroutine(create_coroutine)

    # What the guard against other connections needs of a scope.

    @property
    def connection(self) -> Any:
        return self._scope and self._scope.connection

    @property
    def database_identity(self) -> tuple[str, str]:
        return self._template.database_identity

    def fail(self, error: BaseException) -> None:
        self.error = self.error or error
        raise error

    def require_own_transaction(self) -> None:
        """The aggregate's earlier events may not have been committed, unless the call is attached."""
        if self._scope is None:
            self.needs_own_transaction = True
            raise CallAbandonedError

    # The engine's side.

    @property
    def has_orm_session(self) -> bool:
        return self._orm_session is not None

    @property
    def has_returned(self) -> bool:
        return self.call_index == NO_CALL

    def finish(self) -> None:
        """Called when the handler has returned."""
        self.call_index = NO_CALL
        if self._bridge is not None:
            self._bridge.close()

    def abandon(self, error: BaseException | None = None) -> None:
        """Interrupt the handler, and refuse it the database from now on."""
        with self._lock:
            self._is_abandoned = True
            self.is_interrupted |= error is not None
            self.error = self.error or error or CallAbandonedError()
            if self._attached is not None and self._bridge is not None:
                self._attached.set()
                self._bridge.close()
            if isinstance(runner := self._runner, threading.Thread):
                if error is not None:
                    raise_in_thread(runner, HandlerTimeout)
            elif runner is not None:
                runner.get_loop().call_soon_threadsafe(runner.cancel)

    def join(self, session: Session) -> None:
        """Run as the handler of this call's event in a batch: pass on what was recorded, and wait for the rest."""
        scope = active_scope.get()
        assert isinstance(scope, HandlerScope)
        scope.detached_call_seconds = self.seconds
        if self.error is not None and not self.has_requested_transaction:
            self._raise_error(scope, self.error)
        with self._lock:
            for target, values, _ in self._writes:
                scope.add_write((target, values, scope.call_index))
            for hook in self._hooks:
                scope.add_hook(hook)
            for effect in self._effects:
                scope.add_effect(*effect)
            if self._orm_session is not None:
                self.is_consumed = True
                session.bind_orm_session(self._orm_session)
            if self._bridge is not None:
                self.is_consumed = True
                self._scope, self._session = scope, session
                self._tx.rebind(scope, session)
        if self._bridge is not None and self._attached is not None:
            self._attached.set()
            try:
                self._bridge.serve()
            except BaseException as error:
                self.abandon(error)
                raise
            if self.error is not None:
                self._raise_error(scope, self.error)

    @staticmethod
    def _raise_error(scope: HandlerScope, error: BaseException) -> None:
        if isinstance(error, ForeignWriteError):
            scope.fail(error)
        raise error
