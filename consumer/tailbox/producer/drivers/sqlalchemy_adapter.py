"""SQLAlchemy: a session, a scoped session or a connection, synchronous or asynchronous."""

import functools
import weakref
from collections.abc import Iterator
from typing import Any

import sqlalchemy
from sqlalchemy.orm import Session, SessionTransaction

from tailbox.errors import SetupError
from tailbox.producer.drivers.base import PLACEHOLDER, Parameters, Rows, build_autocommit_error

# For sessions that override get_bind: inspecting their objects on every call would take quadratic time.
_checked_transactions: weakref.WeakSet[SessionTransaction] = weakref.WeakSet()


@functools.cache
def _build_text_clause(statement: str) -> sqlalchemy.TextClause:
    return sqlalchemy.text(PLACEHOLDER.sub(r":\1", statement))


def _require_single_bind(binds: set[Any]) -> None:
    if len(binds) > 1:
        raise SetupError(
            f"This Session has {len(binds)} binds, each with its own transaction, so tailbox cannot tell which one "
            'holds your rows. Pass session.connection(bind_arguments={"mapper": YourModel}) instead of the session.'
        )


def _get_session_connection(session: Session) -> sqlalchemy.Connection:
    """Return the connection in whose transaction the session writes its rows."""
    if session.binds:
        binds = {session.bind, *session.binds.values()} - {None}
        _require_single_bind(binds)
        return session.connection(bind_arguments={"bind": binds.pop()})
    connection = session.connection()
    if type(session).get_bind is not Session.get_bind:
        transaction = session.get_transaction()
        if transaction is not None and transaction not in _checked_transactions:
            _require_single_bind({bind.engine for bind in _iter_routed_binds(session)} | {connection.engine})
            _checked_transactions.add(transaction)
    return connection


def _iter_routed_binds(session: Session) -> Iterator[Any]:
    """Yield what an overridden get_bind chooses for an INSERT, and for each class of object in the session."""
    yield session.get_bind(
        clause=sqlalchemy.insert(sqlalchemy.Table("outbox", sqlalchemy.MetaData(), schema="tailbox"))
    )
    for model in {type(instance) for instance in session}:
        yield session.get_bind(mapper=sqlalchemy.inspect(model))


def execute(target: Any, statement: str, parameters: Parameters, fetch: bool, writes: bool) -> Rows:
    target = target() if callable(target) else target  # a scoped session returns the current session
    connection = _get_session_connection(target) if isinstance(target, Session) else target
    if writes and connection.connection.dbapi_connection.autocommit:  # type: ignore[union-attr]
        raise build_autocommit_error("a transaction, on an engine whose isolation_level is not AUTOCOMMIT")
    result = connection.execute(_build_text_clause(statement), parameters)
    return list(map(tuple, result)) if fetch else []


async def aexecute(target: Any, statement: str, parameters: Parameters, fetch: bool, writes: bool) -> Rows:
    target = target() if callable(target) else target
    rows: Rows = await target.run_sync(execute, statement, parameters, fetch, writes)
    return rows
