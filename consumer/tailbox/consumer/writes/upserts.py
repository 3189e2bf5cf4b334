"""Cutting a run of upserts into multi-row statements that do what the single ones would. No I/O."""

import functools
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any

from tailbox.consumer.writes.catalog import TableFacts
from tailbox.consumer.writes.inserts import InsertShape

type Row = tuple[Any, ...]

_MAX_ROW_COUNT = 128
_MAX_PARAMETER_COUNT = 65_535
_INTEGER_TYPES = ("int2", "int4", "int8")


def can_combine(shape: InsertShape, columns: Sequence[str], table: TableFacts) -> bool:
    """A reference to an updated column is checked after the statement, when a later row may have restored it."""
    return set(shape.key_columns) <= set(columns) and shape.assigned_names.isdisjoint(table.referenced_columns)


def sum_increments(shape: InsertShape, columns: Sequence[str], rows: list[Row], table: TableFacts) -> list[Row]:
    """Return one row for each key if the upsert only adds integers, and no intermediate sum could be refused."""
    value_indexes = [index for index, column in enumerate(columns) if column not in shape.key_columns]
    is_only_adding = value_indexes and shape.incremented_columns == {columns[index] for index in value_indexes}
    if not (is_only_adding and table.is_unconstrained):
        return rows
    for index in value_indexes:
        values = list(map(itemgetter(index), rows))
        is_integer = table.column_types[columns[index]] in _INTEGER_TYPES and set(map(type, values)) == {int}
        # With one sign, an intermediate sum overflows only if the last one does.
        if not is_integer or min(values) < 0 < max(values):
            return rows
    key_indexes = [columns.index(column) for column in shape.key_columns]
    if any(None in map(itemgetter(index), rows) for index in key_indexes):
        return rows
    get_key = itemgetter(*key_indexes)
    totals: dict[Any, Any] = {}
    for row in rows:
        if (total := totals.get(key := get_key(row))) is None:
            totals[key] = list(row)
        else:
            for index in value_indexes:
                total[index] += row[index]
    return list(totals.values())


def split_rows(shape: InsertShape, columns: Sequence[str], rows: list[Row]) -> Iterator[list[Row]]:
    """Yield consecutive rows with distinct keys, since one statement may update a row only once.

    Their counts are powers of two, so that few statements have to be prepared. Keys that only PostgreSQL considers
    equal make the statement fail, and the rows then run one at a time.
    """
    max_row_count = min(_MAX_ROW_COUNT, _MAX_PARAMETER_COUNT // len(columns))
    keys = list(map(itemgetter(*map(columns.index, shape.key_columns)), rows)) if shape.key_columns else []
    start, row_count = 0, 1
    while start < len(rows):
        row_count = 1 << (min(2 * row_count, max_row_count, len(rows) - start).bit_length() - 1)
        while keys and len(set(keys[start : start + row_count])) < row_count:
            row_count //= 2
        yield rows[start : start + row_count]
        start += row_count


@functools.lru_cache(maxsize=256)
def format_multi_row_statement(shape: InsertShape, row_count: int) -> str:
    numbers = iter(range(1, row_count * shape.value_count + 1))
    rows = (", ".join(f"${next(numbers)}" for _ in range(shape.value_count)) for _ in range(row_count))
    return f"{shape.head} VALUES ({'), ('.join(rows)}) {shape.conflict_clause}"
