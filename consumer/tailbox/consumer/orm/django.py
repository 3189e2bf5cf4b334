"""Running a batch inside `atomic()` on Django's own connection."""

import re
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, override

import django.conf
import django.db
import django.db.transaction
import psycopg
from asgiref.sync import async_to_sync, sync_to_async
from psycopg.pq import TransactionStatus

from tailbox.clients.postgres import Connection
from tailbox.clients.watchdog import Watch
from tailbox.consumer.batch.failures import TransactionLostError
from tailbox.consumer.batch.scope import HandlerScope
from tailbox.consumer.config import ConsumerConfig
from tailbox.consumer.event_loop import CoroutineFactory, is_on_event_loop, run_watched
from tailbox.consumer.orm.foreign_connections import is_in_handler
from tailbox.consumer.orm.session import Session
from tailbox.errors import SetupError, Unreachable, format_one_line
from tailbox.settings import Database


class _ReadYourWritesRouter:
    """Inside a handler, a model that is written in the batch's transaction is read there too, not on a replica."""

    def __init__(self, alias: str) -> None:
        self.alias = alias

    def db_for_read(self, model: Any, **hints: Any) -> str | None:
        if is_in_handler() and django.db.router.db_for_write(model, **hints) == self.alias:
            return self.alias
        return None


def _install_router(alias: str) -> None:
    routers = django.db.router.routers
    if routers and not any(isinstance(router, _ReadYourWritesRouter) and router.alias == alias for router in routers):
        routers.insert(0, _ReadYourWritesRouter(alias))


def _build_database(wrapper: Any) -> Database:
    """Return the settings for tailbox's other connections to Django's database."""
    parameters = {name: value for name, value in wrapper.get_connection_params().items() if type(value) in (str, int)}
    parameters.pop("prepare_threshold", None)
    if role := wrapper.settings_dict["OPTIONS"].get("assume_role"):
        escaped_role = re.sub(r"([\\ ])", r"\\\1", role)
        parameters["options"] = f"{parameters.get('options', '')} -c role={escaped_role}"
    return Database(f"Django's DATABASES[{wrapper.alias!r}]", parameters)


class DjangoSession(Session):
    observes_every_call = True
    has_ambient_connection = True

    def __init__(self, config: ConsumerConfig) -> None:
        self._alias = alias = config.django_alias
        if not django.conf.settings.configured:
            raise SetupError("orm='django' needs DJANGO_SETTINGS_MODULE set, and django.setup() called first.")
        if alias not in django.db.connections or django.db.connections[alias].vendor != "postgresql":
            raise SetupError(f"Django's DATABASES[{alias!r}] must be a PostgreSQL database.")
        super().__init__(config, _build_database(self._wrapper))
        self._initial_tenant: Any = None
        if not type(self._wrapper).__module__.startswith("django."):
            # A backend such as django-tenants sets the search path whenever it opens a cursor.
            self.prepare_statement = self._open_backend_cursor

    def _open_backend_cursor(self) -> None:
        if is_on_event_loop():
            raise SetupError(
                f"The backend {self._wrapper.settings_dict['ENGINE']!r} may need the database before each write, so an "
                "async handler cannot queue one. Use `await tx.execute(...)` or `await tx.run_sync(...)`."
            )
        self._wrapper.cursor().close()

    @property
    def _wrapper(self) -> Any:
        """Django has one connection for each thread."""
        return django.db.connections[self._alias]

    @override
    def connect(self) -> Connection:
        if self._wrapper.connection is not self._connection:
            self._connection = None
        return super().connect()

    @override
    def _open_connection(self) -> Connection:
        wrapper, setting_names = self._wrapper, set()

        def record_setting_names(execute: Callable[..., Any], query: Any, parameters: Any, *rest: Any) -> Any:
            setting_names.update(re.findall(r"[a-z_]\w*\.[a-z_]\w*", f"{query} {parameters}", re.IGNORECASE))
            return execute(query, parameters, *rest)

        if not wrapper.in_atomic_block:
            wrapper.close()  # so that what receivers of `connection_created` set is seen, and survives a reset
        try:
            with wrapper.execute_wrapper(record_setting_names):
                wrapper.ensure_connection()
        except django.db.OperationalError as error:
            raise Unreachable(f"Cannot connect to {self.database.setting}: {format_one_line(error)}.") from None
        self._custom_setting_names = setting_names
        connection: Connection = wrapper.connection
        return connection

    @override
    def close(self) -> None:
        """A connection that is inside the caller's `atomic()`, as in a test, stays open."""
        if self._connection is not None:
            self._connection = None
            if not self._wrapper.in_atomic_block:
                with suppress(django.db.Error):
                    self._wrapper.close()

    @override
    @contextmanager
    def open_transaction(self, connection: Connection) -> Iterator[None]:
        with django.db.transaction.atomic(self._alias):
            yield
        django.db.reset_queries()  # with DEBUG on, Django keeps every query

    @override
    @contextmanager
    def observe_handlers(self, scope: HandlerScope) -> Iterator[None]:
        def observe_server_cursor(
            execute: Callable[..., Any], query: Any, parameters: Any, many: bool, context: Any
        ) -> Any:
            # Django builds these without the connection's cursor factory.
            if getattr(context["cursor"].cursor, "name", None):
                scope.before_statement(query)
            return execute(query, parameters, many, context)

        wrapper = self._wrapper
        _install_router(self._alias)
        self._initial_tenant = getattr(wrapper, "tenant", None)
        # The batch runs the hooks, so that one that raises neither passes for a failed commit nor skips the rest.
        wrapper.on_commit = lambda func, robust=False: scope.add_hook(func)
        try:
            with super().observe_handlers(scope), wrapper.execute_wrapper(observe_server_cursor):
                yield
        finally:
            del wrapper.on_commit
            self._restore_tenant()

    @override
    def run_coroutine[T](self, create_coroutine: CoroutineFactory[T], watch: Watch | None) -> T:
        """Through asgiref, so that Django's async ORM methods come back to this thread and its connection."""

        async def run_sync[R](function: Callable[..., R], /, *args: Any) -> R:
            return await sync_to_async(function)(*args)

        def run_nested() -> T:
            return async_to_sync(run_watched)(create_coroutine, run_sync, watch)

        def enter_thread(bridge: Any) -> Awaitable[T]:
            return sync_to_async(run_nested, thread_sensitive=False, executor=bridge)()

        return self.event_loop.run_with_bridge(enter_thread)

    @override
    @contextmanager
    def open_savepoint(self, connection: Connection) -> Iterator[None]:
        with suppress(psycopg.Rollback), django.db.transaction.atomic(self._alias):
            yield

    @override
    def finish_call(self) -> None:
        self._restore_tenant()
        assert self._connection is not None
        is_healthy = self._connection.pgconn.transaction_status == TransactionStatus.INTRANS
        if is_healthy and django.db.transaction.get_rollback(self._alias):
            raise TransactionLostError("the handler marked Django's transaction for rollback")

    @override
    def abort_call(self) -> None:
        self._restore_tenant()
        if self._wrapper.in_atomic_block:
            django.db.transaction.set_rollback(False, self._alias)

    def _restore_tenant(self) -> None:
        """django-tenants keeps the tenant on the connection, and may cache a search path that will be reset."""
        if self._initial_tenant is not None:
            self._wrapper.set_tenant(self._initial_tenant)
