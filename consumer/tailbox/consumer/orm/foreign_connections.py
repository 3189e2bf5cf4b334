"""Detecting a handler's use of an ORM connection that is outside the batch's transaction.

A write there would be repeated by each rerun of the handler. A read of the same database would miss the uncommitted
work of earlier events, so such a handler gets a transaction of its own.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from contextlib import closing
from typing import Any

lazy import django.conf
lazy import django.db
lazy import django.db.backends.signals
lazy import sqlalchemy

from tailbox.consumer.batch.failures import ForeignWriteError
from tailbox.consumer.batch.scope import NO_CALL, HandlerScope, active_scope
from tailbox.consumer.writes.session_state import SELECT_DATABASE_IDENTITY
from tailbox.consumer.writes.statements import parse_statement

# By the driver's connection, or by its pool's proxy.
_identities: weakref.WeakKeyDictionary[Any, tuple[str, str]] = weakref.WeakKeyDictionary()


def _read_identity(owner: Any, open_cursor: Callable[[], Any]) -> tuple[str, str]:
    if owner not in _identities:
        with closing(open_cursor()) as cursor:
            cursor.execute(SELECT_DATABASE_IDENTITY)
            _identities[owner] = tuple(cursor.fetchone())
    return _identities[owner]


def _get_calling_scope() -> HandlerScope | None:
    scope: HandlerScope | None = active_scope.get()
    return scope if scope is not None and scope.call_index != NO_CALL else None


def _check_django_statement(execute: Callable[..., Any], query: Any, parameters: Any, many: bool, context: Any) -> Any:
    wrapper = context["connection"]
    if (scope := _get_calling_scope()) and wrapper.connection is not scope.connection:
        if not parse_statement(str(query)).is_read_only:
            scope.fail(
                ForeignWriteError(
                    "A handler writes through Django outside the consumer's transaction, so a retry would "
                    f"write twice. Use Consumer(..., orm='django', django_alias={wrapper.alias!r})."
                )
            )
        if wrapper.vendor == "postgresql":
            database, _ = _read_identity(wrapper.connection, wrapper.connection.cursor)
            if database == scope.database_identity[0]:
                scope.require_own_transaction()
    return execute(query, parameters, many, context)


def check_sqlalchemy_statement(connection: Any, _cursor: Any, query: str, *_: Any) -> None:
    scope = _get_calling_scope()
    if scope is None or connection.dialect.name != "postgresql":
        return
    if connection.connection.dbapi_connection is scope.connection:
        return
    identity = _read_identity(connection.connection, connection.connection.cursor)
    if parse_statement(query).is_read_only:
        if identity[0] == scope.database_identity[0]:
            scope.require_own_transaction()
    elif identity == scope.database_identity:
        scope.fail(
            ForeignWriteError(
                "A handler writes to the consumer's database through a SQLAlchemy engine of its own, so a retry would "
                "write twice. Use Consumer(..., orm='sqlalchemy'), and write through tx.session."
            )
        )


@functools.cache
def _listen_to_sqlalchemy() -> None:
    sqlalchemy.event.listen(sqlalchemy.Engine, "before_cursor_execute", check_sqlalchemy_statement)


def _guard_django_connection(connection: Any, **_: Any) -> None:
    # At the front, because `execute_wrapper` removes the last one when its block ends.
    if _check_django_statement not in connection.execute_wrappers:
        connection.execute_wrappers.insert(0, _check_django_statement)


def install_guards() -> None:
    """The guards stay installed, and do nothing outside a handler. One may run on any thread."""
    if "sqlalchemy.engine" in sys.modules:
        _listen_to_sqlalchemy()
    if "django.db" in sys.modules and django.conf.settings.configured:
        django.db.backends.signals.connection_created.connect(_guard_django_connection)
        for connection in django.db.connections.all(initialized_only=True):
            _guard_django_connection(connection)


def is_in_handler() -> bool:
    return _get_calling_scope() is not None
