"""The INSERT statements that emit events. They run on the application's connection, through any driver.

A row maps column names to values that are str or int. Columns that keep their default are left out.
"""

import functools
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import msgspec

type EventRow = dict[str, Any]
type Statement = tuple[str, dict[str, Any]]

OUTBOX_TABLE = "tailbox.outbox"
SCHEDULED_TABLE = "tailbox.scheduled_events"

_COLUMN_TYPES = frozendict(
    id="uuid",
    aggregatetype="text",
    aggregateid="text",
    type="text",
    payload="jsonb",
    aggregate_version="bigint",
    schema_version="integer",
    traceparent="text",
    metadata="jsonb",
    deliver_at="timestamptz",
)

# Whether an INSERT into the outbox runs only tailbox's own code, and so commutes with writes to other tables.
IS_OUTBOX_SELF_CONTAINED = """
    SELECT EXISTS (
        SELECT FROM pg_class c
        WHERE oid = to_regclass('tailbox.outbox') AND relkind = 'r' AND NOT relhasrules AND NOT relrowsecurity
          AND NOT EXISTS (SELECT FROM pg_trigger t JOIN pg_proc f ON f.oid = t.tgfoid
                          WHERE t.tgrelid = c.oid AND f.pronamespace <> c.relnamespace)
          AND NOT EXISTS (SELECT FROM pg_constraint WHERE conrelid = c.oid AND contype = 'c')
          AND NOT EXISTS (SELECT FROM pg_attrdef d JOIN pg_attribute a ON (a.attrelid, a.attnum) = (d.adrelid, d.adnum)
                          WHERE d.adrelid = c.oid
                            AND a.attname NOT IN ('id', 'schema_version', 'created_at', 'seq', 'txid')))
"""

_single_outbox_inserts: set[str] = set()


def get_table(row: EventRow) -> str:
    return SCHEDULED_TABLE if "deliver_at" in row else OUTBOX_TABLE


def _format_placeholder(column: str) -> str:
    if _COLUMN_TYPES[column] in ("text", "bigint", "integer"):
        return f"%({column})s"
    # Bound as text, or a codec that the application registered with asyncpg would encode the value again.
    return f"CAST(CAST(%({column})s AS text) AS {_COLUMN_TYPES[column]})"


@functools.cache
def _format_single_insert(table: str, columns: tuple[str, ...]) -> str:
    statement = f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({', '.join(map(_format_placeholder, columns))})"
    if table == OUTBOX_TABLE:
        _single_outbox_inserts.add(statement)
    return statement


def is_single_outbox_insert(statement: object) -> bool:
    """Whether `build_inserts` returned `statement` for one outbox row, which is then its parameters."""
    return statement in _single_outbox_inserts


@functools.cache
def _format_bulk_insert(table: str, columns: frozenset[str]) -> str:
    names = [column for column in _COLUMN_TYPES if column in columns]
    casts = {name: f"CAST({name} AS {_COLUMN_TYPES[name]})" for name in names}
    if "schema_version" in casts:
        casts["schema_version"] = f"coalesce({casts['schema_version']}, 1)"
    fields = ", ".join(f"{name} text" for name in names)
    return (
        f"INSERT INTO {table} ({', '.join(names)}) SELECT {', '.join(casts.values())} "
        f"FROM ROWS FROM (json_to_recordset(CAST(CAST(%(rows)s AS text) AS json)) AS ({fields})) "
        "WITH ORDINALITY ORDER BY ordinality"
    )


def _build_insert(table: str, rows: Sequence[EventRow]) -> Statement:
    if len(rows) == 1:
        return _format_single_insert(table, tuple(rows[0])), rows[0]
    return _format_bulk_insert(table, frozenset().union(*rows)), {"rows": msgspec.json.encode(rows).decode()}


def build_inserts(rows: Sequence[EventRow]) -> list[Statement]:
    """Return one statement for each table that `rows` go to. Rows of one table keep their order."""
    if len(rows) == 1:
        return [_build_insert(get_table(rows[0]), rows)]
    return [_build_insert(table, list(group)) for table, group in groupby(sorted(rows, key=get_table), get_table)]
