"""tailbox.ignored_types: the event types that arrived without a handler, so that ignoring them can be reversed."""

from collections.abc import Collection, Iterable, Mapping
from datetime import datetime

import msgspec

from tailbox.codec.records import Record
from tailbox.errors import escape_control_characters
from tailbox.storage.consumer_connection import ConsumerConnection
from tailbox.storage.processes import ANY_EVENT_TYPE

_MAX_EVENT_TYPE_LENGTH = 255
_HAS_TYPE = "consumer = %(consumer)s AND event_type = ANY (%(event_types)s::text[])"


class IgnoredType(msgspec.Struct, frozen=True):
    event_type: str
    event_count: int
    first_seen_at: datetime
    has_handler: bool  # in the consumer's process that started last


def _format_type(event_type: str) -> str:
    return escape_control_characters(event_type)[:_MAX_EVENT_TYPE_LENGTH]


def add_records(db: ConsumerConnection, records: Iterable[Record]) -> None:
    """Count these ignored events, and keep the first offset of each type in each partition."""
    by_type: dict[str, list[Record]] = {}
    for record in records:
        by_type.setdefault(record.event.type, []).append(record)
    counts: dict[str, int] = {}
    first_offsets: dict[str, str] = {}
    for event_type, group in by_type.items():
        offsets = {(r.topic, r.partition): r.offset for r in reversed(group) if r.offset is not None}
        name = _format_type(event_type)
        counts[name] = counts.get(name, 0) + len(group)
        first_offsets[name] = msgspec.json.encode({f"{t}/{p}": offset for (t, p), offset in offsets.items()}).decode()
    query = """
        INSERT INTO tailbox.ignored_types AS t (consumer, event_type, event_count, first_offsets)
        SELECT %(consumer)s, * FROM unnest(%(event_types)s::text[], %(counts)s::bigint[], %(offsets)s::text[]::jsonb[])
        ORDER BY 2
        ON CONFLICT (consumer, event_type) DO UPDATE SET event_count = t.event_count + excluded.event_count,
            first_offsets = excluded.first_offsets || coalesce(t.first_offsets, '{}')
    """
    if counts:
        db.execute(query, event_types=list(counts), counts=list(counts.values()), offsets=list(first_offsets.values()))


def subtract_counts(db: ConsumerConnection, counts: Mapping[str, int]) -> None:
    """These many events of each type are no longer ignored."""
    for event_type, count in sorted(counts.items()):
        query = f"UPDATE tailbox.ignored_types SET event_count = event_count - %(count)s WHERE {_HAS_TYPE}"
        db.execute(query, event_types=[_format_type(event_type)], count=count)
    if counts:
        db.execute("DELETE FROM tailbox.ignored_types WHERE consumer = %(consumer)s AND event_count <= 0")


def list_ignored_types(db: ConsumerConnection) -> list[IgnoredType]:
    query = """
        SELECT event_type, event_count, first_seen_at, c.event_types && ARRAY[event_type, %(any_type)s]
        FROM tailbox.ignored_types JOIN tailbox.consumers c USING (consumer) WHERE consumer = %(consumer)s ORDER BY 1
    """
    return [IgnoredType(*row) for row in db.execute(query, any_type=ANY_EVENT_TYPE)]


def read_recent_offsets(db: ConsumerConnection, max_age_seconds: float) -> dict[str, dict[str, int]]:
    """Return the first offsets, by topic/partition, of each type that is that recent and has not had a handler."""
    query = """
        SELECT event_type, first_offsets FROM tailbox.ignored_types WHERE consumer = %(consumer)s
            AND first_offsets IS NOT NULL AND first_seen_at > now() - %(max_age_seconds)s * interval '1 second'
    """
    return dict(db.execute(query, max_age_seconds=max_age_seconds).fetchall())


def clear_offsets(db: ConsumerConnection, event_types: Collection[str]) -> None:
    query = f"UPDATE tailbox.ignored_types SET first_offsets = NULL WHERE {_HAS_TYPE}"
    db.execute(query, event_types=list(event_types))


def delete_types(db: ConsumerConnection, event_types: Collection[str]) -> int:
    """Stop reporting these types. Returns how many events they had. The claims stay."""
    query = f"DELETE FROM tailbox.ignored_types WHERE {_HAS_TYPE} RETURNING event_count"
    return sum(count for (count,) in db.execute(query, event_types=list(map(_format_type, event_types))))
