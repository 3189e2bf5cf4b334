"""psycopg2: a connection or a cursor."""

from typing import Any

from psycopg2 import extensions

from tailbox.producer.drivers.base import Parameters, Rows, build_autocommit_error


def execute(target: Any, statement: str, parameters: Parameters, fetch: bool, writes: bool) -> Rows:
    connection = target.connection if isinstance(target, extensions.cursor) else target
    if writes and connection.autocommit and connection.info.transaction_status == extensions.TRANSACTION_STATUS_IDLE:
        raise build_autocommit_error("a transaction, on a connection whose autocommit is False")
    with connection.cursor(cursor_factory=extensions.cursor) as cursor:
        cursor.execute(statement, parameters)
        return cursor.fetchall() if fetch else []
