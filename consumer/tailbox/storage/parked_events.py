"""tailbox.parked_events, the dead-letter queue: for each blocked aggregate, its events in the order to apply them."""

from collections.abc import Sequence
from datetime import datetime
from uuid import UUID

import msgspec

from tailbox.codec.records import (
    SKIPS_PRUNED_CHECK,
    SKIPS_VERSION_CHECK,
    STORED_FLAGS,
    Aggregate,
    Record,
    RecordFormat,
    mark_replays,
    parse_records,
    unpack_headers,
)
from tailbox.errors import escape_control_characters
from tailbox.event import Event
from tailbox.storage import aggregate_versions, blocked_aggregates, processed_events
from tailbox.storage.consumer_connection import AGGREGATES, ConsumerConnection, build_aggregate_arrays

LATE_ERROR_CLASS = "LateEvent"
# The start of the error of an event that is older than the pruned ids.
PRUNED_ERROR_PREFIX = "created before"
_LATE_ERROR = f"{LATE_ERROR_CLASS}: a later event of its aggregate came first, so it can no longer be applied in order"

_IS_SELECTED = "seq = ANY (%(seqs)b::bigint[])"
_QUEUE_ORDER = "queue_version, seq"
_MAX_LOAD_BYTES = 16 * 2**20
_MAX_EVENT_TYPE_LENGTH = 1024


def build_head_subquery(columns: str, consumer: str, source: str) -> str:
    """A subquery for the first parked event of the aggregate that the row `source` names."""
    return f"""(
        SELECT {columns} FROM tailbox.parked_events
        WHERE consumer = {consumer} AND topic = {source}.topic AND aggregate = {source}.aggregate AND NOT is_late
        ORDER BY {_QUEUE_ORDER} LIMIT 1)"""


class ErrorDetails(msgspec.Struct, frozen=True):
    text: str  # a summary on the first line, then any traceback
    error_class: str | None = None
    location: str | None = None


class HeadFailure(msgspec.Struct, frozen=True):
    """What to record for the first parked event of an aggregate."""

    aggregate: Aggregate
    attempts: int
    error: ErrorDetails | None  # None keeps the error that it has


def _get_event(record: Record) -> Event | None:
    return record.event if isinstance(record.event, Event) else None


def park_records(db: ConsumerConnection, records: Sequence[Record]) -> None:
    """Append records to the queues of their aggregates. A new queue is due at once, unless a retry is scheduled."""
    if records:
        blocked_aggregates.block_aggregates(db, {record.aggregate for record in records})
        _insert_records(db, records, is_late=False)


def park_late_records(db: ConsumerConnection, records: Sequence[Record]) -> None:
    """They join no queue, so they block nothing. The caller claims them, which stops their repeats."""
    if records:
        _insert_records(db, records, is_late=True)


def _insert_records(db: ConsumerConnection, records: Sequence[Record], *, is_late: bool) -> None:
    query = """
        INSERT INTO tailbox.parked_events (consumer, event_id, topic, aggregate, partition, record_offset, key, value,
                                           headers, created_at, event_type, flags, is_late, error, error_class,
                                           version, queue_version)
        SELECT %(consumer)s, event_id, topic, aggregate, partition, record_offset, key, value, headers, created_at,
               event_type, flags, %(is_late)s, %(error)s, %(error_class)s, v.version, coalesce(v.version, greatest(
                   -1, max(v.version) OVER (PARTITION BY topic, aggregate ORDER BY n),
                   (SELECT max(queue_version) FROM tailbox.parked_events
                    WHERE consumer = %(consumer)s AND topic = u.topic AND aggregate = u.aggregate)))
        FROM unnest(%(ids)b::uuid[], %(topics)b::text[], %(aggregates)b::bytea[], %(partitions)s::integer[],
                    %(offsets)s::bigint[], %(keys)b::bytea[], %(values)b::bytea[], %(headers)b::bytea[],
                    %(times)b::timestamptz[], %(types)b::text[], %(versions)s::bigint[], %(flags)b::smallint[])
            WITH ORDINALITY u(event_id, topic, aggregate, partition, record_offset, key, value, headers, created_at,
                              event_type, version, flags, n),
            LATERAL (SELECT CASE WHEN orders_by_version THEN u.version END FROM tailbox.consumers
                     WHERE consumer = %(consumer)s) v(version)
        ORDER BY n
        ON CONFLICT (consumer, event_id) WHERE event_id IS NOT NULL DO NOTHING
    """
    events = list(map(_get_event, records))
    type_names = {event.type for event in events if event}
    storable_names = {name: escape_control_characters(name[:_MAX_EVENT_TYPE_LENGTH]) for name in type_names}
    db.execute(
        query,
        **build_aggregate_arrays(record.aggregate for record in records),
        ids=[event and event.id for event in events],
        partitions=[record.partition for record in records],
        offsets=[record.offset for record in records],
        keys=[record.key for record in records],
        values=[record.raw_value or record.value for record in records],
        headers=[record.packed_headers for record in records],
        times=[event.created_at if event else record.timestamp for event, record in zip(events, records, strict=True)],
        types=[event and storable_names[event.type] for event in events],
        versions=[event and event.version for event in events],
        flags=[record.flags & STORED_FLAGS for record in records],
        is_late=is_late,
        error=_LATE_ERROR if is_late else None,
        error_class=LATE_ERROR_CLASS if is_late else None,
    )


def mark_untyped_as_late(db: ConsumerConnection, aggregates: set[Aggregate]) -> None:
    """Let events pass the records without a type that are first in their queue, which a stock connector wrote."""
    is_same_queue = "(e.consumer, e.topic, e.aggregate, e.is_late) = (p.consumer, p.topic, p.aggregate, false)"
    query = f"""
        UPDATE tailbox.parked_events p SET is_late = true
        WHERE consumer = %(consumer)s AND event_id IS NULL AND NOT is_late
          AND (topic, aggregate) IN (SELECT * FROM {AGGREGATES})
          AND {build_head_subquery("error", "p.consumer", "p")} LIKE '%%the type header is missing%%'
          AND seq < (SELECT min(seq + 0) FROM tailbox.parked_events e WHERE {is_same_queue} AND event_id IS NOT NULL)
        RETURNING topic, aggregate
    """
    if unblocked := set(db.execute(query, **build_aggregate_arrays(aggregates))):
        blocked_aggregates.wake_aggregates(db, unblocked)


def store_head_failures(db: ConsumerConnection, failures: Sequence[HeadFailure]) -> None:
    query = f"""
        UPDATE tailbox.parked_events p
        SET attempts = u.attempts, error = coalesce(u.error, p.error),
            error_class = CASE WHEN u.error IS NULL THEN p.error_class ELSE u.error_class END,
            error_location = CASE WHEN u.error IS NULL THEN p.error_location ELSE u.error_location END
        FROM unnest(%(topics)b::text[], %(aggregates)b::bytea[], %(attempts)b::integer[], %(errors)b::text[],
                    %(classes)b::text[], %(locations)b::text[])
            u(topic, aggregate, attempts, error, error_class, error_location)
        WHERE p.ctid = {build_head_subquery("ctid", "%(consumer)s", "u")}
    """
    errors = [failure.error for failure in failures]
    db.execute(
        query,
        **build_aggregate_arrays(failure.aggregate for failure in failures),
        attempts=[failure.attempts for failure in failures],
        errors=[error and error.text for error in errors],
        classes=[error and error.error_class for error in errors],
        locations=[error and error.location for error in errors],
    )


def load_records(
    db: ConsumerConnection, aggregates: set[Aggregate], depth: int, record_format: RecordFormat | None
) -> list[Record]:
    """Return up to `depth` events from the front of each queue, heads first, within a limit on bytes."""
    query = f"""
        SELECT topic, key, value, headers, partition, record_offset, (extract(epoch FROM created_at) * 1000)::bigint,
               seq, attempts, error_class IS NOT NULL, flags
        FROM (
            SELECT p.*, sum(octet_length(p.value))
                OVER (ORDER BY depth, seq ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS bytes_before
            FROM {AGGREGATES}, LATERAL (
                SELECT *, row_number() OVER (ORDER BY {_QUEUE_ORDER}) AS depth FROM tailbox.parked_events
                WHERE consumer = %(consumer)s AND topic = u.topic AND aggregate = u.aggregate AND NOT is_late
                ORDER BY {_QUEUE_ORDER} LIMIT %(depth)s) p
        ) page WHERE coalesce(bytes_before, 0) < %(max_bytes)s ORDER BY depth, seq
    """
    rows = db.execute(query, **build_aggregate_arrays(aggregates), depth=depth, max_bytes=_MAX_LOAD_BYTES)
    records = []
    for topic, key, value, headers, *fields, has_failed, flags in rows:
        records.append(record := Record(topic, key, value, unpack_headers(headers), *fields))
        record.has_failed, record.flags = has_failed, flags
    return mark_replays(parse_records(records, record_format))


def delete_records(db: ConsumerConnection, seqs: Sequence[int], locked_aggregates: set[Aggregate]) -> None:
    """Delete these events, and unblock those of `locked_aggregates` that have none left."""
    db.execute("DELETE FROM tailbox.parked_events WHERE seq = ANY (%(seqs)b::bigint[])", seqs=seqs)
    query = f"SELECT topic, aggregate FROM {AGGREGATES} WHERE {build_head_subquery('seq', '%(consumer)s', 'u')} IS NULL"
    blocked_aggregates.delete_blocked(db, set(db.execute(query, **build_aggregate_arrays(locked_aggregates))))


def remove_events(db: ConsumerConnection, event_ids: Sequence[UUID]) -> dict[UUID, int]:
    """Delete these events, which a backfill takes over, and return the flags of each."""
    query = """
        SELECT event_id, flags, seq FROM tailbox.parked_events
        WHERE consumer = %(consumer)s AND event_id = ANY (%(ids)b::uuid[])
    """
    rows = db.execute(query, ids=list(event_ids)).fetchall()
    seqs = [seq for *_, seq in rows]
    delete_records(db, seqs, wake_aggregates_of(db, seqs))
    return {event_id: flags for event_id, flags, _ in rows}


def count_late(db: ConsumerConnection, limit: int) -> int:
    query = "SELECT FROM tailbox.parked_events WHERE consumer = %(consumer)s AND is_late LIMIT %(limit)s"
    return int(db.fetch_value(f"SELECT count(*) FROM ({query}) late", limit=limit))


def count_parked(db: ConsumerConnection, limit: int) -> int:
    query = "SELECT count(*) FROM (SELECT FROM tailbox.parked_events WHERE consumer = %(consumer)s LIMIT %(limit)s) p"
    return int(db.fetch_value(query, limit=limit))


def read_oldest_created_at(db: ConsumerConnection) -> datetime | None:
    query = "SELECT min(created_at) FROM tailbox.parked_events WHERE consumer = %(consumer)s"
    created_at: datetime | None = db.fetch_value(query)
    return created_at


def read_first_event_age(db: ConsumerConnection) -> float:
    """Return the seconds since the creation of the event that was parked first, or 0. It needs no scan."""
    query = """
        SELECT greatest(0, (SELECT extract(epoch FROM now() - created_at) FROM tailbox.parked_events
                            WHERE consumer = %(consumer)s ORDER BY seq LIMIT 1))::float8
    """
    return float(db.fetch_value(query))


def list_errors(db: ConsumerConnection) -> list[str]:
    query = "SELECT error FROM tailbox.parked_events WHERE consumer = %(consumer)s AND error IS NOT NULL ORDER BY seq"
    return [error for (error,) in db.execute(query)]


def wake_aggregates_of(db: ConsumerConnection, seqs: Sequence[int]) -> set[Aggregate]:
    query = f"SELECT DISTINCT topic, aggregate FROM tailbox.parked_events WHERE {_IS_SELECTED} AND NOT is_late"
    aggregates = set(db.execute(query, seqs=seqs))
    blocked_aggregates.wake_aggregates(db, aggregates)
    return aggregates


def _queue_late_events(db: ConsumerConnection, seqs: Sequence[int]) -> None:
    query = f"SELECT topic, aggregate FROM tailbox.parked_events WHERE {_IS_SELECTED} AND is_late"
    if not (aggregates := set(db.execute(query, seqs=seqs))):
        return
    blocked_aggregates.block_aggregates(db, aggregates)
    query = f"""
        UPDATE tailbox.parked_events SET is_late = false, flags = flags | {SKIPS_VERSION_CHECK | SKIPS_PRUNED_CHECK}
        WHERE {_IS_SELECTED} AND is_late RETURNING event_id
    """
    processed_events.delete_claims(db, [event_id for (event_id,) in db.execute(query, seqs=seqs) if event_id])


def retry_events(db: ConsumerConnection, seqs: Sequence[int], *, includes_late: bool = False) -> int:
    """Make these events due with all their attempts. Each aggregate still starts from its first parked event.

    Those that are held because they are older than the pruned ids run without that check.
    """
    with db.connection.transaction():
        wake_aggregates_of(db, seqs)
        if includes_late:
            _queue_late_events(db, seqs)
        query = f"""
            UPDATE tailbox.parked_events p SET flags = flags | {SKIPS_PRUNED_CHECK}
            WHERE {_IS_SELECTED}
              AND starts_with({build_head_subquery("error", "p.consumer", "p")}, '{PRUNED_ERROR_PREFIX}')
        """
        db.execute(query, seqs=seqs)
        db.execute(f"UPDATE tailbox.parked_events SET attempts = 0 WHERE attempts > 0 AND {_IS_SELECTED}", seqs=seqs)
        query = f"SELECT count(*) FROM tailbox.parked_events WHERE {_IS_SELECTED} AND NOT is_late"
        return int(db.fetch_value(query, seqs=seqs))


def discard_events(db: ConsumerConnection, seqs: Sequence[int]) -> int:
    """Delete these events and claim their ids, so that they are never applied. Returns how many were still parked."""
    with db.connection.transaction():
        aggregates = wake_aggregates_of(db, seqs)
        query = """
            SELECT event_id, created_at, topic, aggregate, version FROM tailbox.parked_events
            WHERE seq = ANY (%(seqs)b::bigint[]) ORDER BY version
        """
        rows = db.execute(query, seqs=seqs).fetchall()
        processed_events.claim_as_discarded(db, {row[0]: row[1] for row in rows if row[0] is not None})
        delete_records(db, seqs, aggregates)
        _skip_versions(db, {(topic, key): version for *_, topic, key, version in rows if version is not None})
    return len(rows)


def _skip_versions(db: ConsumerConnection, discarded_versions: dict[Aggregate, int]) -> None:
    """Events that wait for a discarded version continue without it, unless an earlier version is still parked."""
    query = f"""
        SELECT topic, aggregate, (SELECT min(version) FROM tailbox.parked_events
                                  WHERE consumer = %(consumer)s AND topic = u.topic AND aggregate = u.aggregate
                                    AND NOT is_late)
        FROM {AGGREGATES}
    """
    skipped_versions = {}
    for topic, key, lowest_parked in db.execute(query, **build_aggregate_arrays(discarded_versions)):
        if lowest_parked is None or lowest_parked >= discarded_versions[topic, key]:
            skipped_versions[topic, key] = discarded_versions[topic, key]
    aggregate_versions.store_versions(db, skipped_versions)
