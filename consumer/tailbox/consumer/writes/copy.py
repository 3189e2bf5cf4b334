"""Sending a run of inserts into one table as COPY."""

import re
from collections.abc import Mapping, Sequence
from datetime import date, datetime
from decimal import Decimal
from itertools import chain
from operator import itemgetter
from typing import Any
from uuid import UUID

import msgspec
import psycopg

from tailbox.clients.libpq import CopyIn
from tailbox.clients.postgres import Connection
from tailbox.consumer.writes.buffer import Write, WriteError

_INTEGERS = frozenset({"int2", "int4", "int8"})
_TEXTS = frozenset({"text", "varchar"})
_CSV_TYPES = frozenset({type(None), bool, int, str, UUID})
_JSON_ENCODER = msgspec.json.Encoder()

# COPY parses a value's text with the column's type modifier, where INSERT parses it without one and then casts.
# For these pairs of a Python type and a column type the result is the same. It is not for a UUID in a text column,
# an aware datetime in a `timestamp` column, a float in an integer one, or '1' in an `interval day`.
_EQUIVALENT_COLUMN_TYPES: frozendict[type, frozenset[str]] = frozendict(
    {
        str: _TEXTS | _INTEGERS | {"bpchar", "json", "jsonb", "uuid", "numeric", "bool", "date", "timestamptz", "enum"},
        bool: frozenset({"bool"}),
        int: _INTEGERS | _TEXTS | {"numeric", "float8"},
        float: frozenset({"float8"}),
        Decimal: frozenset({"numeric"}),
        bytes: frozenset({"bytea"}),
        UUID: frozenset({"uuid"}),
        date: frozenset({"date"}),
        datetime: frozenset({"timestamptz"}),
    }
)


def can_send_as_text(
    columns: Sequence[str], rows: list[tuple[Any, ...]], column_types: Mapping[str, str | None]
) -> bool:
    """Whether the values' text, parsed as the columns' types, is what a single INSERT would store."""
    if set(map(type, rows)) != {tuple} or set(map(len, rows)) != {len(columns)}:
        return False
    for index, column in enumerate(columns):
        if column_types.get(column) is None:
            return False
        value_types = set(map(type, map(itemgetter(index), rows))) - {type(None)}
        if any(column_types[column] not in _EQUIVALENT_COLUMN_TYPES.get(value_type, ()) for value_type in value_types):
            return False
    return bool(columns)


def _format_as_csv(rows: list[tuple[Any, ...]]) -> bytes | None:
    """Return None unless each row's JSON array, without its brackets, is a line of CSV with the same values.

    That is several times faster than psycopg's formatter.
    """
    if not _CSV_TYPES.issuperset(map(type, chain.from_iterable(rows))):
        return None
    try:
        lines = _JSON_ENCODER.encode_lines(rows)
    except ValueError:  # a lone surrogate
        return None
    return None if b"\\" in lines else lines[1:-2].replace(b"]\n[", b"\n") + b"\n"


class PendingCopy:
    """Sends the rows. The server may still be storing them until `wait` returns."""

    def __init__(
        self, connection: Connection, statement: str, writes: list[Write], rows: list[tuple[Any, ...]]
    ) -> None:
        self._target = target = writes[0][0]
        self._writes = writes
        csv_data = _format_as_csv(rows) if connection.info.encoding == "utf-8" else None
        try:
            self._copy = CopyIn(connection, statement if csv_data is None else f"{statement} (FORMAT csv, NULL 'null')")
        except psycopg.Error as error:
            raise WriteError(error, target, writes[0][2]) from None
        if csv_data is None:
            self._write_text_rows(connection, rows)
        else:
            self._copy.write(csv_data)
        self._copy.end()

    def _write_text_rows(self, connection: Connection, rows: list[tuple[Any, ...]]) -> None:
        try:
            with psycopg.Copy(psycopg.Cursor(connection), writer=self._copy) as formatter:
                write_row = formatter.write_row
                for row in rows:
                    write_row(row)
        except (psycopg.DataError, ValueError) as error:
            self._copy.abort()
            failed_write = next(write for write in self._writes if write[1] is row)
            raise WriteError(error, self._target, failed_write[2]) from None

    def wait(self) -> None:
        try:
            self._copy.wait()
        except psycopg.Error as error:
            line = re.search(r"COPY .*?, \S+ (\d+)", error.diag.context or "")
            call_index = self._writes[int(line[1]) - 1][2] if line and 1 <= int(line[1]) <= len(self._writes) else None
            raise WriteError(error, self._target, call_index) from None
