"""tailbox.consumers, and the statements that open and close a batch's transaction."""

import hashlib
from datetime import UTC, datetime

import msgspec
import psycopg
from psycopg import sql
from psycopg.rows import tuple_row

from tailbox.clients.postgres import Connection, fetch_value
from tailbox.storage import blocked_aggregates, circuits
from tailbox.storage.circuits import Circuit
from tailbox.storage.consumer_connection import ConsumerConnection
from tailbox.storage.locks import CONSUMER_LOCK, lock_consumer

SERIALIZE_SECONDS = 120
# A COMMIT has to run this cursor, which raises, so only a commit after `release_commit_guard` succeeds.
OPEN_COMMIT_GUARD = "DECLARE tailbox_guard CURSOR WITH HOLD FOR SELECT tailbox.refuse_commit()"

# Only SET LOCAL and transaction-level locks, so that it works through a transaction pooler.
_BEGIN_BATCH = f"""
    SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    SET LOCAL application_name = %(application_name)s;
    SET LOCAL idle_in_transaction_session_timeout = %(idle_in_transaction_session_timeout)s;
    SELECT set_config('tailbox.lock_timeout', current_setting('lock_timeout'), true);
    SET LOCAL lock_timeout = '3s';
    {{locks}};
    {OPEN_COMMIT_GUARD};
    {{fence}};
    {circuits.SELECT_ACTIVE};
    SELECT extract(epoch FROM pruned_before), extract(epoch FROM now()), coalesce(serialize_until > now(), false),
           {blocked_aggregates.ANY_BLOCKED}, has_partial_history,
           set_config('lock_timeout', current_setting('tailbox.lock_timeout'), true)
    FROM tailbox.consumers WHERE consumer = %(consumer)s
"""
_SERVER_START_TIME = "extract(epoch FROM pg_postmaster_start_time())::text"
_SHARED_LOCKS = f"SELECT pg_advisory_xact_lock_shared({CONSUMER_LOCK})"
# Waiting for an advisory lock holds a snapshot, which keeps old versions of the contended rows alive, so batches queue
# on the table lock. The advisory lock also excludes processes that have not read `serialize_until` yet.
_EXCLUSIVE_LOCKS = f"LOCK tailbox.batch_lock IN EXCLUSIVE MODE; SELECT pg_advisory_xact_lock({CONSUMER_LOCK})"


class LockTimeoutError(Exception):
    """Another process holds a lock that this batch needs."""


class OffsetConflictError(Exception):
    """The stored state differs from what this process last read: another process or a restore changed it."""


class Fence(msgspec.Struct, frozen=True):
    """SQL without parameters that returns `row_count` rows only if this process may still apply its records."""

    statement: str = "SELECT"
    row_count: int = 1


class ConsumerState(msgspec.Struct, frozen=True):
    """What a batch reads when it begins."""

    now: datetime
    pruned_before: datetime | None = None
    is_serialized: bool = False
    has_blocked_aggregates: bool = False
    circuits: frozendict[str, Circuit] = frozendict()
    has_partial_history: bool = False


def get_batch_settings(consumer: str, handler_timeout: float) -> dict[str, str]:
    """Return the settings that are in force during a batch, by which a frozen process is found and disconnected."""
    return {
        "application_name": f"tailbox batch {consumer}",
        "idle_in_transaction_session_timeout": str(int((handler_timeout + 12) * 1000)),
    }


def begin_batch(db: ConsumerConnection, handler_timeout: float, fence: Fence, *, serialize: bool) -> ConsumerState:
    """Take the locks, pass the fence and read the consumer's state, in one round trip."""
    locks = _EXCLUSIVE_LOCKS if serialize else _SHARED_LOCKS
    script = _BEGIN_BATCH.format(locks=locks, fence=fence.statement.replace("%", "%%"))
    parameters = {"consumer": db.consumer, **get_batch_settings(db.consumer, handler_timeout)}
    try:
        cursor = psycopg.ClientCursor(db.connection, row_factory=tuple_row).execute(script.encode(), parameters)
    except psycopg.errors.LockNotAvailable:
        raise LockTimeoutError from None
    # The consumer has no row if the database was restored from a backup that is older than the consumer.
    if cursor.set_result(-3).rowcount != fence.row_count or (row := cursor.set_result(-1).fetchone()) is None:
        raise OffsetConflictError
    pruned_before, now, is_serialized, has_blocked_aggregates, has_partial_history, _ = row
    return ConsumerState(
        datetime.fromtimestamp(float(now), UTC),
        None if pruned_before is None else datetime.fromtimestamp(float(pruned_before), UTC),
        is_serialized,
        has_blocked_aggregates,
        frozendict({event_type: Circuit(*fields) for event_type, *fields in cursor.set_result(-2)}),
        has_partial_history,
    )


def read_server_start_time(db: ConsumerConnection) -> str:
    return str(db.fetch_value(f"SELECT {_SERVER_START_TIME}"))


def require_server_start_time(fence: Fence, start_time: str) -> Fence:
    """Return a fence that also fails after a restart or a failover. `fence` must be a SELECT."""
    statement = f"SELECT FROM ({fence.statement}) fence WHERE {_SERVER_START_TIME} = {sql.quote(start_time)}"
    return Fence(statement, fence.row_count)


def release_commit_guard(db: ConsumerConnection) -> None:
    db.execute("CLOSE tailbox_guard")


def register_consumer(db: ConsumerConnection, *, orders_by_version: bool) -> None:
    query = """
        INSERT INTO tailbox.consumers (consumer, orders_by_version) VALUES (%(consumer)s, %(orders_by_version)s)
        ON CONFLICT (consumer) DO UPDATE SET orders_by_version = excluded.orders_by_version
    """
    db.execute(query, orders_by_version=orders_by_version)


def store_event_types(db: ConsumerConnection, event_types: list[str]) -> None:
    query = "UPDATE tailbox.consumers SET event_types = %(event_types)s::text[] WHERE consumer = %(consumer)s"
    db.execute(query, event_types=sorted(event_types))


def read_event_types(db: ConsumerConnection) -> list[str]:
    """Return the types that the process that started last has handlers for. '*' stands for every type."""
    return list(db.fetch_value("SELECT event_types FROM tailbox.consumers WHERE consumer = %(consumer)s"))


def mark_partial_history(db: ConsumerConnection) -> None:
    """From now on, the first version that is seen of an aggregate is its baseline."""
    db.execute("UPDATE tailbox.consumers SET has_partial_history = true WHERE consumer = %(consumer)s")


def has_partial_history(db: ConsumerConnection) -> bool:
    return bool(db.fetch_value("SELECT has_partial_history FROM tailbox.consumers WHERE consumer = %(consumer)s"))


def read_clock(db: ConsumerConnection) -> datetime:
    now: datetime = db.fetch_value("SELECT clock_timestamp()")
    return now


def read_database_token(db: ConsumerConnection) -> str:
    """Return a short text that identifies this database, and that a failover or a physical restore keeps."""
    has_privilege = db.fetch_value("SELECT has_function_privilege('pg_control_system()', 'execute')")
    cluster_id = db.fetch_value("SELECT system_identifier FROM pg_control_system()") if has_privilege else 0
    return hashlib.sha256(f"{cluster_id}/{db.fetch_value('SELECT current_database()')}".encode()).hexdigest()[:12]


def serialize_batches(db: ConsumerConnection) -> None:
    """Make the batches of all the consumer's processes run one at a time, from their next batch on."""
    query = "UPDATE tailbox.consumers SET serialize_until = now() + %(seconds)s * interval '1 second'"
    db.execute(f"{query} WHERE consumer = %(consumer)s", seconds=SERIALIZE_SECONDS)


def terminate_stale_batches(db: ConsumerConnection, handler_timeout: float) -> None:
    """Disconnect frozen processes. The idle timeout misses one that froze in the middle of a COPY."""
    query = """
        SELECT pg_terminate_backend(pid) FROM pg_stat_activity
        WHERE application_name = %(application_name)s::name AND datname = current_database()
          AND usename = session_user AND xact_start IS NOT NULL
          AND state_change < now() - %(idle_in_transaction_session_timeout)s::integer * interval '1 ms'
    """
    db.execute(query, **get_batch_settings(db.consumer, handler_timeout))


def send_heartbeat(db: ConsumerConnection) -> None:
    db.execute("UPDATE tailbox.consumers SET heartbeat_at = now() WHERE consumer = %(consumer)s")


def read_seconds_since_heartbeat(db: ConsumerConnection) -> float:
    query = (
        "SELECT extract(epoch FROM now() - heartbeat_at)::float8 FROM tailbox.consumers WHERE consumer = %(consumer)s"
    )
    return float(db.fetch_value(query))


def read_pruned_before(db: ConsumerConnection) -> datetime | None:
    """Return the time before which the ids of processed events may have been pruned."""
    query = "SELECT pruned_before FROM tailbox.consumers WHERE consumer = %(consumer)s"
    pruned_before: datetime | None = db.fetch_value(query)
    return pruned_before


def advance_pruned_before(db: ConsumerConnection, cutoff: datetime) -> None:
    """Call this before ids are deleted. It waits for batches, so that none pairs the old value with deleted ids."""
    with db.connection.transaction():
        db.execute("SET LOCAL lock_timeout = '10s'")
        lock_consumer(db.connection, db.consumer)
        query = "UPDATE tailbox.consumers SET pruned_before = greatest(pruned_before, %(cutoff)s)"
        db.execute(f"{query} WHERE consumer = %(consumer)s", cutoff=cutoff)


def is_installed(connection: Connection) -> bool:
    """Whether the database has the consumer-side tables, of any version."""
    return bool(fetch_value(connection, "SELECT to_regclass('tailbox.consumers') IS NOT NULL"))


def list_consumer_names(connection: Connection) -> list[str]:
    return [name for (name,) in connection.execute("SELECT consumer FROM tailbox.consumers ORDER BY 1")]


def mark_retired(db: ConsumerConnection) -> None:
    db.execute("UPDATE tailbox.consumers SET retired_at = now() WHERE consumer = %(consumer)s")


def lock_if_retired_before(db: ConsumerConnection, cutoff: datetime) -> bool:
    """Whether it has been retired since before `cutoff`. If so, it cannot start until this transaction ends."""
    query = """
        SELECT FROM tailbox.consumers c WHERE consumer = %(consumer)s AND retired_at < %(cutoff)s
            AND NOT EXISTS (SELECT FROM tailbox.subscriptions s WHERE s.consumer = c.consumer AND active)
        FOR UPDATE
    """
    return bool(db.execute(query, cutoff=cutoff).rowcount)
