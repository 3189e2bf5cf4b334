"""Deleting old rows, in short transactions that skip whatever is locked."""

from collections import Counter
from datetime import datetime

from tailbox.clients.postgres import Connection, fetch_value, force_index_scans
from tailbox.storage.outbox import ROWS_OF_COMMIT
from tailbox.storage.publisher_state import record_prune

_BATCH_ROWS = 5000
_BATCH_PAGES = 64

_LAST_OLD_STAMP_OF_BATCH = """
    SELECT max(stamp) FILTER (WHERE stamped_at < %(cutoff)s) FROM (
        SELECT stamp, stamped_at FROM tailbox.commits WHERE stamp BETWEEN %(first)s AND %(published)s
        ORDER BY stamp LIMIT %(rows)s) batch
"""
_IS_OLD_COMMIT = "c.stamp BETWEEN %(first)s AND %(last)s AND c.stamped_at < %(cutoff)s"
# Continues after (%(stamp)s, %(seq)s), so that it never rescans the dead index entries of a huge transaction.
_DELETE_ROWS = f"""
    WITH to_delete AS (
        SELECT o.id, c.stamp, o.seq FROM tailbox.commits c, LATERAL (
            SELECT id, seq FROM tailbox.outbox o
            WHERE {ROWS_OF_COMMIT} AND o.seq > CASE WHEN c.stamp = %(stamp)s THEN %(seq)s ELSE 0 END
            ORDER BY seq LIMIT %(rows)s FOR UPDATE SKIP LOCKED) o
        WHERE {_IS_OLD_COMMIT} AND c.stamp >= %(stamp)s ORDER BY c.stamp, o.seq LIMIT %(rows)s
    ), deleted AS (DELETE FROM tailbox.outbox WHERE id = ANY (array(SELECT id FROM to_delete)))
    SELECT count(*) OVER (), stamp, seq FROM to_delete ORDER BY stamp DESC, seq DESC LIMIT 1
"""
_DELETE_EMPTY_COMMITS = f"""
    DELETE FROM tailbox.commits WHERE stamp = ANY (array(
        SELECT stamp FROM tailbox.commits c
        WHERE {_IS_OLD_COMMIT} AND (SELECT true FROM tailbox.outbox o WHERE {ROWS_OF_COMMIT} LIMIT 1) IS NULL
        FOR UPDATE SKIP LOCKED))
"""


def delete_by_page(connection: Connection, table: str, condition: str, parameters: dict[str, object]) -> int:
    """Delete the rows of tailbox.`table` that meet `condition`, and return how many.

    It walks the table by physical address, so that frequently written tables need no index on time.
    """
    leaves_query = """
        SELECT relid::text, pg_relation_size(relid) / current_setting('block_size')::integer
        FROM (SELECT relid FROM pg_partition_tree(%(table)s) WHERE isleaf UNION SELECT %(table)s::regclass) leaves
    """
    deleted_count = 0
    for leaf, page_count in connection.execute(leaves_query, {"table": f"tailbox.{table}"}).fetchall():
        name = leaf.replace("%", "%%")
        query = f"""
            DELETE FROM ONLY {name} WHERE ctid = ANY (array(
                SELECT ctid FROM ONLY {name} WHERE ctid >= %(from)s::tid AND ctid < %(to)s::tid AND {condition}
                FOR UPDATE SKIP LOCKED))
        """
        for page in range(0, page_count, _BATCH_PAGES):
            bounds = {"from": f"({page},0)", "to": f"({page + _BATCH_PAGES},0)"}
            deleted_count += connection.execute(query.encode(), parameters | bounds, prepare=False).rowcount
    return deleted_count


def is_next_commit_old(connection: Connection, stamp: int, cutoff: datetime) -> bool:
    """Whether the first commit after `stamp` was made before `cutoff`."""
    query = "SELECT (SELECT stamped_at < %s FROM tailbox.commits WHERE stamp > %s ORDER BY stamp LIMIT 1)"
    return bool(fetch_value(connection, query, (cutoff, stamp)))


def delete_old_events(connection: Connection, published_stamp: int, cutoff: datetime) -> Counter[str]:
    """Delete the commits up to `published_stamp` that were made before `cutoff`. Returns row counts by table."""
    counts = Counter[str]()
    parameters: dict[str, object] = {"first": 0, "published": published_stamp, "cutoff": cutoff, "rows": _BATCH_ROWS}
    while last_stamp := connection.execute(_LAST_OLD_STAMP_OF_BATCH, parameters, prepare=False).fetchall()[0][0]:
        parameters |= {"last": last_stamp, "stamp": 0, "seq": 0}
        newest_query = f"SELECT max(stamped_at) FROM tailbox.commits c WHERE {_IS_OLD_COMMIT}"
        record_prune(connection, published_stamp, fetch_value(connection, newest_query, parameters))
        while True:
            with force_index_scans(connection):
                row = connection.execute(_DELETE_ROWS, parameters, prepare=False).fetchone()
            if row is None:
                break
            row_count, parameters["stamp"], parameters["seq"] = row
            counts["outbox"] += row_count
        counts["commits"] += connection.execute(_DELETE_EMPTY_COMMITS, parameters, prepare=False).rowcount
        parameters["first"] = last_stamp + 1
    # An adopted table's own rows have no stamp. The old connector published them.
    if published_stamp and fetch_value(connection, "SELECT EXISTS (SELECT FROM tailbox.outbox WHERE txid = '0')"):
        condition = "txid = '0' AND created_at < %(cutoff)s"
        counts["outbox"] += delete_by_page(connection, "outbox", condition, {"cutoff": cutoff})
    return counts


def find_oldest_deliverable_time(connection: Connection) -> datetime:
    """No event that can still reach a consumer, from an open transaction or by `recover`, was created earlier."""
    # In this order, so that a transaction that commits in between is seen by one of the two.
    transactions_query = """
        SELECT least(now(), min(xact_start)) FROM pg_stat_activity
        WHERE datname = current_database() AND backend_type = 'client backend'
    """
    oldest_transaction = fetch_value(connection, transactions_query)
    rows_query = "SELECT least(%s, min(created_at)) FROM tailbox.outbox"
    oldest: datetime = fetch_value(connection, rows_query, (oldest_transaction,))
    return oldest
