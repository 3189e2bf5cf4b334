"""tailbox.backfills and its pages: events that are staged for a consumer, and how far it has applied them."""

from datetime import datetime
from typing import Any, Literal
from uuid import UUID, uuid7
lazy from compression import zstd

import msgspec
from psycopg import sql

from tailbox.codec.records import HEADER_NAMES, Record, RecordFormat, mark_replays, parse_records, unpack_headers
from tailbox.storage.consumer_connection import ConsumerConnection
from tailbox.storage.consumers import Fence

type BackfillKind = Literal["start", "recover", "replay"]

_LEASE_END = "clock_timestamp() + interval '5 seconds'"


class Backfill(msgspec.Struct, frozen=True):
    id: UUID
    kind: BackfillKind
    description: str
    started_at: datetime
    seconds_since_moved: float
    record_count: int
    next_index: int
    crash_count: int
    isolate_until_index: int


_COLUMNS = """
    id, kind, description, started_at, extract(epoch FROM now() - moved_at)::float8, record_count, next_index,
    crash_count, isolate_until_index
"""


class Page(msgspec.Struct, array_like=True, gc=False):
    """A row starts with the topic, key and value. The values of HEADER_NAMES follow them, if it is from the outbox.

    `build_kafka_row` makes the other kind.
    """

    rows: list[Any]
    flags: list[int]
    is_from_outbox: bool = True

    def build_records(self, end_index: int, record_format: RecordFormat | None) -> list[Record]:
        topics = {topic: topic.decode() for topic in {row[0] for row in self.rows}}
        if self.is_from_outbox:
            records = [
                Record(topics[row[0]], row[1], row[2], list(zip(HEADER_NAMES, row[3:], strict=False)))
                for row in self.rows
            ]
        else:
            records = [
                Record(topics[topic], key, value, unpack_headers(headers), timestamp_ms=timestamp_ms)
                for topic, key, value, headers, timestamp_ms, _ in self.rows
            ]
        for index, (record, flags) in enumerate(zip(records, self.flags, strict=True), end_index - len(records)):
            record.backfill_index, record.flags = index, flags
        return mark_replays(parse_records(records, None if self.is_from_outbox else record_format))


def build_kafka_row(record: Record) -> tuple[Any, ...]:
    """Return the row for a parsed record that is an event. It ends with the event's type."""
    topic, key, value = record.topic.encode(), record.key or b"", record.raw_value or record.value
    return topic, key, value, record.packed_headers, record.timestamp_ms, record.event.type


def decode_page(data: bytes) -> Page:
    return msgspec.msgpack.decode(zstd.decompress(data), type=Page)


def format_is_absent(consumer: str) -> str:
    """Return a condition for a fence: the consumer has no backfill, so its live records may be applied."""
    return f"NOT EXISTS (SELECT FROM tailbox.backfills WHERE consumer = {sql.quote(consumer)})"


def read_backfill(db: ConsumerConnection) -> Backfill | None:
    row = db.execute(f"SELECT {_COLUMNS} FROM tailbox.backfills WHERE consumer = %(consumer)s").fetchone()
    return Backfill(*row) if row else None


def store_backfill(db: ConsumerConnection, kind: BackfillKind, description: str, record_count: int) -> None:
    """Create the consumer's backfill, or extend it to `record_count`. The caller holds `lock_consumer`."""
    query = """
        INSERT INTO tailbox.backfills (consumer, id, kind, description, record_count)
        VALUES (%(consumer)s, %(id)s, %(kind)s, %(description)s, %(record_count)s)
        ON CONFLICT (consumer) DO UPDATE SET record_count = excluded.record_count
    """
    db.execute(query, id=uuid7(), kind=kind, description=description, record_count=record_count)


def delete_backfill(db: ConsumerConnection) -> None:
    db.execute("DELETE FROM tailbox.backfills WHERE consumer = %(consumer)s")
    db.execute("DELETE FROM tailbox.backfill_pages WHERE consumer = %(consumer)s")


def store_page(db: ConsumerConnection, end_index: int, page: Page) -> None:
    query = """
        INSERT INTO tailbox.backfill_pages (consumer, end_index, records) VALUES (%(consumer)s, %(end_index)s, %(data)b)
        ON CONFLICT (consumer, end_index) DO UPDATE SET records = excluded.records
    """
    db.execute(query, end_index=end_index, data=zstd.compress(msgspec.msgpack.encode(page), 1))


def read_pages(db: ConsumerConnection, from_index: int, limit: int) -> list[tuple[int, bytes]]:
    """Return the end index and the data of the page that holds record `from_index`, and of those that follow."""
    query = """
        SELECT end_index, records FROM tailbox.backfill_pages
        WHERE consumer = %(consumer)s AND end_index > %(from_index)s ORDER BY end_index LIMIT %(limit)s
    """
    return db.execute(query, from_index=from_index, limit=limit).fetchall()


def acquire_lease(db: ConsumerConnection, holder: str) -> Backfill | None:
    """Take or renew the lease. Taking one that its holder did not release counts as a crash."""
    query = f"""
        UPDATE tailbox.backfills SET lease_holder = %(holder)s, lease_until = {_LEASE_END},
            crash_count = crash_count + coalesce(lease_holder <> %(holder)s, false)::integer
        WHERE ctid = (SELECT ctid FROM tailbox.backfills WHERE consumer = %(consumer)s
                          AND (lease_holder IS NULL OR lease_holder = %(holder)s OR lease_until < now())
                      FOR UPDATE SKIP LOCKED)
        RETURNING {_COLUMNS}
    """
    row = db.execute(query, holder=holder).fetchone()
    return Backfill(*row) if row else None


def release_lease(db: ConsumerConnection, holder: str) -> None:
    query = (
        "UPDATE tailbox.backfills SET lease_holder = NULL WHERE consumer = %(consumer)s AND lease_holder = %(holder)s"
    )
    db.execute(query, holder=holder)


def store_isolation(db: ConsumerConnection, until_index: int) -> None:
    query = "UPDATE tailbox.backfills SET isolate_until_index = %(until_index)s WHERE consumer = %(consumer)s"
    db.execute(query, until_index=until_index)


def build_fence(backfill_id: UUID, holder: str, next_index: int, *, locks_row: bool) -> Fence:
    return Fence(f"""
        SELECT FROM tailbox.backfills
        WHERE id = '{backfill_id}' AND lease_holder = {sql.quote(holder)}
          AND {f"next_index = {next_index} FOR UPDATE" if locks_row else f"next_index >= {next_index}"}
    """)


def move_cursor(db: ConsumerConnection, next_index: int, isolation_crash_count: int) -> None:
    """Record that the records before `next_index` are finished, and delete their pages. The last ends the backfill."""
    query = f"""
        WITH finished_pages AS (
            DELETE FROM tailbox.backfill_pages WHERE consumer = %(consumer)s AND end_index <= %(next_index)s
        ), finished AS (
            DELETE FROM tailbox.backfills WHERE consumer = %(consumer)s AND record_count <= %(next_index)s
        )
        UPDATE tailbox.backfills SET next_index = %(next_index)s, moved_at = now(), lease_until = {_LEASE_END},
            crash_count = CASE WHEN %(next_index)s < isolate_until_index THEN %(isolation_crash_count)s ELSE 0 END
        WHERE consumer = %(consumer)s AND record_count > %(next_index)s
    """
    db.execute(query, next_index=next_index, isolation_crash_count=isolation_crash_count)
