"""Reading the outbox in commit order while it is being written.

A batch is the commits that are visible in one snapshot and were not in the one before, so a transaction that commits
late is part of a later batch.
"""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import msgspec
from psycopg.types.string import ByteaBinaryLoader

from tailbox.clients import postgres
from tailbox.clients.postgres import Connection
from tailbox.codec.records import ROW_AS_RECORD
from tailbox.storage.publisher_state import Cursor

# libpq holds two chunks at a time, and a row can have 1 MB.
_CHUNK_ROWS = 32

_FIRST_BATCH = """
    SELECT pg_current_snapshot()::text, min(stamp), max(stamp) FROM tailbox.commits WHERE stamp > %(watermark)s
"""

# The ids that were in progress are listed, so a long transaction does not widen the search.
_NEXT_BATCH = """
    SELECT pg_current_snapshot()::text, min(stamp), max(stamp) FROM (
        SELECT stamp FROM tailbox.commits
        WHERE txid >= pg_snapshot_xmax(%(snapshot)s::pg_snapshot) AND txid < pg_snapshot_xmax(pg_current_snapshot())
        UNION ALL
        SELECT stamp FROM pg_snapshot_xip(%(snapshot)s::pg_snapshot) x(txid),
            LATERAL (SELECT stamp FROM tailbox.commits WHERE txid = x.txid OFFSET 0) late
        OFFSET 0
    ) new_commits WHERE stamp > %(watermark)s
"""

_PAGE = f"""
    SELECT {ROW_AS_RECORD}, date_part('epoch', stamped_at), stamp, seq FROM (
        SELECT c.stamp, c.stamped_at, o.* FROM tailbox.commits c, LATERAL (
            SELECT * FROM tailbox.outbox
            WHERE txid = c.txid AND seq < c.stamp
              AND seq >= CASE WHEN c.stamp = %(stamp)s THEN greatest(c.first_seq, %(seq)s + 1) ELSE c.first_seq END
            ORDER BY seq LIMIT %(max_rows)s) o
        WHERE c.stamp BETWEEN %(stamp)s AND %(last_stamp)s
          AND (%(published_snapshot)s::pg_snapshot IS NULL
               OR pg_visible_in_snapshot(c.txid, %(batch_snapshot)s::pg_snapshot)
                  AND NOT pg_visible_in_snapshot(c.txid, %(published_snapshot)s::pg_snapshot))
        ORDER BY c.stamp, o.seq LIMIT %(max_rows)s) o
"""


class Batch(NamedTuple):
    snapshot: str
    first_stamp: int | None  # None if the batch is empty
    last_stamp: int


def get_cluster_id(connection: Connection) -> str:
    """Identifies the cluster and timeline, outside which a snapshot has no meaning."""
    query = "SELECT system_identifier || '/' || timeline_id FROM pg_control_system(), pg_control_checkpoint()"
    return str(postgres.fetch_value(connection, query))


def get_snapshot_xmin(snapshot: str) -> int:
    return int(snapshot.partition(":")[0])


def is_current_snapshot(connection: Connection, snapshot: str) -> bool:
    """Whether no transaction has ended since `snapshot`. It costs the server a tenth of `read_next_batch`."""
    return bool(postgres.fetch_value(connection, "SELECT pg_current_snapshot()::text") == snapshot)


def read_next_batch(connection: Connection, published_snapshot: str | None, watermark: int) -> Batch:
    query = _NEXT_BATCH if published_snapshot else _FIRST_BATCH
    parameters = {"snapshot": published_snapshot, "watermark": watermark}
    ((snapshot, first_stamp, last_stamp),) = connection.execute(query, parameters, prepare=False)
    return Batch(snapshot, first_stamp, last_stamp or 0)


@contextmanager
def stream_page(connection: Connection, cursor: Cursor, max_rows: int) -> Iterator[Iterator[tuple[Any, ...]]]:
    """The rows of the cursor's batch that follow it: ROW_AS_RECORD as UTF-8 bytes, then the commit time, stamp and seq.

    They are streamed, so that memory stays bounded and the server reads while the caller sends.
    """
    reader = connection.cursor(binary=True)
    for type_name in ("text", "varchar"):
        reader.adapters.register_loader(type_name, ByteaBinaryLoader)
    rows = reader.stream(_PAGE, {**msgspec.structs.asdict(cursor), "max_rows": max_rows}, size=_CHUNK_ROWS)
    with postgres.force_index_scans(connection), closing(rows):  # type: ignore[type-var]
        yield rows
