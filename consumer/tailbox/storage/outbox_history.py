"""Reading the retained outbox in commit order, and placing a consumer's start in that order."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import datetime
from typing import Any

import msgspec
from psycopg.types.string import ByteaBinaryLoader

from tailbox.clients.postgres import Connection, fetch_value
from tailbox.codec.records import ROW_AS_RECORD, format_topic_name
from tailbox.errors import TailboxError
from tailbox.storage import starts
from tailbox.storage.consumer_connection import ConsumerConnection
from tailbox.storage.outbox import ROWS_OF_COMMIT, wait_for_stamped_commits

# ROW_AS_RECORD as UTF-8 bytes, with the topic for the aggregate type. Then the commit's Unix time, stamp and seq.
type Row = tuple[Any, ...]
TOPIC, KEY, VALUE, EVENT_ID, EVENT_TYPE = range(5)

_PAGE_ROWS = 5000
_PAGE_BYTES = 4 * 2**20
# libpq holds two chunks at a time, and a row can have 1 MB.
_CHUNK_ROWS = 32
_COMMIT_TIMEOUT_SECONDS = 30

_ROWS = f"""
    SELECT %(prefix)s::text || '.' || {ROW_AS_RECORD}, date_part('epoch', c.stamped_at), c.stamp, o.seq
    FROM tailbox.commits c, LATERAL (
        SELECT * FROM tailbox.outbox o
        WHERE {ROWS_OF_COMMIT} AND aggregatetype = ANY (%(aggregate_types)s)
          AND (%(aggregate)s::text IS NULL OR %(aggregate)s IN (aggregateid, aggregatetype || '/' || aggregateid))
        ORDER BY seq OFFSET 0) o
    WHERE c.stamp >= %(first_stamp)s ORDER BY c.stamp
"""


class Commit(msgspec.Struct, frozen=True):
    """The position of one event in commit order."""

    topic: str
    key: bytes
    time: float
    position: tuple[int, int]  # its stamp and seq


def get_own_topics(topics: Collection[str], prefix: str) -> list[str]:
    """Return those that the outbox with this topic prefix publishes."""
    return [topic for topic in topics if topic.rpartition(".")[0] == prefix]


@contextmanager
def open_snapshot(outbox: Connection) -> Iterator[None]:
    """A transaction that sees every event that is in Kafka now."""
    # The connector reads the WAL, where a commit can be before it is visible.
    if not wait_for_stamped_commits(outbox, _COMMIT_TIMEOUT_SECONDS):
        raise TailboxError(f"A writer has been committing for {_COMMIT_TIMEOUT_SECONDS} s. Try again once it ends.")
    with outbox.transaction():
        outbox.execute(
            "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SET LOCAL enable_sort = off; SET LOCAL jit = off;"
            "SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; SET LOCAL statement_timeout = 0;"
            "SET LOCAL idle_in_transaction_session_timeout = 0"
        )
        yield


def iter_pages(
    outbox: Connection, prefix: str, topics: list[str], *, since: datetime | None = None, aggregate: str | None = None
) -> Iterator[list[Row]]:
    """Yield the events of `topics` in commit order. Call it inside `open_snapshot`. `aggregate` is ID or TYPE/ID."""
    # A suffix of the commit order, so that no aggregate has a hole where stamps and times disagree.
    query = "SELECT min(stamp) FROM tailbox.commits WHERE stamped_at >= %s"
    first_stamp = fetch_value(outbox, query, (since,)) if since else 0
    parameters = {
        "prefix": prefix,
        "aggregate_types": [topic.rpartition(".")[2] for topic in topics],
        "aggregate": aggregate,
        "first_stamp": first_stamp,
    }
    cursor = outbox.cursor(binary=True)
    for type_name in ("text", "varchar"):
        cursor.adapters.register_loader(type_name, ByteaBinaryLoader)
    page: list[Row] = []
    byte_count = 0
    with closing(cursor.stream(_ROWS, parameters, size=_CHUNK_ROWS)) as rows:  # type: ignore[type-var]
        for row in rows:
            page.append(row)
            byte_count += len(row[VALUE])
            if byte_count > _PAGE_BYTES or len(page) == _PAGE_ROWS:
                yield page
                page, byte_count = [], 0
    if page:
        yield page


def read_oldest_commit_time(outbox: Connection) -> datetime | None:
    query = "SELECT (SELECT stamped_at FROM tailbox.commits ORDER BY stamp LIMIT 1)"
    stamped_at: datetime | None = fetch_value(outbox, query)
    return stamped_at


def read_commits(outbox: Connection, prefix: str, event_ids: Sequence[str]) -> dict[str, Commit]:
    """Return those of the events that the outbox has, by id."""
    query = f"""
        SELECT o.id::text, o.aggregatetype, o.aggregateid, date_part('epoch', c.stamped_at), c.stamp, o.seq
        FROM unnest(%s::uuid[]) u(id), LATERAL (SELECT * FROM tailbox.outbox WHERE id = u.id LIMIT 1) o,
            LATERAL (SELECT * FROM tailbox.commits c WHERE {ROWS_OF_COMMIT} ORDER BY stamp DESC LIMIT 1) c
    """
    rows = outbox.execute(query, ("{" + ",".join(event_ids) + "}",), prepare=False)
    return {
        event_id: Commit(format_topic_name(prefix, aggregate_type), key.encode(), time, (stamp, seq))
        for event_id, aggregate_type, key, time, stamp, seq in rows
    }


class HistoryBoundary:
    """A consumer's starts in commit order. created_at would drop a long transaction that spans a start."""

    def __init__(self, db: ConsumerConnection, outbox: Connection, prefix: str) -> None:
        self._outbox = outbox
        self._prefix = prefix
        self._starts = starts.read_starts(db)
        first_ids = [str(s.first_event_id) for by_topic in self._starts.values() for s in by_topic if s.first_event_id]
        self._first_commits = read_commits(outbox, prefix, first_ids)

    def _is_before_start(self, commit: Commit) -> bool:
        if (start := starts.find_start(self._starts, commit.topic, commit.key)) is None:
            return False
        if first_commit := self._first_commits.get(str(start.first_event_id)):
            return commit.position < first_commit.position
        return commit.time < start.time

    def excludes_row(self, row: Row) -> bool:
        return bool(self._starts) and self._is_before_start(Commit(row[TOPIC].decode(), row[KEY], row[-3], row[-2:]))

    def find_excluded(self, event_ids: Sequence[str]) -> set[str]:
        """Return those of the events that are before the consumer's start."""
        commits = read_commits(self._outbox, self._prefix, event_ids) if self._starts else {}
        return {event_id for event_id, commit in commits.items() if self._is_before_start(commit)}
