"""Recognizing a write that inserts one row of placeholders, so that a run of them can be one statement. No I/O."""

import functools
import re

import msgspec

from tailbox.consumer.writes.buffer import Target, format_column_list, format_table_name
from tailbox.consumer.writes.statements import parse_statement

_NAME = r'(?:[a-z_][a-z0-9_]*|"[^"%,.]+")'
_NAME_LIST = rf"{_NAME}(?:\s*,\s*{_NAME})*"
_INSERT = re.compile(
    rf"""\s*(?P<head>insert\s+into\s+(?P<table>{_NAME}(?:\.{_NAME})?)(?:\s+as\s+(?P<alias>{_NAME}))?
            (?:\s*\(\s*(?P<columns>{_NAME_LIST})\s*\))?)
        \s*\bvalues\s*\(\s*(?P<values>%s(?:\s*,\s*%s)*)\s*\)\s*
        (?P<tail>on\s+conflict\s*(?:\(\s*(?P<keys>{_NAME_LIST})\s*\))?\s*
            do\s+(?:nothing|update\s+set\s+(?P<assignments>[^%;]*?)))?\s*;?\s*""",
    re.IGNORECASE | re.VERBOSE | re.ASCII | re.DOTALL,
)
_INCREMENT = re.compile(
    rf"\s*(?P<column>{_NAME})\s*=\s*(?P<table>{_NAME})\.(?P=column)\s*\+\s*excluded\.(?P=column)\s*",
    re.IGNORECASE | re.ASCII,
)
# A subquery would not see the earlier rows of its own statement.
_SUBQUERY_WORDS = frozenset({"select", "table", "values", "with", "returning"})


class InsertShape(msgspec.Struct, frozen=True):
    table: str  # as SQL
    columns: tuple[str, ...] | None  # None stands for the table's first `value_count` columns
    column_list: str | None  # as SQL
    value_count: int
    head: str = ""  # the statement up to VALUES
    conflict_clause: str = ""
    key_columns: tuple[str, ...] = ()  # of an ON CONFLICT DO UPDATE
    assigned_names: frozenset[str] = frozenset()  # every name in its SET clause
    incremented_columns: frozenset[str] = frozenset()  # set only if it does nothing but add the new values


def _unquote(name: str) -> str:
    return name[1:-1] if name.startswith('"') else name.lower()


def _split_names(names: str) -> tuple[str, ...]:
    return tuple(_unquote(name.strip()) for name in names.split(","))


def _find_incremented_columns(assignments: str, table: str) -> frozenset[str]:
    columns = set()
    for assignment in assignments.split(","):
        match = _INCREMENT.fullmatch(assignment)
        # The pattern ignores case, which a quoted name does not.
        if match is None or _unquote(match["table"]) != table or '"' in match["column"]:
            return frozenset()
        columns.add(_unquote(match["column"]))
    return frozenset(columns)


@functools.lru_cache(maxsize=1024)
def parse_insert(target: Target) -> InsertShape | None:
    if isinstance(target, tuple):
        columns = target[1:]
        return (
            InsertShape(format_table_name(target), columns, format_column_list(target), len(columns))
            if columns
            else None
        )
    if (match := _INSERT.fullmatch(target)) is None:
        return None
    assignments = match["assignments"] or ""
    assigned_names = frozenset(parse_statement(f"set {assignments}").names)
    if assignments and (not match["keys"] or not assigned_names.isdisjoint(_SUBQUERY_WORDS)):
        return None
    return InsertShape(
        match["table"],
        _split_names(match["columns"]) if match["columns"] else None,
        match["columns"],
        match["values"].count("%s"),
        match["head"],
        match["tail"] or "",
        _split_names(match["keys"]) if assignments else (),
        assigned_names,
        _find_incremented_columns(assignments, _unquote(match["alias"] or match["table"].rpartition(".")[2])),
    )
