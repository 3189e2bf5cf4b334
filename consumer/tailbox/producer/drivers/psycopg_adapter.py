"""psycopg 3: a connection or a cursor, synchronous or asynchronous."""

import weakref
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row

from tailbox.producer.drivers.base import Parameters, Rows, build_autocommit_error

# A cursor that has run the statement before need not look its adapters up again.
_cursors: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def _get_cursor(target: Any, cursor_class: Any, fetch: bool, writes: bool) -> Any:
    connection = target.connection  # a connection's own attribute returns itself
    if writes and connection.autocommit and connection.pgconn.transaction_status == TransactionStatus.IDLE:
        raise build_autocommit_error("`with conn.transaction():`")
    if fetch:
        return cursor_class(connection, row_factory=tuple_row)
    if (cursor := _cursors.get(connection)) is None:
        # Through a proxy, so that a connection that its owner drops still closes.
        cursor = _cursors[connection] = cursor_class(weakref.proxy(connection), row_factory=tuple_row)
    return cursor


def execute(target: Any, statement: str, parameters: Parameters, fetch: bool, writes: bool) -> Rows:
    cursor = _get_cursor(target, psycopg.Cursor, fetch, writes)
    cursor.execute(statement, parameters)
    return cursor.fetchall() if fetch else []


async def aexecute(target: Any, statement: str, parameters: Parameters, fetch: bool, writes: bool) -> Rows:
    cursor = _get_cursor(target, psycopg.AsyncCursor, fetch, writes)
    await cursor.execute(statement, parameters)
    return await cursor.fetchall() if fetch else []
