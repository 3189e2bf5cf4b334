"""Column types and Python values, for checking that a queued insert stores what a single INSERT stores."""

import enum
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from ipaddress import ip_address
from uuid import UUID

from psycopg.types.json import Jsonb
from psycopg.types.range import Range

from postgres.differential.step import Step

ROWS_PER_EVENT = 20

TYPE_DEFINITIONS = """
    CREATE TYPE colour AS ENUM ('red', '1');
    CREATE TYPE pair AS (first int, second int);
    CREATE DOMAIN positive AS int CHECK (VALUE > 0);
    CREATE DOMAIN short_text AS varchar(3);
    CREATE DOMAIN any_text AS text;
    CREATE DOMAIN whole_days AS interval day;
    CREATE DOMAIN price AS numeric(6, 1)
"""
COLUMN_TYPES = [
    *("text", "varchar(3)", "char(3)", '"char"', "name", "bytea", "uuid", "boolean", "bit(1)", "varbit(3)"),
    *("smallint", "integer", "bigint", "real", "double precision", "numeric", "numeric(6, 1)", "money", "oid"),
    *("date", "timestamp", "timestamptz", "timestamptz(0)", "time", "timetz", "interval", "interval day"),
    *("json", "jsonb", "int[]", "text[]", "varchar(1)[]", "inet", "int4range", "tsvector"),
    *("colour", "pair", "positive", "short_text", "any_text", "whole_days", "price"),
]


class Colour(enum.Enum):
    red = "crimson"


class Priority(enum.IntEnum):
    HIGH = 1


class Status(enum.StrEnum):
    OPEN = "red"


OFFSET = timezone(timedelta(hours=5, minutes=30))
VALUES = [
    *(None, True, 0, 1, -7, 70_000, 2**40, 2**53 + 1, 10**30),
    *(1.0, 2.5, 0.1, -0.0, 1e20, 1 / 3, 16777217.000000004, float("nan"), float("inf")),
    *(Decimal("2.5"), Decimal("1.10"), Decimal("1E+3"), Decimal("-0.00"), Decimal("NaN")),
    *("", "1", " 1 ", "101", "red", "abc   ", "abcd", "t", "é😀", "a\tb\\N\r\n'\"", "\\N", "\\.", "\\x41", "a\x00b"),
    *("2027-01-02", "2027-01-02 03:04:05.678+05", "1 day 02:00", '{"b": 1,  "a": 1.0}', "{1,2}", "(1,2)"),
    *(b"", b"1", b"\x00\\\xff\n", bytearray(b"abc"), UUID(int=0xABC << 100)),
    *(date(2027, 1, 2), date.min, time(3, 4, 5, 678), time(3, 4, tzinfo=OFFSET), timedelta(days=-1, seconds=5.5)),
    *(
        datetime(2027, 1, 2, 23, 4, 5, 500_000),
        datetime(2027, 1, 2, 3, tzinfo=OFFSET),
        datetime.max.replace(tzinfo=UTC),
    ),
    *([], [1, None], ["a b", "NULL", '"'], [1.5], {"b": [1.0, None], "a": "\t\\"}, Jsonb({"a": 1})),
    *(Colour.red, Priority.HIGH, Status.OPEN, ip_address("127.0.0.1"), Range(1, 3)),
]


def build_type_step(column_type):
    """Event n inserts VALUES[n] into a column of its own, so that no other value decides how it is sent."""
    columns = ", ".join(f"value_{index} {column_type}" for index in range(len(VALUES)))

    def insert_value(context):
        for _ in range(ROWS_PER_EVENT):
            context.tx.insert("typed", aggregate=context.aggregate, **{f"value_{context.n}": VALUES[context.n]})

    return Step(column_type, insert_value, (TYPE_DEFINITIONS, f"CREATE TABLE typed (aggregate text, {columns})"))
