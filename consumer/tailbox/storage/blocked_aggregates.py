"""tailbox.blocked_aggregates: one row for each aggregate with parked events, and the schedule of its retry.

Whoever changes an aggregate's parked events locks its row here first.
"""

from collections.abc import Collection, Sequence
from uuid import UUID

import msgspec

from tailbox.codec.records import Aggregate
from tailbox.storage.consumer_connection import AGGREGATES, ConsumerConnection, build_aggregate_arrays

ANY_BLOCKED = "EXISTS (SELECT FROM tailbox.blocked_aggregates WHERE consumer = %(consumer)s)"
# A circuit's aggregates are woken by its probes and by its closing, long before this.
CIRCUIT_DELAY_SECONDS = 86_400.0

_LEASE_DURATION = "interval '5 seconds'"
_RELEASE_PAGE_ROWS = 10_000
_DIRECT_LOOKUP_LIMIT = 100

# The rows of the given aggregates, locked in the order given.
_LOCKED = f"""
    {AGGREGATES}, LATERAL (
        SELECT ctid AS address, lease FROM tailbox.blocked_aggregates
        WHERE consumer = %(consumer)s AND topic = u.topic AND aggregate = u.aggregate LIMIT 1 FOR UPDATE) b
"""
_UNCONTENDED = _LOCKED.replace("FOR UPDATE", "FOR UPDATE SKIP LOCKED")
_IS_LOCKED = f"ctid = ANY (array(SELECT address FROM {_LOCKED}))"
_IS_LEASED = f"ctid = ANY (array(SELECT address FROM {_LOCKED} WHERE lease = %(lease)s))"
_IN_CIRCUIT = "consumer = %(consumer)s AND circuit = %(event_type)s"


class Retry(msgspec.Struct, frozen=True):
    """When the first parked event of an aggregate runs next."""

    aggregate: Aggregate
    delay_seconds: float | None  # None: it waits for an operator
    has_version_gap: bool = False
    circuit: str | None = None
    is_untried: bool = False


def lock_blocked(db: ConsumerConnection, aggregates: set[Aggregate]) -> set[Aggregate]:
    """Return those that are blocked. The locks keep a retry from unblocking one while a batch parks behind it."""
    if len(aggregates) > _DIRECT_LOOKUP_LIMIT:
        # Usually few are blocked, and listing those is much cheaper than a lookup for each of `aggregates`.
        query = "SELECT topic, aggregate FROM tailbox.blocked_aggregates WHERE consumer = %(consumer)s LIMIT %(limit)s"
        if len(blocked := db.execute(query, limit=len(aggregates)).fetchall()) < len(aggregates):
            aggregates = aggregates.intersection(blocked)
    if not aggregates:
        return set()
    return set(db.execute(f"SELECT topic, aggregate FROM {_LOCKED}", **build_aggregate_arrays(aggregates)))


def block_aggregates(db: ConsumerConnection, aggregates: set[Aggregate]) -> None:
    """A new row is due at once. So is one with a version gap, since the missing version may just have been parked."""
    query = f"""
        INSERT INTO tailbox.blocked_aggregates AS b (consumer, topic, aggregate, retry_at)
        SELECT %(consumer)s, *, now() FROM {AGGREGATES}
        ON CONFLICT (consumer, topic, aggregate) DO UPDATE SET retry_at = now(), lease = NULL WHERE b.has_version_gap
    """
    db.execute(query, **build_aggregate_arrays(aggregates))


def schedule_retries(db: ConsumerConnection, retries: Sequence[Retry]) -> None:
    query = """
        UPDATE tailbox.blocked_aggregates b
        SET retry_at = clock_timestamp() + u.delay_seconds * interval '1 second', has_version_gap = u.has_version_gap,
            circuit = u.circuit, is_untried = u.is_untried, lease = NULL, crash_count = 0
        FROM unnest(%(topics)b::text[], %(aggregates)b::bytea[], %(delays)b::float8[], %(version_gaps)b::boolean[],
                    %(circuits)b::text[], %(untried)b::boolean[])
            u(topic, aggregate, delay_seconds, has_version_gap, circuit, is_untried)
        WHERE b.ctid = (SELECT ctid FROM tailbox.blocked_aggregates
                        WHERE consumer = %(consumer)s AND topic = u.topic AND aggregate = u.aggregate)
    """
    db.execute(
        query,
        **build_aggregate_arrays(retry.aggregate for retry in retries),
        delays=[retry.delay_seconds for retry in retries],
        version_gaps=[retry.has_version_gap for retry in retries],
        circuits=[retry.circuit for retry in retries],
        untried=[retry.is_untried for retry in retries],
    )


def delete_blocked(db: ConsumerConnection, aggregates: set[Aggregate]) -> None:
    if aggregates:
        db.execute(f"DELETE FROM tailbox.blocked_aggregates WHERE {_IS_LOCKED}", **build_aggregate_arrays(aggregates))


def wake_aggregates(db: ConsumerConnection, aggregates: set[Aggregate]) -> None:
    """Make them due now, for an operator. Revoking the lease stops a retry that has already loaded their events."""
    query = f"""
        UPDATE tailbox.blocked_aggregates SET retry_at = now(), lease = NULL, crash_count = 0, circuit = NULL
        WHERE {_IS_LOCKED}
    """
    db.execute(query, **build_aggregate_arrays(aggregates))


def lease_due(
    db: ConsumerConnection, lease: UUID, limit: int, isolation_crash_count: int, among: set[Aggregate] | None = None
) -> dict[Aggregate, int]:
    """Lease up to `limit` due aggregates, and return the crash count of each.

    The count is raised until `release_lease`, so a process that dies leaves it raised. An aggregate that has reached
    `isolation_crash_count` is leased alone.
    """
    is_among = "true" if among is None else f"(topic, aggregate) IN (SELECT * FROM {AGGREGATES})"
    query = f"""
        WITH due AS (
            SELECT ctid AS address, crash_count FROM tailbox.blocked_aggregates
            WHERE consumer = %(consumer)s AND retry_at <= now() AND {is_among}
            ORDER BY retry_at LIMIT %(limit)s FOR UPDATE SKIP LOCKED
        ), isolated AS (SELECT address FROM due WHERE crash_count >= %(isolation_crash_count)s LIMIT 1)
        UPDATE tailbox.blocked_aggregates
        SET lease = %(lease)s, crash_count = crash_count + 1, retry_at = now() + {_LEASE_DURATION}
        WHERE ctid = ANY (array(TABLE isolated UNION ALL SELECT address FROM due WHERE NOT EXISTS (TABLE isolated)))
        RETURNING topic, aggregate, crash_count - 1
    """
    arrays = build_aggregate_arrays(among or ())
    rows = db.execute(query, **arrays, lease=lease, limit=limit, isolation_crash_count=isolation_crash_count)
    return {(topic, key): crash_count for topic, key, crash_count in rows}


def renew_lease(db: ConsumerConnection, lease: UUID, aggregates: set[Aggregate]) -> None:
    """A row that a running batch has locked needs no renewal, since no other process can lease it."""
    query = f"""
        UPDATE tailbox.blocked_aggregates SET retry_at = now() + {_LEASE_DURATION}
        WHERE ctid = ANY (array(SELECT address FROM {_UNCONTENDED} WHERE lease = %(lease)s))
    """
    db.execute(query, **build_aggregate_arrays(aggregates), lease=lease)


def lock_leased(db: ConsumerConnection, lease: UUID, aggregates: set[Aggregate]) -> set[Aggregate]:
    """Return those that still have `lease`. One loses it when it fails again, or when an operator changes it."""
    query = f"SELECT topic, aggregate FROM {_LOCKED} WHERE lease = %(lease)s"
    return set(db.execute(query, **build_aggregate_arrays(aggregates), lease=lease))


def release_lease(db: ConsumerConnection, lease: UUID, aggregates: set[Aggregate], crash_count: int) -> None:
    query = f"""
        UPDATE tailbox.blocked_aggregates
        SET lease = NULL, retry_at = now(), has_version_gap = false, circuit = NULL, crash_count = %(crash_count)s
        WHERE {_IS_LEASED}
    """
    db.execute(query, **build_aggregate_arrays(aggregates), lease=lease, crash_count=crash_count)


def is_any_due(db: ConsumerConnection) -> bool:
    """Whether a retry is due, or some process is running one."""
    query = """
        SELECT FROM tailbox.blocked_aggregates
        WHERE consumer = %(consumer)s AND (retry_at <= now() OR lease IS NOT NULL) LIMIT 1
    """
    return bool(db.execute(query).rowcount)


def delay_by_circuit(db: ConsumerConnection, event_type: str, aggregates: Collection[Aggregate]) -> set[Aggregate]:
    """Put aggregates that failed before the circuit tripped under it. Returns those that no retry is using."""
    query = f"""
        UPDATE tailbox.blocked_aggregates
        SET circuit = %(event_type)s, retry_at = now() + %(delay_seconds)s * interval '1 second'
        WHERE ctid = ANY (array(SELECT address FROM {_UNCONTENDED} WHERE lease IS NULL))
        RETURNING topic, aggregate
    """
    arrays = build_aggregate_arrays(set(aggregates))
    return set(db.execute(query, **arrays, event_type=event_type, delay_seconds=CIRCUIT_DELAY_SECONDS))


def wake_probe(db: ConsumerConnection, event_type: str) -> None:
    """Make one due: the newest untried one, which may follow a burst of bad events, or else each in turn."""
    query = f"""
        UPDATE tailbox.blocked_aggregates SET retry_at = now() WHERE ctid = (
            SELECT ctid FROM tailbox.blocked_aggregates WHERE {_IN_CIRCUIT} AND lease IS NULL
            ORDER BY retry_at > now(), NOT is_untried, CASE WHEN is_untried THEN retry_at END DESC, retry_at
            LIMIT 1 FOR UPDATE SKIP LOCKED)
    """
    db.execute(query, event_type=event_type)


def release_from_circuit(db: ConsumerConnection, event_type: str) -> None:
    """Make a page of the circuit's aggregates due, in the order in which they were delayed."""
    query = f"""
        UPDATE tailbox.blocked_aggregates
        SET circuit = NULL, retry_at = retry_at - %(delay_seconds)s * interval '1 second'
        WHERE ctid = ANY (array(SELECT ctid FROM tailbox.blocked_aggregates WHERE {_IN_CIRCUIT} AND lease IS NULL
                                LIMIT %(limit)s FOR UPDATE SKIP LOCKED))
    """
    db.execute(query, event_type=event_type, delay_seconds=CIRCUIT_DELAY_SECONDS, limit=_RELEASE_PAGE_ROWS)


def is_any_delayed_by_circuit(db: ConsumerConnection, event_type: str) -> bool:
    query = f"SELECT FROM tailbox.blocked_aggregates WHERE {_IN_CIRCUIT} LIMIT 1"
    return bool(db.execute(query, event_type=event_type).rowcount)


def count_blocked(db: ConsumerConnection, limit: int, *, only_stuck: bool = False) -> int:
    """Count up to `limit`. A stuck aggregate has no retry scheduled, and waits for an operator."""
    query = """
        SELECT count(*) FROM (SELECT FROM tailbox.blocked_aggregates
                              WHERE consumer = %(consumer)s AND (retry_at IS NULL OR NOT %(only_stuck)s)
                              LIMIT %(limit)s) blocked
    """
    return int(db.fetch_value(query, limit=limit, only_stuck=only_stuck))
