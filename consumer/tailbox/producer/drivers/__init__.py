"""Running a statement inside the caller's transaction. Each driver has one adapter module.

A statement has `%(name)s` placeholders, whose values are str, int or bytes. An adapter has `execute`, `aexecute` or
both, and is imported only when a connection of its driver is passed.
"""

import functools
import importlib
import inspect
from types import ModuleType
from typing import Any

from tailbox.clients import sqlstates
from tailbox.errors import InvalidEvent, SetupError, iter_causes
from tailbox.producer.drivers.base import Parameters, Rows

# (top-level package, class name) of a base class: the adapter module, and whether the connection is asynchronous.
_ADAPTERS = frozendict(
    {
        ("psycopg", "Connection"): ("psycopg_adapter", False),
        ("psycopg", "Cursor"): ("psycopg_adapter", False),
        ("psycopg", "AsyncConnection"): ("psycopg_adapter", True),
        ("psycopg", "AsyncCursor"): ("psycopg_adapter", True),
        ("psycopg2", "connection"): ("psycopg2_adapter", False),
        ("psycopg2", "cursor"): ("psycopg2_adapter", False),
        ("asyncpg", "Connection"): ("asyncpg_adapter", True),
        ("asyncpg", "PoolConnectionProxy"): ("asyncpg_adapter", True),
        ("sqlalchemy", "Connection"): ("sqlalchemy_adapter", False),
        ("sqlalchemy", "Session"): ("sqlalchemy_adapter", False),
        ("sqlalchemy", "scoped_session"): ("sqlalchemy_adapter", False),
        ("sqlalchemy", "AsyncConnection"): ("sqlalchemy_adapter", True),
        ("sqlalchemy", "AsyncSession"): ("sqlalchemy_adapter", True),
        ("sqlalchemy", "async_scoped_session"): ("sqlalchemy_adapter", True),
        ("django", "BaseDatabaseWrapper"): ("django_adapter", False),
        ("django", "ConnectionProxy"): ("django_adapter", False),
    }
)


@functools.lru_cache(maxsize=64)
def is_handler_tx(connection_type: type) -> bool:
    """A handler's Tx or AsyncTx is recognized by its methods, because the producer does not import the consumer."""
    return hasattr(connection_type, "queue_events")


@functools.lru_cache(maxsize=64)
def _find_adapter(connection_type: type) -> tuple[ModuleType, bool] | None:
    if is_handler_tx(connection_type):
        is_async = inspect.iscoroutinefunction(connection_type.execute)  # type: ignore[attr-defined]
        return importlib.import_module(f"{__name__}.tx_adapter"), is_async
    for base in connection_type.__mro__:
        if entry := _ADAPTERS.get((base.__module__.partition(".")[0], base.__name__)):
            return importlib.import_module(f"{__name__}.{entry[0]}"), entry[1]
    return None


def _get_adapter(connection: Any, *, expects_async: bool) -> ModuleType:
    # Not type(): tracing and pooling proxies report the class of the connection that they wrap.
    connection_type = connection.__class__
    if (found := _find_adapter(connection_type)) is None:
        raise SetupError(
            f"tailbox cannot join the transaction of a {connection_type.__name__}. Pass a psycopg connection, one of "
            "psycopg2 or asyncpg, a SQLAlchemy session or connection, django.db.connection, or a handler's tx."
        )
    adapter, is_async = found
    if is_async and not expects_async:
        raise SetupError(
            f"This {connection_type.__name__} is asynchronous. Await aemit, aemit_many, aonce or acancel_event instead."
        )
    if expects_async and not is_async:
        raise SetupError(
            f"tailbox cannot await a {connection_type.__name__}. Call emit, emit_many, once or cancel_event instead."
        )
    return adapter


def _raise_translated_error(error: Exception) -> None:
    """Raise a TailboxError if the cause is one that tailbox knows. Each driver names the diagnostics differently."""
    for cause in iter_causes(error):
        diagnostics = getattr(cause, "diag", cause)
        sqlstate = getattr(diagnostics, "sqlstate", None)
        message = getattr(diagnostics, "message_primary", None) or getattr(cause, "message", "")
        if sqlstate in (sqlstates.UNDEFINED_TABLE, sqlstates.INVALID_SCHEMA_NAME, sqlstates.UNDEFINED_COLUMN):
            raise SetupError(
                f"This database has no tailbox outbox, or an old one ({message}). Run `tailbox migrate`."
            ) from error
        if getattr(diagnostics, "constraint_name", None) == "publishable":
            raise InvalidEvent(f"{message}.") from error
        if getattr(diagnostics, "constraint_name", None) == "connector_publishes_metadata":
            raise SetupError(f"{message}.") from error


def execute(
    connection: Any, statement: str, parameters: Parameters, *, fetch: bool = False, writes: bool = True
) -> Rows:
    """Run `statement`, and return its rows if `fetch`. If it `writes`, a connection in autocommit is refused."""
    adapter = _get_adapter(connection, expects_async=False)
    try:
        rows: Rows = adapter.execute(connection, statement, parameters, fetch, writes)
    except Exception as error:
        _raise_translated_error(error)
        raise
    return rows


async def aexecute(
    connection: Any, statement: str, parameters: Parameters, *, fetch: bool = False, writes: bool = True
) -> Rows:
    """`execute` for an asynchronous connection."""
    adapter = _get_adapter(connection, expects_async=True)
    try:
        rows: Rows = await adapter.aexecute(connection, statement, parameters, fetch, writes)
    except Exception as error:
        _raise_translated_error(error)
        raise
    return rows
