"""Read-only queries of tailbox.outbox for `audit` and the console. Only `read_payload` loads a payload."""

import time
from collections.abc import Iterator, Sequence
from datetime import datetime
from uuid import UUID

import msgspec

from tailbox.clients.postgres import Connection, fetch_value, force_index_scans
from tailbox.storage.migrations import find_missing_migrations
from tailbox.storage.outbox import ROWS_OF_COMMIT

# A row's transaction id and seq, the key of the index that a search walks from newest to oldest.
type SearchCursor = tuple[int, int]

_TYPE_SAMPLE_ROWS = 20_000
_SEARCH_PAGE_ROWS = 100_000
_NEWEST: SearchCursor = (2**64 - 1, 0)
_OLDEST: SearchCursor = (0, 0)

_COMMIT_OF_ROW = f"""
    LEFT JOIN LATERAL (
        SELECT stamp, stamped_at FROM tailbox.commits c WHERE {ROWS_OF_COMMIT} ORDER BY stamp DESC LIMIT 1) c ON true
"""


class IdGroup(msgspec.Struct):
    aggregate_type: str
    ids: list[str]


class OutboxRow(msgspec.Struct):
    id: str
    aggregate_type: str
    aggregate_id: str
    type: str
    created_at: datetime
    stamp: int | None  # None for a row from before its table was adopted
    committed_at: datetime | None
    metadata: dict[str, str]


class Search(msgspec.Struct, kw_only=True):
    """An event matches if it has `aggregate` or `metadata`."""

    aggregate: str | None = None  # ID or TYPE/ID
    metadata: tuple[str, list[str]] | None = None  # a key, and the values that it may have
    before: SearchCursor | None = None
    created_after: datetime | None = None  # the search may stop at older rows

    def build_condition(self) -> tuple[str, dict[str, object]]:
        conditions, parameters = [], dict[str, object]()
        if self.aggregate is not None:
            aggregate_type, _, key = self.aggregate.partition("/")
            parameters |= {"aggregate": self.aggregate, "aggregate_type": aggregate_type, "key": key}
            conditions.append(
                "aggregateid = %(aggregate)s OR aggregateid = %(key)s AND aggregatetype = %(aggregate_type)s"
            )
        if self.metadata is not None:
            parameters["metadata_key"], parameters["metadata_values"] = self.metadata
            conditions.append("metadata ->> %(metadata_key)s::text = ANY (%(metadata_values)s::text[])")
        return f"({' OR '.join(conditions)})", parameters


def format_id_array(ids: Sequence[str]) -> str:
    """A uuid[] literal. psycopg's own adaptation of a list costs more than the queries that take it."""
    return "{" + ",".join(ids) + "}"


def can_read_outbox(connection: Connection) -> bool:
    """Whether this database has a current outbox that this role may read."""
    if find_missing_migrations(connection, "outbox"):
        return False
    query = (
        "SELECT has_table_privilege('tailbox.outbox', 'select') AND has_table_privilege('tailbox.commits', 'select')"
    )
    return bool(fetch_value(connection, query))


def has_unpublished_outbox(connection: Connection) -> bool:
    """For a consumer's database: whether it also has an outbox whose events wait with no publisher running."""
    return bool(fetch_value(connection, "SELECT tailbox.has_unpublished_outbox()"))


def list_recent_event_types(connection: Connection) -> list[str]:
    query = "SELECT DISTINCT type FROM (SELECT type FROM tailbox.outbox ORDER BY txid DESC, seq DESC LIMIT %s) recent"
    with force_index_scans(connection):
        return [event_type for (event_type,) in connection.execute(query, (_TYPE_SAMPLE_ROWS,))]


def estimate_row_count(connection: Connection) -> int:
    return int(fetch_value(connection, "SELECT reltuples::bigint FROM pg_class WHERE oid = 'tailbox.outbox'::regclass"))


def iter_id_pages(connection: Connection, last_stamp: int, page_rows: int) -> Iterator[list[IdGroup]]:
    """The ids of the rows inserted before `last_stamp`, in pages that hold no snapshot between them."""
    query = """
        SELECT aggregatetype, string_agg(id::text, ',' ORDER BY id) FROM (
            SELECT id, aggregatetype FROM tailbox.outbox WHERE id > %s AND seq BETWEEN 1 AND %s ORDER BY id LIMIT %s
        ) page GROUP BY aggregatetype
    """
    last_id = str(UUID(int=0))
    while rows := connection.execute(query, (last_id, last_stamp, page_rows), prepare=False).fetchall():
        page = [IdGroup(aggregate_type, ids.split(",")) for aggregate_type, ids in rows]
        last_id = max(group.ids[-1] for group in page)
        yield page


def read_rows(connection: Connection, ids: Sequence[str]) -> list[OutboxRow]:
    """Those of `ids` that the outbox has, in commit order."""
    query = f"""
        SELECT o.id::text, o.aggregatetype, o.aggregateid, o.type, o.created_at, c.stamp, c.stamped_at,
               coalesce(o.metadata, '{{}}')
        FROM unnest(%s::uuid[]) u(id)
        CROSS JOIN LATERAL (SELECT * FROM tailbox.outbox WHERE id = u.id LIMIT 1) o {_COMMIT_OF_ROW}
        ORDER BY c.stamp NULLS FIRST, o.seq
    """
    return [OutboxRow(*row) for row in connection.execute(query, (format_id_array(ids),), prepare=False)]


def read_payload(connection: Connection, event_id: str) -> str | None:
    query = "SELECT (SELECT payload::text FROM tailbox.outbox WHERE id = %s)"
    payload: str | None = fetch_value(connection, query, (event_id,))
    return payload


def search_ids(
    connection: Connection, search: Search, limit: int, deadline: float
) -> tuple[list[str], SearchCursor | None]:
    """The ids of the newest `limit` matches, and the cursor from which to continue, if rows are left.

    Another index would slow every emit, so this scans, and stops at the time.monotonic() value `deadline`.
    """
    condition, parameters = search.build_condition()
    boundary_query = """
        SELECT txid::text, seq, created_at FROM tailbox.outbox WHERE (txid, seq) < (%(txid)s::xid8, %(seq)s)
        ORDER BY outbox.txid DESC, seq DESC OFFSET %(page_rows)s LIMIT 1
    """
    match_query = f"""
        SELECT id::text, txid::text, seq FROM tailbox.outbox
        WHERE (txid, seq) < (%(txid)s::xid8, %(seq)s) AND (txid, seq) >= (%(end_txid)s::xid8, %(end_seq)s)
          AND {condition}
        ORDER BY outbox.txid DESC, seq DESC LIMIT %(limit)s
    """
    ids: list[str] = []
    cursor = search.before or _NEWEST
    while True:
        parameters |= {"txid": str(cursor[0]), "seq": cursor[1], "page_rows": _SEARCH_PAGE_ROWS}
        with force_index_scans(connection):
            boundary = connection.execute(boundary_query, parameters, prepare=False).fetchone()
            cursor = (int(boundary[0]), boundary[1]) if boundary else _OLDEST
            parameters |= {"end_txid": str(cursor[0]), "end_seq": cursor[1], "limit": limit - len(ids)}
            rows = connection.execute(match_query.encode(), parameters, prepare=False).fetchall()
        ids += [row[0] for row in rows]
        if len(ids) == limit:
            cursor = (int(rows[-1][1]), rows[-1][2])
        elif boundary and search.created_after and boundary[2] < search.created_after:
            cursor = _OLDEST
        if cursor == _OLDEST:
            return ids, None
        if len(ids) == limit or time.monotonic() > deadline:
            return ids, cursor
