"""The connection that handlers use, and the hooks through which a batch observes their statements."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import psycopg

from tailbox.clients import postgres
from tailbox.clients.postgres import Connection
from tailbox.clients.watchdog import Watch
from tailbox.consumer.batch.scope import NO_CALL, HandlerScope, active_scope
from tailbox.consumer.config import ConsumerConfig
from tailbox.consumer.event_loop import CoroutineFactory, EventLoop
from tailbox.consumer.orm.foreign_connections import install_guards
from tailbox.consumer.writes.session_state import SessionBaseline, read_baseline
from tailbox.errors import SetupError
from tailbox.settings import Database
from tailbox.storage.consumers import get_batch_settings

_BASELINE_TTL_SECONDS = 60.0
_NO_ORM_SESSION = "tx.session needs Consumer(..., orm='sqlalchemy')."


class Session:
    """psycopg alone. Subclasses put an ORM in the same transaction."""

    # Set by an adapter whose library must act on the connection before each of tailbox's statements.
    prepare_statement: Callable[[], None] | None = None
    observes_every_call = False  # whether `finish_call` is needed even after a call that did not use the database
    # Whether code reaches the connection without a tx. Each async call then gets a `run_coroutine` of its own, so that
    # a task that outlives it cannot run a statement during the next call.
    has_ambient_connection = False

    def __init__(self, config: ConsumerConfig, database: Database) -> None:
        self.database = database
        self._config = config
        self._connection: Connection | None = None
        self._scope: HandlerScope | None = None
        self._baseline: SessionBaseline | None = None
        self._baseline_expiry = 0.0
        self.database_identity = ("", "")
        self._custom_setting_names: Iterable[str] = ()
        self._observing_classes: dict[type, Any] = {}
        self.event_loop = EventLoop()
        self.state: Any = None  # what the lifespan yielded

    def connect(self) -> Connection:
        """Return the connection, opening it if necessary."""
        if self._connection is None or self._connection.closed:
            self.close()
            self._connection = self._open_connection()
            self._baseline = None
        return self._connection

    def _open_connection(self) -> Connection:
        # Without autocommit, whatever follows a handler's stray ROLLBACK is rolled back as well.
        return postgres.connect(self.database, autocommit=False, for_handlers=True)

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def prepare_batch(self, connection: Connection) -> SessionBaseline:
        """Call this between transactions. Returns the state that each handler must find."""
        install_guards()
        if self._baseline is None or time.monotonic() > self._baseline_expiry:
            batch_settings = get_batch_settings(self._config.name, self._config.handler_timeout)
            self._baseline = read_baseline(connection, batch_settings, self._custom_setting_names)
            self.database_identity = self._baseline.database_identity
            self._baseline_expiry = time.monotonic() + _BASELINE_TTL_SECONDS
        return self._baseline

    def open_transaction(self, connection: Connection) -> AbstractContextManager[object]:
        return connection.transaction()

    @contextmanager
    def observe_handlers(self, scope: HandlerScope) -> Iterator[None]:
        """Report to `scope` every statement and savepoint of a handler, whichever library issues it."""
        connection: Any = scope.connection
        factories = connection.cursor_factory, connection.server_cursor_factory
        open_block = connection.transaction
        connection.cursor_factory, connection.server_cursor_factory = map(self._get_observing_class, factories)
        connection.transaction = lambda *args, **options: scope.track_savepoint(open_block(*args, **options))
        self._scope = scope
        try:
            with active_scope.set(scope):
                yield
        finally:
            self._scope = None
            connection.cursor_factory, connection.server_cursor_factory = factories
            del connection.transaction

    def _get_observing_class(self, cursor_class: type) -> Any:
        if cursor_class not in self._observing_classes:
            methods = {"execute": self._observe(cursor_class.execute)}  # type: ignore[attr-defined]
            for name in ("executemany", "copy", "stream"):
                methods[name] = self._observe(getattr(cursor_class, name))
            self._observing_classes[cursor_class] = type(cursor_class.__name__, (cursor_class,), methods)
        return self._observing_classes[cursor_class]

    def _observe(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def run_observed(cursor: psycopg.Cursor[Any], *args: Any, **options: Any) -> Any:
            scope = self._scope
            if scope is None or scope.call_index == NO_CALL:
                return method(cursor, *args, **options)
            statement = scope.before_statement(args[0] if args else options.get("query", options.get("statement")))
            result = method(cursor, *args, **options)
            scope.after_statement(statement)
            return result

        return run_observed

    def run_coroutine[T](self, create_coroutine: CoroutineFactory[T], watch: Watch | None) -> T:
        """Run it on the event loop. This thread runs its blocking functions until it has finished."""
        return self.event_loop.run_coroutine(create_coroutine, watch)

    def get_orm_session(self, *, is_async: bool = False) -> Any:
        raise SetupError(_NO_ORM_SESSION)

    def create_unbound_orm_session(self, wait_for_bind: Callable[[], object]) -> Any:
        """Return a session for a detached call, which calls `wait_for_bind` before its first statement."""
        raise SetupError(_NO_ORM_SESSION)

    def bind_orm_session(self, orm_session: Any) -> None:
        raise SetupError(_NO_ORM_SESSION)

    def flush_orm(self) -> None:
        """Send the ORM's pending changes, before a statement that bypasses it."""

    def open_savepoint(self, connection: Connection) -> AbstractContextManager[object]:
        return connection.transaction()

    def finish_call(self) -> None:
        """Called when a handler has returned. Raises if its work cannot commit."""

    def abort_call(self) -> None:
        """Called when a handler has failed, before its work is rolled back."""
