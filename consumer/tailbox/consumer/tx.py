"""Tx: a handler's view of the batch's transaction."""

from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from string.templatelib import Template
from typing import Any, override

import psycopg
from psycopg import sql
from psycopg.rows import TupleRow
lazy import sqlalchemy.orm

from tailbox.clients.postgres import Connection
from tailbox.codec import payloads
from tailbox.consumer.async_tx import AsyncCall, AsyncTx
from tailbox.consumer.batch.scope import NO_CALL, HandlerScope
from tailbox.consumer.event_loop import RunSync, is_on_event_loop
from tailbox.consumer.orm.session import Session
from tailbox.consumer.writes.buffer import Parameters, are_immutable_types, snapshot_parameters, snapshot_value
from tailbox.consumer.writes.statements import parse_statement, split_template
from tailbox.errors import SetupError
from tailbox.event import Event
from tailbox.storage import event_rows


class Tx:
    """Everything done through a Tx commits together with the event's claim, or not at all."""

    def __init__(
        self,
        scope: HandlerScope,
        session: Session,
        consumer: str,
        effect_names: Collection[str],
        get_event: Callable[[int], Event | None],
        is_muted: Callable[[], object] | None,
    ) -> None:
        self._is_muted = is_muted  # emit's context variable does not reach a thread that the handler starts
        self._scope = scope
        self._session = session
        self._prepare_statement = session.prepare_statement
        self._consumer = consumer
        self._effect_names = effect_names
        self._get_event = get_event

    def execute(self, query: Any, parameters: Parameters = None) -> psycopg.Cursor[TupleRow]:
        """Run a statement now, after everything that is queued."""
        return self._prepare_for_access().execute_statement(query, parameters)

    def insert(self, table: str, /, **values: Any) -> None:
        """Queue an INSERT of one row. Dicts, dataclasses, structs and models are stored as JSON."""
        row = tuple(values.values())
        if not are_immutable_types(map(type, row)):
            row = tuple(map(snapshot_value, row))
        if self._prepare_statement is not None:
            self._prepare_statement()
        scope = self._scope
        scope.add_write(((table, *values), row, scope.call_index))

    def defer(self, query: Any, parameters: Parameters = None) -> None:
        """Queue a statement whose result is not needed. One that is not a single DML statement runs now."""
        scope = self._scope
        if type(query) is not str:
            if isinstance(query, Template) and parameters is None:
                query, parameters = split_template(query) or (query, None)
            elif isinstance(query, sql.Composable):
                query = query.as_string(scope.connection)
        if parameters is not None:
            parameters = snapshot_parameters(parameters)
        if type(query) is not str or not parse_statement(query).is_dml:
            if is_on_event_loop():
                raise TypeError(
                    "In an async handler, tx.defer takes one INSERT, UPDATE, DELETE, MERGE or SELECT, with no t-string "
                    "literal ({value:l}) or sql.Composed inside. Await tx.execute instead."
                )
            self.execute(query, parameters)
            return
        if self._prepare_statement is not None:
            self._prepare_statement()
        if parameters is None:
            query, parameters = query.replace("%", "%%"), ()
        scope.add_write((query, parameters, scope.call_index))

    def effect(self, event: Event, name: str, payload: Any = None) -> str:
        """Record a call to the effect `name`, to be made after the commit. Returns its idempotency key."""
        if name not in self._effect_names:
            raise SetupError(f"There is no effect {name!r}. Register it with @consumer.effect({name!r}).")
        return str(self._scope.add_effect(self._consumer, event, name, payloads.encode(payload)))

    def on_commit(self, hook: Callable[[], object]) -> None:
        """Call `hook` if this run commits. A crash can lose it; use an effect for what must happen."""
        self._scope.add_hook(hook)

    @contextmanager
    def savepoint(self) -> Iterator[None]:
        """An error inside the block undoes only the block, so that the handler can catch it."""
        connection = self._prepare_for_access().connection  # first, since it can replace self._session
        with self._session.open_savepoint(connection):
            yield
            self._scope.send_queued_writes()

    @property
    def connection(self) -> Connection:
        """The psycopg connection, with everything that is queued sent. Never commit it."""
        scope = self._prepare_for_access()
        scope.expose_connection()
        return scope.connection

    @property
    def session(self) -> sqlalchemy.orm.Session:
        """A SQLAlchemy session in this transaction."""
        session: sqlalchemy.orm.Session = self._session.get_orm_session()
        return session

    @property
    def state(self) -> Any:
        """What the consumer's `lifespan` yielded."""
        return self._session.state

    def run_async[T](self, function: Callable[[AsyncTx], Awaitable[T]]) -> T:
        """Call `function(async_tx)` on the consumer's event loop, and wait for its result."""

        def call_function(run_sync: RunSync) -> Awaitable[T]:
            return AsyncCall(self, run_sync, self._session.get_orm_session).run(function)

        return self._session.run_coroutine(call_function, self._scope.watch)

    @property
    def current_event(self) -> Event | None:
        """The event that is being handled, which is the cause of what is emitted. None in a batch handler."""
        return self._get_event(self._scope.call_index)

    def queue_events(self, rows: Sequence[event_rows.EventRow]) -> None:
        """Queue the rows that `emit` has built. Call `emit(tx, ...)` instead of this."""
        if self._is_muted is not None and self._is_muted():
            return
        for statement, parameters in event_rows.build_inserts(rows):
            self._scope.add_write((statement, parameters, self._scope.call_index))

    def _prepare_for_access(self) -> HandlerScope:
        if self._scope.call_index == NO_CALL:
            raise SetupError("This tx belongs to a handler call that has ended. Use it only inside the handler.")
        self._session.flush_orm()
        if self._prepare_statement is not None:
            self._prepare_statement()
        return self._scope


class DetachedTx(Tx):
    """The Tx of a DetachedCall, which stands in for its scope and its session until the call has a transaction."""

    def __init__(self, call: Any, consumer: str, effect_names: Collection[str]) -> None:
        super().__init__(call, call, consumer, effect_names, call.get_event, call.is_muted)
        self._attach = call.attach

    def rebind(self, scope: HandlerScope, session: Session) -> None:
        self._scope, self._session = scope, session

    @override
    def _prepare_for_access(self) -> HandlerScope:
        if self._scope.call_index != NO_CALL:
            self._attach()
        return super()._prepare_for_access()
