"""Turning a SQLAlchemy session's one pending object into a queued INSERT, where no code could tell that from a flush.

A flush costs twenty times as much as the row's own INSERT.
"""

import copy
import dataclasses
import enum
from collections.abc import Callable
from typing import Any, Never

import msgspec
import sqlalchemy
import sqlalchemy.orm

from tailbox.consumer.orm.foreign_connections import check_sqlalchemy_statement
from tailbox.consumer.writes.buffer import are_immutable_types

# A listener for any of these would notice that the session neither flushed nor used its connection.
_SESSION_EVENTS = (
    *("before_flush", "after_flush", "after_flush_postexec", "after_begin"),
    *("after_transaction_create", "after_transaction_end", "before_attach", "after_attach"),
    *("transient_to_pending", "pending_to_transient", "pending_to_persistent", "persistent_to_detached"),
)
_ENGINE_EVENTS = ("engine_connect", "begin", "before_execute", "after_execute", "after_cursor_execute")
_DIALECT_EVENTS = ("do_execute", "do_setinputsizes")
_MAPPER_EVENTS = ("before_insert", "after_insert")
_INSTANCE_EVENTS = ("refresh_flush", "expire")


class _ContextRequiredError(Exception):
    pass


class _NoContext:
    """Passed to a column's default function in place of the execution context, which most of them ignore."""

    def __getattr__(self, name: str) -> Never:
        raise _ContextRequiredError


class _Parameter(msgspec.Struct, frozen=True):
    name: str
    attribute: str | None  # None if the value is the column's default
    default: Any
    process: Callable[[Any], Any] | None


class _Insert(msgspec.Struct, frozen=True):
    statement: str
    parameters: list[_Parameter]


def _has_listener(target: Any, event_names: tuple[str, ...]) -> bool:
    dispatch = target.dispatch
    return any(getattr(dispatch, name) for name in event_names)


def _count_foreign_statement_listeners(engine: sqlalchemy.Engine) -> int:
    has_guard = sqlalchemy.event.contains(sqlalchemy.Engine, "before_cursor_execute", check_sqlalchemy_statement)
    return len(engine.dispatch.before_cursor_execute) - has_guard


def _is_plain_mapper(mapper: sqlalchemy.orm.Mapper[Any]) -> bool:
    table = mapper.local_table
    return (
        isinstance(table, sqlalchemy.Table)
        and all(option is None for option in (mapper.inherits, mapper.polymorphic_on, mapper.version_id_col))
        and mapper.eager_defaults in ("auto", False)
        and not mapper.composites
        and not _has_listener(mapper, _MAPPER_EVENTS)
        and not _has_listener(mapper.class_manager, _INSTANCE_EVENTS)
        and all(mapper.columns.contains_column(column) for column in table.columns)
    )


def _compile_insert(
    mapper: sqlalchemy.orm.Mapper[Any], values: dict[str, Any], dialect: sqlalchemy.Dialect
) -> _Insert | None:
    """It depends only on which of `values` are None. Returns None if only a flush can insert such an object."""
    if not _is_plain_mapper(mapper) or any(name in mapper.relationships for name in values):
        return None
    table: Any = mapper.local_table
    attributes: dict[str, str] = {}
    for column in table.columns:
        attribute = mapper.get_property_by_column(column).key
        has_default = column.default is not None or column.server_default is not None
        is_null_if_unset = not (has_default or column.primary_key or column.type.should_evaluate_none)
        if is_null_if_unset or values.get(attribute) is not None:
            attributes[column.key] = attribute
        elif column.type.should_evaluate_none or not (has_default or column is table.autoincrement_column):
            return None
    compiled = table.insert().return_defaults().compile(dialect=dialect, column_keys=list(attributes))
    defaults = {column.key: column.default for column in compiled.insert_prefetch}
    if not all(default is not None and (default.is_scalar or default.is_callable) for default in defaults.values()):
        return None
    # A name that needs escaping, and a parameter of a SQL expression, are rendered only when SQLAlchemy executes.
    if set(compiled.params) != {*attributes, *defaults} or not all(map(str.isidentifier, compiled.params)):
        return None
    parameters = [
        _Parameter(
            column.key,
            attributes.get(column.key),
            defaults.get(column.key),
            column.type.dialect_impl(dialect).bind_processor(dialect),
        )
        for column in table.columns
        if column.key in compiled.params
    ]
    return _Insert(str(compiled), parameters)


def _build_values(insert: _Insert, attributes: dict[str, Any]) -> dict[str, Any] | None:
    values = {}
    for parameter in insert.parameters:
        if parameter.attribute is not None:
            value = attributes.get(parameter.attribute)
        else:
            value = parameter.default.arg(_NoContext()) if parameter.default.is_callable else parameter.default.arg
        if not are_immutable_types((type(value),)):
            if not isinstance(value, enum.Enum | dict | list):
                return None  # it may be a SQL expression
            value = copy.deepcopy(value)
        values[parameter.name] = value if parameter.process is None else parameter.process(value)
    return values


class InsertBuilder:
    """Lives for one transaction, so that it notices a listener that was added since the last."""

    def __init__(self, engine: sqlalchemy.Engine) -> None:
        self._dialect = engine.dialect
        self._is_observed = (
            _has_listener(engine, _ENGINE_EVENTS)
            or _has_listener(engine.dialect, _DIALECT_EVENTS)
            or _count_foreign_statement_listeners(engine) > 0
        )
        self._inserts: dict[tuple[object, ...], _Insert | None] = {}

    def build_insert(self, session: sqlalchemy.orm.Session, instance: Any) -> tuple[str, dict[str, Any]] | None:
        """Return the statement and the parameters that a flush of this pending object would execute."""
        if self._is_observed or session.binds or session.execution_options or _has_listener(session, _SESSION_EVENTS):
            return None
        attributes = vars(instance)
        if dataclasses.is_dataclass(instance):  # its defaults are not stored in the object
            names = sqlalchemy.orm.object_mapper(instance).column_attrs.keys()
            attributes = attributes | {name: getattr(instance, name) for name in names}
        key = type(instance), *attributes, *[value is None for value in attributes.values()]
        if key not in self._inserts:
            self._inserts[key] = _compile_insert(sqlalchemy.orm.object_mapper(instance), attributes, self._dialect)
        if (insert := self._inserts[key]) is None:
            return None
        try:
            values = _build_values(insert, attributes)
        except Exception:  # the flush raises it as SQLAlchemy's own error, or passes the context
            self._inserts[key] = None
            return None
        return None if values is None else (insert.statement, values)
