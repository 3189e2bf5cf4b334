"""A queued write, and how it is built from the arguments of `tx.insert` and `tx.defer`. No I/O."""

import copy
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

import msgspec
from psycopg import sql

from tailbox.codec import payloads
from tailbox.codec.payload_types import is_pydantic

# A statement, or (table, *columns) for an insert.
type Target = str | tuple[str, ...]
# The target, its parameters, and the index of the handler call that queued it.
type Write = tuple[Target, Any, int]
type Parameters = Sequence[Any] | Mapping[str, Any] | None

are_immutable_types = frozenset(
    {type(None), bool, int, float, str, bytes, Decimal, UUID, date, datetime, time, timedelta}
).issuperset


class WriteError(Exception):
    """A queued write failed. `call_index` is None if the server did not say which row of a COPY it refused."""

    def __init__(self, error: Exception, target: Target | None, call_index: int | None) -> None:
        self.error = error
        self.target = target
        self.call_index = call_index


def snapshot_value(value: Any) -> Any:
    """Return `value` as it is now, whatever the handler does to it before the queue is sent."""
    if are_immutable_types((type(value),)):
        return value
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    is_document = isinstance(value, dict | frozendict | msgspec.Struct) or is_pydantic(value)
    if is_document or dataclasses.is_dataclass(value):
        return payloads.to_json(value).decode()
    return copy.deepcopy(value)


def snapshot_parameters(parameters: Parameters) -> tuple[Any, ...] | dict[str, Any]:
    if isinstance(parameters, tuple | list):
        return tuple(parameters if are_immutable_types(map(type, parameters)) else map(snapshot_value, parameters))
    if isinstance(parameters, Mapping):
        return {name: snapshot_value(value) for name, value in parameters.items()}
    raise TypeError(f"parameters must be a tuple, list or mapping, got {type(parameters).__name__}")


def format_table_name(target: tuple[str, ...]) -> str:
    return sql.Identifier(*target[0].split(".")).as_string()


def format_column_list(target: tuple[str, ...]) -> str:
    return ", ".join(sql.Identifier(column).as_string() for column in target[1:])


@functools.lru_cache(maxsize=1024)
def format_statement(target: Target) -> str:
    """Return the statement that a write stands for, with psycopg's placeholders."""
    if isinstance(target, str):
        return target
    if len(target) == 1:
        return f"INSERT INTO {format_table_name(target)} DEFAULT VALUES".replace("%", "%%")
    head = f"INSERT INTO {format_table_name(target)} ({format_column_list(target)})".replace("%", "%%")
    return f"{head} VALUES ({', '.join(['%s'] * (len(target) - 1))})"
