"""Giving each handler call a SQLAlchemy session of its own, on the batch's connection."""

import asyncio
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, Never, override

import psycopg
import sqlalchemy
import sqlalchemy.orm
from sqlalchemy.dialects import registry
from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.util import await_

from tailbox.clients.postgres import Connection
from tailbox.consumer.batch.failures import TransactionLostError
from tailbox.consumer.batch.scope import HandlerScope
from tailbox.consumer.event_loop import active_run_sync, is_on_event_loop
from tailbox.consumer.orm.pending_rows import InsertBuilder
from tailbox.consumer.orm.session import Session
from tailbox.errors import SetupError


def _run_blocking(function: Callable[..., object], *args: Any) -> None:
    """An AsyncSession runs its Session in a greenlet on the event loop, which must not wait for the database."""
    if (run_sync := active_run_sync.get(None)) is not None and is_on_event_loop():
        await_(run_sync(function, *args))
    else:
        function(*args)


def _keep_connection_if_cancelled(context: sqlalchemy.engine.ExceptionContext) -> None:
    """SQLAlchemy would close it from the event loop, while its own thread is still running the statement."""
    if isinstance(context.original_exception, asyncio.CancelledError):
        context.is_disconnect = False


class BatchDialect(PGDialect_psycopg):
    """Leaves the transaction to the batch: a commit or rollback is reported instead of sent."""

    supports_statement_cache = True
    on_transaction_end: Callable[[], None] | None = None

    @override
    def do_execute(self, cursor: Any, statement: Any, parameters: Any, context: Any = None) -> None:
        _run_blocking(cursor.execute, statement, parameters)

    @override
    def do_executemany(self, cursor: Any, statement: Any, parameters: Any, context: Any = None) -> None:
        _run_blocking(cursor.executemany, statement, parameters)

    @override
    def do_execute_no_params(self, cursor: Any, statement: Any, context: Any = None) -> None:
        _run_blocking(cursor.execute, statement)

    @override
    def do_commit(self, dbapi_connection: Any) -> None:
        self.do_rollback(dbapi_connection)

    @override
    def do_rollback(self, dbapi_connection: Any) -> None:
        if self.on_transaction_end is None:
            dbapi_connection.rollback()  # while the engine initializes
        else:
            self.on_transaction_end()


registry.register("postgresql.tailbox", __name__, "BatchDialect")


def _refuse_connection() -> Never:
    raise SetupError("The engine of tx.session opens no connections. Run the statement through tx.session.")


# Lets code ask for the dialect before the call has a connection.
_UNCONNECTED_ENGINE = sqlalchemy.create_engine("postgresql+tailbox://", creator=_refuse_connection)


class AsyncHandlerSession(AsyncSession):
    """Its engine has a blocking driver, and the base class expects an async one in these members."""

    bind = None

    @override
    def get_bind(self, *_: Any, **__: Any) -> sqlalchemy.Engine | sqlalchemy.Connection:
        return self.sync_session.bind or _UNCONNECTED_ENGINE

    @override
    async def execute(
        self, statement: Any, params: Any = None, *, execution_options: Any = frozendict(), **options: Any
    ) -> Any:
        # Buffered, so that reading the result loads nothing more.
        options["execution_options"] = {**execution_options, "prebuffer_rows": True}
        return await self.run_sync(lambda session: session.execute(statement, params, **options))

    @override
    async def connection(self, *_: Any, **__: Any) -> Never:
        raise SetupError(
            "tx.session has no AsyncConnection. Use `await tx.session.run_sync(lambda s: s.connection())`."
        )


class HandlerSession(sqlalchemy.orm.Session):
    connect: Callable[[], sqlalchemy.Connection] | None = None  # set while the session's call has a transaction
    opened_bind: sqlalchemy.Engine | sqlalchemy.Connection | None = None

    def __init__(self, wait_for_bind: Callable[[], object]) -> None:
        # In this mode a handler's session.commit() only flushes.
        super().__init__(join_transaction_mode="rollback_only")
        self._wait_for_bind = wait_for_bind
        self.async_facade: AsyncSession | None = None

    @property
    @override
    def bind(self) -> sqlalchemy.Engine | sqlalchemy.Connection | None:
        if self.opened_bind is None and self.connect is not None:
            self.opened_bind = self.connect()
        return self.opened_bind

    @bind.setter
    def bind(self, bind: sqlalchemy.Engine | sqlalchemy.Connection | None) -> None:
        self.opened_bind = bind

    def get_facade(self, *, is_async: bool) -> sqlalchemy.orm.Session | AsyncSession:
        if not is_async:
            return self
        if self.async_facade is None:
            self.expire_on_commit = False  # reading an expired attribute would need an await
            get_self: Any = lambda **_: self  # noqa: E731
            self.async_facade = AsyncHandlerSession(sync_session_class=get_self)
        return self.async_facade

    @override
    def get_bind(self, *args: Any, **options: Any) -> sqlalchemy.Engine | sqlalchemy.Connection:
        if self.bind is None:
            _run_blocking(self._wait_for_bind)
        return super().get_bind(*args, **options)

    @override
    def begin(self, nested: bool = False) -> sqlalchemy.orm.SessionTransaction:
        transaction = super().begin(nested)
        if nested:
            self.connection()  # SQLAlchemy defers SAVEPOINT until its own next statement, which would miss tx's
        return transaction


class SqlalchemySession(Session):
    _bind: sqlalchemy.Connection | None = None
    _session: HandlerSession | None = None
    _has_ended_transaction = False

    @override
    def _open_connection(self) -> Connection:
        connection = super()._open_connection()
        self._engine = sqlalchemy.create_engine(
            "postgresql+tailbox://",
            creator=lambda: connection,
            poolclass=sqlalchemy.StaticPool,
            pool_reset_on_return=None,
        )
        sqlalchemy.event.listen(self._engine, "handle_error", _keep_connection_if_cancelled)
        self._engine.connect().close()
        connection.rollback()
        assert isinstance(self._engine.dialect, BatchDialect)
        self._engine.dialect.on_transaction_end = self._record_transaction_end
        return connection

    @override
    def observe_handlers(self, scope: HandlerScope) -> AbstractContextManager[None]:  # type: ignore[override]
        self._insert_builder = InsertBuilder(self._engine)
        return super().observe_handlers(scope)

    def _record_transaction_end(self) -> None:
        self._has_ended_transaction = True

    @override
    def get_orm_session(self, *, is_async: bool = False) -> Any:
        if self._session is None:
            self.bind_orm_session(HandlerSession(lambda: None))
        assert self._session is not None
        return self._session.get_facade(is_async=is_async)

    @override
    def create_unbound_orm_session(self, wait_for_bind: Callable[[], object]) -> HandlerSession:
        return HandlerSession(wait_for_bind)

    @override
    def bind_orm_session(self, orm_session: HandlerSession) -> None:
        assert self._scope is not None
        self._scope.needs_finish = True
        self._has_ended_transaction = False
        self._session = orm_session
        orm_session.connect = self._connect_orm_session

    def _connect_orm_session(self) -> sqlalchemy.Connection:
        """The Connection is new for each call, so that no execution option or listener outlives it."""
        self._bind = self._engine.connect()
        self._bind.begin()
        return self._bind

    @override
    def flush_orm(self) -> None:
        if self._session is not None:
            self._session.flush()
            if self._session.async_facade is None:
                self._session.expire_all()

    @override
    @contextmanager
    def open_savepoint(self, connection: Connection) -> Iterator[None]:
        with suppress(psycopg.Rollback), self.get_orm_session().begin_nested():
            yield

    @override
    def finish_call(self) -> None:
        if self._session is None:
            return
        if not self._has_ended_transaction and not self._queue_pending_row(self._session):
            self._session.flush()
            while (savepoint := self._session.get_nested_transaction()) is not None:
                savepoint.commit()
        if self._has_ended_transaction:
            raise TransactionLostError
        self._close_session()

    def _queue_pending_row(self, session: HandlerSession) -> bool:
        """Queue the session's only change instead of flushing it. Returns False if a flush is needed."""
        assert self._scope is not None
        if session.opened_bind is not None or session.identity_map or len(pending := list(session.new)) != 1:
            return False
        insert = self._insert_builder.build_insert(session, pending[0])
        if insert is None or not self._scope.can_queue_unobserved(insert[0]):
            return False
        reference = weakref.ref(pending.pop())
        session.close()
        if (instance := reference()) is not None:
            session.add(instance)  # the handler has kept it, and may read its primary key later
            return False
        self._scope.add_write((*insert, self._scope.call_index))
        return True

    @override
    def abort_call(self) -> None:
        # Closing may roll back to a savepoint, which fails if the connection is broken.
        with suppress(Exception):
            self._close_session()

    def _close_session(self) -> None:
        session, bind, self._session, self._bind = self._session, self._bind, None, None
        if session is not None:
            session.connect = None
            with bind or nullcontext():
                session.close()
