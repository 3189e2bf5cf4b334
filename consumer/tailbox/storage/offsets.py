"""tailbox.positions: the next offset of each partition, which a batch moves by compare-and-set."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from uuid import UUID

import msgspec
from psycopg import sql

from tailbox.clients.kafka import Brokers, Topic
from tailbox.storage import backfills, subscriptions
from tailbox.storage.consumer_connection import ConsumerConnection
from tailbox.storage.consumers import Fence
from tailbox.storage.gaps import PartitionOffsets, TopicOffsets

_MOVE_COLUMNS = "topic_id, partition, expected_offset, next_offset, created_at, last_offset, last_event_id"
_HAS_TOPIC_ID = "consumer = %(consumer)s AND topic_id = %(topic_id)s"
_IS_EXPECTED = "(p.topic_id, p.partition, p.next_offset) = (u.topic_id, u.partition, u.expected_offset)"


class OffsetMove(msgspec.Struct, frozen=True):
    topic_id: str
    partition: int
    expected_offset: int
    next_offset: int
    last_created_at: datetime | None = None  # None keeps the stored one, here and in the next two
    last_offset: int | None = None
    last_event_id: str | None = None


class CrashCount(msgspec.Struct, frozen=True):
    topic_id: str
    partition: int
    expected_offset: int
    crash_count: int
    isolate_until_offset: int


def _format_values(rows: Sequence[msgspec.Struct]) -> str:
    """A fence is part of a multi-statement script, which cannot have bound parameters."""

    def format_value(value: object) -> str:
        if type(value) is int:
            return str(value)
        return f"'{value.isoformat()}'" if isinstance(value, datetime) else sql.quote(value)

    return ", ".join(f"({', '.join(map(format_value, msgspec.structs.astuple(row)))})" for row in rows)


def build_move_fence(consumer: str, moves: Sequence[OffsetMove]) -> Fence:
    """Moving an offset also clears its crash count. It fails while the consumer has a backfill."""
    statement = f"""
        UPDATE tailbox.positions p
        SET next_offset = u.next_offset, last_created_at = coalesce(u.created_at::timestamptz, p.last_created_at),
            last_offset = coalesce(u.last_offset::bigint, p.last_offset),
            last_event_id = coalesce(u.last_event_id::uuid, p.last_event_id),
            heartbeat_at = now(), moved_at = CASE WHEN u.next_offset = u.expected_offset THEN p.moved_at ELSE now() END,
            crash_count = CASE WHEN u.next_offset = u.expected_offset THEN p.crash_count ELSE 0 END
        FROM (VALUES {_format_values(moves)}) u({_MOVE_COLUMNS})
        WHERE p.consumer = {sql.quote(consumer)} AND {_IS_EXPECTED} AND {backfills.format_is_absent(consumer)}
    """
    return Fence(statement, len(moves))


def build_read_fence(consumer: str, moves: Sequence[OffsetMove]) -> Fence:
    """It passes while no offset is below the expected one, and the consumer has no backfill."""
    statement = f"""
        SELECT FROM tailbox.positions p JOIN (VALUES {_format_values(moves)}) u({_MOVE_COLUMNS})
            USING (topic_id, partition)
        WHERE p.consumer = {sql.quote(consumer)} AND p.next_offset >= u.expected_offset
          AND {backfills.format_is_absent(consumer)}
    """
    return Fence(statement, len(moves))


def build_crash_count_fence(consumer: str, counts: Sequence[CrashCount]) -> Fence:
    statement = f"""
        UPDATE tailbox.positions p SET crash_count = u.crash_count, isolate_until_offset = u.isolate_until_offset
        FROM (VALUES {_format_values(counts)})
            u(topic_id, partition, expected_offset, crash_count, isolate_until_offset)
        WHERE p.consumer = {sql.quote(consumer)} AND {_IS_EXPECTED}
    """
    return Fence(statement, len(counts))


def move_offsets(db: ConsumerConnection, moves: Sequence[OffsetMove]) -> None:
    """Correct offsets whose rows this transaction has locked."""
    db.execute(build_move_fence(db.consumer, moves).statement.replace("%", "%%"))


def add_offsets(
    db: ConsumerConnection,
    topic: Topic,
    offsets: list[int],
    last_event_ids: Mapping[tuple[str, int], UUID] = frozendict(),
) -> None:
    """Start reading the partitions of `topic` at `offsets`, except those that have an offset already.

    `last_event_ids` are those of the records just before `offsets`, by topic name and partition.
    """
    query = """
        INSERT INTO tailbox.positions (consumer, topic_id, partition, next_offset, last_offset, last_event_id)
        SELECT %(consumer)s, %(topic_id)s, n - 1, next_offset, next_offset - 1, id
        FROM unnest(%(offsets)s::bigint[], %(ids)s::uuid[]) WITH ORDINALITY AS u(next_offset, id, n)
        ON CONFLICT DO NOTHING
    """
    event_ids = [last_event_ids.get((topic.name, number)) for number in range(len(offsets))]
    with db.connection.transaction():
        subscriptions.store_topic_id(db, topic.name, topic.id)
        db.execute(query, topic_id=topic.id, offsets=offsets, ids=event_ids)


def _delete_offsets(db: ConsumerConnection, offsets: TopicOffsets) -> None:
    db.execute(f"DELETE FROM tailbox.positions WHERE {_HAS_TOPIC_ID}", topic_id=offsets.stored_id)
    subscriptions.clear_topic_id(db, offsets.name)


def move_offsets_to_end(
    db: ConsumerConnection, offsets: TopicOffsets, last_event_ids: Mapping[tuple[str, int], UUID]
) -> None:
    """Replace the stored offsets with the ends that Kafka reported, for a backfill that has staged what is before."""
    _delete_offsets(db, offsets)
    if offsets.topic:
        add_offsets(db, offsets.topic, [high for _, high in offsets.watermarks], last_event_ids)
        query = f"UPDATE tailbox.positions SET last_created_at = now() WHERE {_HAS_TOPIC_ID}"
        db.execute(query, topic_id=offsets.topic.id)


def move_offsets_into_range(db: ConsumerConnection, offsets: TopicOffsets) -> None:
    """Replace each stored offset with the nearest one that Kafka has, giving up the events of a gap."""
    _delete_offsets(db, offsets)
    if offsets.topic:
        stored = {} if offsets.is_recreated else {p.number: p.next_offset for p in offsets.partitions}
        nearest = [min(max(low, stored.get(n, 0)), high) for n, (low, high) in enumerate(offsets.watermarks)]
        add_offsets(db, offsets.topic, nearest)


def send_heartbeat(db: ConsumerConnection) -> None:
    """Show that the partitions have an owner during a backfill, when no offset moves."""
    query = """
        UPDATE tailbox.positions SET heartbeat_at = now() WHERE ctid = ANY (array(
            SELECT ctid FROM tailbox.positions WHERE consumer = %(consumer)s FOR UPDATE SKIP LOCKED))
    """
    db.execute(query)


def _read_topic_offsets(db: ConsumerConnection, brokers: Brokers, name: str, topic: Topic | None) -> TopicOffsets:
    query = """
        SELECT s.topic_id, s.gap, p.partition, p.next_offset, p.last_created_at,
               extract(epoch FROM now() - p.heartbeat_at)::float8, extract(epoch FROM now() - p.moved_at)::float8,
               p.crash_count, p.isolate_until_offset, p.last_offset, p.last_event_id
        FROM tailbox.subscriptions s LEFT JOIN tailbox.positions p USING (consumer, topic_id)
        WHERE s.consumer = %(consumer)s AND s.topic = %(topic)s ORDER BY p.partition
    """
    # Kafka first: offsets only grow, so one that is below a low watermark that was read earlier is truly below it.
    watermarks = brokers.get_watermarks(topic) if topic else []
    rows = db.execute(query, topic=name).fetchall()
    partitions = [PartitionOffsets(*row[2:]) for row in rows if row[2] is not None]
    stored_id, stored_gap = rows[0][0] if partitions else None, rows[0][1] if rows else None
    offsets = TopicOffsets(name, topic, stored_id, partitions, watermarks, stored_gap)
    if topic and not offsets.is_recreated:
        pairs = list(zip(partitions, watermarks, strict=False))
        # For the same reason, an offset past the end may only mean that the end has moved since.
        is_past_end = any(partition.next_offset > high for partition, (_, high) in pairs)
        ends = brokers.get_watermarks(topic) if is_past_end else watermarks
        for (partition, (low, _)), (_, high) in zip(pairs, ends, strict=False):
            partition.low, partition.high = low, high
    return offsets


def read_consumer_offsets(db: ConsumerConnection, brokers: Brokers, topic_names: list[str]) -> list[TopicOffsets]:
    topics = brokers.describe_topics(topic_names)
    return [_read_topic_offsets(db, brokers, name, topics.get(name)) for name in topic_names]
