"""What outlives a handler in a shared transaction: how to reset it, and when the batch must end instead."""

from collections.abc import Iterable, Mapping

import msgspec
import psycopg
from psycopg import sql
from psycopg.rows import tuple_row

from tailbox.clients.postgres import Connection

# Past 64 subtransactions that have written, a backend's cache overflows and the whole server slows.
MAX_SUBTRANSACTIONS = 60
_FIRST_CHECK_CALL_COUNT = 2
_MAX_CALLS_BETWEEN_CHECKS = 16

# Equal on a physical replica, apart from the start time.
SELECT_DATABASE_IDENTITY = """
    SELECT concat_ws('/', current_database(), (SELECT oid FROM pg_database WHERE datname = current_database()),
                     (SELECT c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
                      WHERE nspname = 'tailbox' AND relname = 'processed_events')),
           extract(epoch FROM pg_postmaster_start_time())::text
"""

_SELECT_SETTINGS = """
    SELECT name, current_setting(name) FROM (
        SELECT 1, 'session_authorization' UNION SELECT 2, 'role'
        UNION SELECT 3, name FROM pg_settings WHERE source = 'session' AND name !~ '^transaction_(iso|read|def)'
        UNION SELECT 3, name FROM unnest(%s::text[]) name WHERE current_setting(name, true) <> ''
    ) s(rank, name) ORDER BY rank
"""
_SELECT_DEFERRED_TRIGGERS = """
    SELECT array(SELECT tgconstraint::bigint FROM pg_trigger t JOIN pg_class c ON c.oid = t.tgrelid
                 WHERE tginitdeferred AND NOT tgisinternal AND relnamespace::regnamespace::text <> 'tailbox')
"""

# State that only the end of the transaction clears.
_NEEDS_COMMIT = """
    current_setting('transaction_read_only') = 'on'
    OR EXISTS (SELECT FROM pg_catalog.pg_cursor() WHERE name NOT IN ('', 'tailbox_guard'))
    OR pg_my_temp_schema() <> 0 AND EXISTS (
        SELECT FROM pg_catalog.pg_depend
        WHERE refclassid = 'pg_catalog.pg_namespace'::regclass AND refobjid = pg_my_temp_schema())
"""
# A user's deferred trigger can read settings and the search path, so it runs before they are reset.
_RUN_DEFERRED_TRIGGERS = """
    DO $$ DECLARE names text; BEGIN
        SELECT string_agg(DISTINCT format('%%s.%%I', connamespace::regnamespace, conname), ', ') INTO names
        FROM pg_constraint
        WHERE oid = ANY ('{{{oids}}}') AND has_schema_privilege(connamespace, 'USAGE')
          AND pg_stat_get_xact_tuples_inserted(conrelid) + pg_stat_get_xact_tuples_updated(conrelid)
              + pg_stat_get_xact_tuples_deleted(conrelid) > 0;
        IF names IS NOT NULL THEN
            EXECUTE format('SET CONSTRAINTS %%1$s IMMEDIATE; SET CONSTRAINTS %%1$s DEFERRED', names);
        END IF;
    END $$
"""
_COUNT_SUBTRANSACTIONS = """(
    SELECT subxact_count FROM pg_stat_clear_snapshot(), pg_stat_get_backend_idset() b, pg_stat_get_backend_subxact(b)
    WHERE pg_stat_get_backend_pid(b) = pg_backend_pid())
"""
# Fast-path locks take no room in the shared lock table.
_SELECT_USAGE = """
    SELECT (SELECT count(*) FROM pg_locks WHERE pid = pg_backend_pid() AND NOT fastpath),
           2 * current_setting('max_locks_per_transaction')::integer, coalesce({subtransactions}, 0)
"""


class SessionBaseline(msgspec.Struct, frozen=True):
    """The state that each handler starts from, as statements that restore it."""

    reset_statements: tuple[str, ...]  # the last returns whether the batch must end
    usage_statement: str
    database_identity: tuple[str, str]
    frequent_statements: set[str] = set()  # of this connection's previous batch


def read_baseline(
    connection: Connection, batch_settings: Mapping[str, str], custom_setting_names: Iterable[str] = ()
) -> SessionBaseline:
    """Read the session's settings between batches. Custom ones are not in pg_settings, so they must be named."""
    cursor = psycopg.Cursor(connection, row_factory=tuple_row)
    with connection.transaction():
        settings = cursor.execute(_SELECT_SETTINGS, (list(custom_setting_names),), prepare=False).fetchall()
        ((trigger_oids,),) = cursor.execute(_SELECT_DEFERRED_TRIGGERS, prepare=False)
        (database_identity,) = cursor.execute(SELECT_DATABASE_IDENTITY, prepare=False)
    assignments = [_format_assignment(name, value, is_local=False) for name, value in settings]
    assignments += [_format_assignment(name, value, is_local=True) for name, value in batch_settings.items()]
    # RESET ALL covers custom settings, and those that a function changed, but not the role.
    reset_statements = ["RESET ALL", f"SELECT {_NEEDS_COMMIT}, {', '.join(assignments)}"]
    if trigger_oids:
        reset_statements.insert(0, _RUN_DEFERRED_TRIGGERS.format(oids=",".join(map(str, trigger_oids))))
    has_subtransaction_statistics = connection.info.server_version >= 160_000
    usage_statement = _SELECT_USAGE.format(
        subtransactions=_COUNT_SUBTRANSACTIONS if has_subtransaction_statistics else 0
    )
    return SessionBaseline(tuple(reset_statements), usage_statement, database_identity)


def _format_assignment(name: str, value: str, *, is_local: bool) -> str:
    return f"pg_catalog.set_config({sql.quote(name)}, {sql.quote(value)}, {is_local})".replace("%", "%%")


class UsageBudget:
    """Decides after how many calls to count a transaction's locks and subtransactions, which is expensive."""

    def __init__(self) -> None:
        self._call_count = 0
        self._next_check = _FIRST_CHECK_CALL_COUNT
        self._last_check = 0
        self._last_usage = (0, 0)

    def count_call(self) -> bool:
        """Count a call that may have used either. Returns whether to measure now."""
        self._call_count += 1
        return self._call_count >= self._next_check

    def record_usage(self, lock_count: int, lock_limit: int, subtransaction_count: int) -> bool:
        """Returns whether another call fits."""
        call_count = self._call_count - self._last_check
        remaining_calls = float(2 * _MAX_CALLS_BETWEEN_CHECKS)
        usage, limits = (lock_count, subtransaction_count), (lock_limit, MAX_SUBTRANSACTIONS)
        for used, previous, limit in zip(usage, self._last_usage, limits, strict=True):
            if used > previous:
                remaining_calls = min(remaining_calls, (limit - used) * call_count / (used - previous))
        self._last_check, self._last_usage = self._call_count, usage
        self._next_check = self._call_count + max(1, int(remaining_calls / 2))
        return remaining_calls >= 1
