"""Connecting to PostgreSQL, and classifying its errors."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import psycopg
from psycopg.conninfo import make_conninfo
from psycopg.rows import TupleRow

from tailbox.clients import sqlstates
from tailbox.errors import Unreachable, format_one_line, iter_causes
from tailbox.settings import Database

type Connection = psycopg.Connection[TupleRow]

# The URL can override these. Without them a dead peer is noticed after hours.
_DEFAULTS = frozendict(
    connect_timeout="5",
    keepalives_idle="10",
    keepalives_interval="5",
    keepalives_count="3",
    tcp_user_timeout="30000",
    fallback_application_name="tailbox",
)

# Counts for monitoring stop here, so that they cost the same however large a table grows.
COUNT_LIMIT = 100_000


# psycopg parses results only in these formats, and writes literals and arrays for these parser settings.
_FORMAT_SETTINGS = frozendict(
    DateStyle="ISO",
    IntervalStyle="postgres",
    standard_conforming_strings="on",
    array_nulls="on",
    extra_float_digits="1",
)
# tailbox bounds its own work, and its connections are idle or inside a transaction for as long as that takes.
_SESSION_SETTINGS = frozendict(
    default_transaction_isolation="read committed",
    idle_session_timeout="0",
    idle_in_transaction_session_timeout="0",
    transaction_timeout="0",
)
# A role's limits on single statements stay in force for handlers.
_STATEMENT_SETTINGS = frozendict(statement_timeout="0", lock_timeout="0")
# A pooler keeps these for each client. Any other SET would leak to its other clients.
_POOLER_TRACKED_SETTINGS = frozenset({"DateStyle", "standard_conforming_strings"})


def connect(database: Database, *, autocommit: bool = True, for_handlers: bool = False) -> Connection:
    """Open a connection that works under any database or role setting. The search path and time zone are kept."""
    parameters = {**_DEFAULTS, **database.parameters, "client_encoding": "utf8"}
    if "," in parameters.get("host", ""):
        parameters.setdefault("target_session_attrs", "read-write")
    required_settings = _FORMAT_SETTINGS | _SESSION_SETTINGS | ({} if for_handlers else _STATEMENT_SETTINGS)
    try:
        connection = _connect_with_settings(parameters, required_settings)
    except psycopg.Error as error:
        reason = format_one_line(str(error).splitlines()[0].rpartition("failed: ")[2])
        raise Unreachable(
            f"Cannot connect to PostgreSQL at {database}: {reason}. "
            f"Check {database.setting}, and that the server is up."
        ) from None
    connection.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
    connection.autocommit = autocommit
    return connection


def _connect_with_settings(parameters: Mapping[str, str], required_settings: Mapping[str, str]) -> Connection:
    with ExitStack() as cleanup:
        connection = cleanup.enter_context(psycopg.connect(make_conninfo(**parameters), autocommit=True))
        columns = "".join(f", current_setting('{name}', true)" for name in required_settings)
        backend_pid, *values = fetch_row(connection, f"SELECT pg_backend_pid(){columns}")
        overrides = _find_overrides(required_settings, values, connection.info.options)
        if backend_pid != connection.info.backend_pid:
            connection.prepare_threshold = None
            for name in overrides.keys() & _POOLER_TRACKED_SETTINGS:
                connection.execute("SELECT set_config(%s, %s, false)", (name, overrides[name]))
        elif overrides:
            # As startup options, because RESET ALL would undo a SET.
            options = [f"-c {name}={value.replace(' ', r'\ ')}" for name, value in overrides.items()]
            conninfo = make_conninfo(**{**parameters, "options": " ".join([connection.info.options, *options])})
            return psycopg.connect(conninfo, autocommit=True)
        cleanup.pop_all()
        return connection


def _find_overrides(required_settings: Mapping[str, str], values: list[str | None], url_options: str) -> dict[str, str]:
    """Return the settings whose current value differs. A value of None means that the server lacks the setting."""
    overrides = {}
    for (name, required_value), value in zip(required_settings.items(), values, strict=True):
        if value is None or (name.endswith("_timeout") and name in url_options):
            continue
        if name == "DateStyle":
            required_value += "," + value.partition(", ")[2]  # keeps the role's order of day and month for input
            value = value.replace(" ", "")
        if value != required_value:
            overrides[name] = required_value
    return overrides


def is_pooled(connection: Connection) -> bool:
    """A pooler announces a process id at login that is not the backend's."""
    return bool(fetch_value(connection, "SELECT pg_backend_pid()") != connection.info.backend_pid)


def fetch_row(connection: Connection, query: Any, parameters: Any = None) -> TupleRow:
    """The one row that the query is known to return."""
    (row,) = connection.execute(query, parameters).fetchall()
    return row


def fetch_value(connection: Connection, query: Any, parameters: Any = None) -> Any:
    return fetch_row(connection, query, parameters)[0]


@contextmanager
def force_index_scans(connection: Connection) -> Iterator[None]:
    """A transaction for a query that must stop at its LIMIT.

    Statistics never know about a backlog that has just built up, so the planner might read and sort all of it.
    """
    with connection.transaction():
        connection.execute("SET LOCAL enable_sort = off; SET LOCAL enable_seqscan = off; SET LOCAL jit = off")
        yield


def get_sqlstate(error: BaseException) -> str:
    return next((e.sqlstate for e in iter_causes(error) if isinstance(e, psycopg.Error) and e.sqlstate), "")


def is_transient_error(error: BaseException) -> bool:
    """Whether an error on one of tailbox's own connections can be expected to clear without intervention."""
    if state := get_sqlstate(error):
        return state.startswith(sqlstates.SERVER_FAULT_PREFIXES + sqlstates.TRANSACTION_CONFLICTS)
    return any(isinstance(e, Unreachable | psycopg.OperationalError) for e in iter_causes(error))
