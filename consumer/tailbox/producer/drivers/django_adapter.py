"""Django: `django.db.connection`, or one of `django.db.connections`."""

from typing import Any

from tailbox.producer.drivers.base import Parameters, Rows, build_autocommit_error


def execute(connection: Any, statement: str, parameters: Parameters, fetch: bool, writes: bool) -> Rows:
    if writes and connection.get_autocommit():
        raise build_autocommit_error(f"`transaction.atomic(using={connection.alias!r})`")
    with connection.cursor() as cursor:
        cursor.execute(statement, parameters)
        return list(cursor.fetchall()) if fetch else []
