"""What can be told about SQL from its text alone. No I/O."""

import functools
import re
from enum import Enum, auto
from itertools import pairwise
from operator import attrgetter
from string.templatelib import Interpolation, Template
from typing import Any

import msgspec
from psycopg import sql

from tailbox.consumer.writes.buffer import are_immutable_types

_TOKEN = re.compile(
    r"""--[^\n]* | /\*.*?\*/ | [eE]'(?:[^'\\]|\\.)*' | '[^']*' | \$(?P<tag>(?:[^\W\d]\w*)?)\$.*?\$(?P=tag)\$
        | %\([^)]*\)\w | %\w | "(?P<quoted>(?:[^"]|"")*)" | (?P<word>[^\W\d][\w$]*) | (?P<end>;)""",
    re.DOTALL | re.VERBOSE,
)
_MAX_CACHED_LENGTH = 8192
_get_format = attrgetter("format_spec", "conversion")

_DML = frozenset({"insert", "update", "delete", "merge", "with", "select", "values", "table"})
_READING = frozenset({"with", "select", "values", "table", "explain", "declare"})
_CONTROL = frozenset(
    [
        "set",
        "reset",
        "show",
        "fetch",
        "move",
        "close",
        "begin",
        "start",
        "commit",
        "end",
        "rollback",
        "savepoint",
        "release",
    ]
)
_TRANSACTION_ENDS = frozenset({"commit", "rollback", "abort"})
_ROW_CHANGES = frozenset({"update", "delete", "merge"})


class SavepointAction(Enum):
    CREATE = auto()
    RELEASE = auto()
    ROLLBACK = auto()


class Statement(msgspec.Struct, frozen=True):
    is_dml: bool = False  # a single statement that can neither end the transaction nor change the schema by itself
    is_read_only: bool = False  # apart from what the functions that it calls may do
    changes_rows: bool = False  # it may update or delete, and so start a foreign key's action
    sets_constraints: bool = False
    ends_transaction: bool = False
    closes_all_cursors: bool = False
    is_savepoint_only: bool = False
    savepoint_commands: tuple[tuple[SavepointAction, str], ...] = ()
    names: tuple[str, ...] = ()  # every identifier and keyword


def _split_words(text: str) -> list[list[str]]:
    """Return the words of each statement, without comments, literals and placeholders."""
    statements: list[list[str]] = [[]]
    for token in _TOKEN.finditer(text):
        if token["end"]:
            statements.append([])
        elif token["word"]:
            statements[-1].append(token["word"].lower() if token["word"].isascii() else _fold_ascii(token["word"]))
        elif token["quoted"]:
            statements[-1].append(token["quoted"].replace('""', '"'))
    return [words for words in statements if words]


def _fold_ascii(word: str) -> str:
    """PostgreSQL folds only the ASCII letters of an unquoted name."""
    return word.encode().lower().decode()


def _is_read_only(words: list[str]) -> bool:
    if words[0] not in _READING:
        return words[0] in _CONTROL
    for previous, word in pairwise(words):
        is_row_lock = word == "update" and previous in ("for", "key")
        if word == "into" or (word in _ROW_CHANGES and not is_row_lock):
            return False
    return True


def _parse_savepoint_command(words: list[str]) -> tuple[SavepointAction, str] | None:
    if words[0] == "savepoint":
        return SavepointAction.CREATE, words[-1]
    if words[0] == "release":
        return SavepointAction.RELEASE, words[-1]
    if words[0] == "rollback" and "to" in words:
        return SavepointAction.ROLLBACK, words[-1]
    return None


def _parse(text: str) -> Statement:
    statements = _split_words(text)
    names = {word for words in statements for word in words}
    savepoint_commands = tuple(filter(None, map(_parse_savepoint_command, statements)))
    is_dml = len(statements) == 1 and statements[0][0] in _DML
    # SELECT INTO creates a table.
    creates_table = "into" in names and names.isdisjoint(("insert", "merge"))
    return Statement(
        is_dml=is_dml and not creates_table,
        is_read_only=all(map(_is_read_only, statements)),
        changes_rows=not names.isdisjoint(_ROW_CHANGES),
        sets_constraints=any(words[:2] == ["set", "constraints"] for words in statements),
        ends_transaction=any(words[0] in _TRANSACTION_ENDS and "to" not in words for words in statements),
        closes_all_cursors=["close", "all"] in statements,
        is_savepoint_only=0 < len(savepoint_commands) == len(statements),
        savepoint_commands=savepoint_commands,
        names=tuple(sorted(names)),
    )


_parse_cached = functools.lru_cache(maxsize=1024)(_parse)


def parse_statement(text: str) -> Statement:
    return _parse_cached(text) if len(text) <= _MAX_CACHED_LENGTH else _parse(text)


def split_template(template: Template) -> tuple[str, tuple[Any, ...]] | None:
    """Return a t-string as a statement with placeholders and its parameters, or None if psycopg must render it."""
    values = template.values
    if are_immutable_types(map(type, values)) or not any(isinstance(v, Template | sql.Composable) for v in values):
        text = _join_with_placeholders(template.strings, tuple(map(_get_format, template.interpolations)))
        if text is not None:
            return text, values
    inlined = _inline_sql(template)
    return None if inlined is None else split_template(inlined)


def _inline_sql(template: Template) -> Template | None:
    """Turn identifiers and nested SQL into text. Returns None if there are none."""
    parts: list[str | Interpolation[Any]] = []
    has_changed = False
    for part in template:
        match part:
            case Interpolation(value=str(name), conversion=None, format_spec="i"):
                parts.append(sql.Identifier(name).as_string())
            case Interpolation(value=sql.Identifier() as identifier, conversion=None, format_spec="i"):
                parts.append(identifier.as_string())
            case Interpolation(value=sql.SQL() as text, conversion=None, format_spec="q"):
                parts.append(text.as_string())
            case Interpolation(value=Template() as nested, conversion=None, format_spec="q"):
                parts.extend(nested)
            case _:
                parts.append(part)
                continue
        has_changed = True
    return Template(*parts) if has_changed else None


@functools.lru_cache(maxsize=1024)
def _join_with_placeholders(strings: tuple[str, ...], formats: tuple[tuple[str, str | None], ...]) -> str | None:
    if any(format_spec not in ("", "s", "b", "t") or conversion for format_spec, conversion in formats):
        return None
    placeholders = [f"%{format_spec or 's'}" for format_spec, _ in formats]
    return "".join(text.replace("%", "%%") + end for text, end in zip(strings, [*placeholders, ""], strict=True))
