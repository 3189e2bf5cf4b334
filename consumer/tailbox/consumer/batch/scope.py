"""The state of a batch's handler calls: what they have queued, and what they have done to the transaction."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from typing import Any, Self
from uuid import UUID, uuid5

import msgspec
import psycopg
from psycopg import sql
from psycopg.pq import TransactionStatus
from psycopg.rows import TupleRow

from tailbox.clients.watchdog import SHARED_STEP, Watch
from tailbox.consumer.batch.failures import TransactionLostError
from tailbox.consumer.event_loop import is_on_event_loop
from tailbox.consumer.writes.buffer import Write, WriteError
from tailbox.consumer.writes.inserts import parse_insert
from tailbox.consumer.writes.sender import BatchTooLargeError, WriteSender
from tailbox.consumer.writes.session_state import MAX_SUBTRANSACTIONS, SessionBaseline
from tailbox.consumer.writes.statements import SavepointAction, Statement, parse_statement
from tailbox.event import Event
from tailbox.storage.consumers import OPEN_COMMIT_GUARD
from tailbox.storage.effects import NewCall

NO_CALL = -1

_MIN_EARLY_WRITE_COUNT = 500
_SAMPLED_WRITE_COUNT = 20
_CREATE_CALL_SAVEPOINT = "SAVEPOINT tailbox_call"
# The rollback restores the constraints' mode and their pending checks, which the commit runs again.
_CHECK_DEFERRED_CONSTRAINTS = ("SAVEPOINT tailbox_check", "SET CONSTRAINTS ALL IMMEDIATE", "ROLLBACK TO tailbox_check")


# The scope of the running handler: a HandlerScope, or a DetachedCall that stands in for one.
active_scope: ContextVar[Any] = ContextVar("tailbox.active_scope", default=None)


def derive_effect_key(consumer: str, event: Event, name: str, count: int) -> UUID:
    """Derived, so that it is the same even when a restored database applies the event again."""
    return uuid5(event.id, f"{consumer}/{name}/{count}")


class _Savepoint(msgspec.Struct):
    name: str | None  # None if psycopg manages it
    hook_count: int
    effect_count: int


class HandlerScope:
    """A call is one invocation of a handler, and is identified by the index of its first event."""

    def __init__(self, watch: Watch, baseline: SessionBaseline, *, uses_savepoints: bool) -> None:
        self.connection = watch.connection
        self.database_identity = baseline.database_identity
        self.watch = watch
        self._sender = WriteSender(self.connection, baseline)
        self._uses_savepoints = uses_savepoints
        self._writes: list[Write] = []
        self._savepoints: list[_Savepoint] = []  # those that the current call has open
        self._savepoint_count = self._savepoint_count_before_call = 0
        self._effect_counts: Counter[tuple[UUID, str]] = Counter()
        self._is_exposed = False
        self._last_call_index: int | None = None
        self._is_sending = False  # the server is running queued writes, and the connection is busy

        self.call_index = NO_CALL
        self.succeeded: list[int] = []  # the events whose calls have returned
        self.hooks: list[tuple[Callable[[], object], int]] = []
        self.effects: list[tuple[NewCall, int]] = []
        # An attribute, so that queueing a write costs one C call outside a savepoint.
        self.add_write: Callable[[Write], None] = self._writes.append
        self.detached_call_seconds = 0.0  # for which the current call ran before it joined this transaction
        self.has_used_database = False  # in the current call
        self.needs_finish = uses_savepoints  # whether the current call must be followed by `finish_call`
        # Failures that stand even if the handler catches the exception.
        self.write_error: WriteError | None = None
        self.fatal_error: BaseException | None = None

    def begin_calls(self) -> None:
        if self._uses_savepoints:
            self._sender.add_statements(NO_CALL, _CREATE_CALL_SAVEPOINT)
            self._sender.wait()

    def add_effect(self, consumer: str, event: Event, name: str, payload: str) -> UUID:
        self._effect_counts[event.id, name] += 1
        key = derive_effect_key(consumer, event, name, self._effect_counts[event.id, name])
        self.effects.append(
            (NewCall(key, name, event.id, event.aggregate_type, event.aggregate_id, payload), self.call_index)
        )
        return key

    def add_hook(self, hook: Callable[[], object]) -> None:
        self.hooks.append((hook, self.call_index))

    def expose_connection(self) -> None:
        """From now on a handler may hold the connection and use it unobserved, so every call counts as dirty."""
        self._prepare_for_access()
        self._is_exposed = True
        self._sender.dirty_call_index = self.call_index

    def execute_statement(self, query: Any, parameters: Any) -> psycopg.Cursor[TupleRow]:
        """Run a statement of the current call. A few queued writes share its round trip if all are inert."""
        cursor = psycopg.Cursor(self.connection)
        can_pipeline = self._writes and type(query) is str and not (self._is_sending or self._is_exposed)
        if can_pipeline and self._sender.can_pipeline(self._writes, query):
            self.has_used_database = self.needs_finish = True
            self.raise_if_failed()
            writes = self._writes.copy()
            self._writes.clear()
            with self._recording_errors():
                self._sender.execute_after_writes(writes, cursor, query, parameters)
            return cursor
        statement = self.before_statement(query)
        cursor.execute(query, parameters)
        self.after_statement(statement)
        return cursor

    def before_statement(self, query: Any) -> Statement:
        """Send what is queued, and take note of a statement that the current call is about to run."""
        text = self._get_text(query)
        statement = parse_statement(text)
        if statement.ends_transaction:
            self.fail(TransactionLostError())
        is_recovery = statement.is_savepoint_only and statement.savepoint_commands[0][0] is SavepointAction.ROLLBACK
        if is_recovery and self._savepoints:
            self._writes.clear()
            self.write_error = None
        self._prepare_for_access()
        if statement.sets_constraints:
            self.watch.should_finish = True  # the constraints' mode cannot be read back
        if not statement.is_savepoint_only:
            can_query = self.connection.pgconn.transaction_status == TransactionStatus.INTRANS
            is_dml = statement.is_dml and can_query and not self.connection.pgconn.pipeline_status
            self._sender.record_statement(self.call_index, text, is_dml=is_dml)
        return statement

    def after_statement(self, statement: Statement) -> None:
        for action, name in statement.savepoint_commands:
            names = [savepoint.name for savepoint in self._savepoints]
            if action is SavepointAction.CREATE:
                self._push_savepoint(name)
            elif name in names:
                depth = len(names) - 1 - names[::-1].index(name)
                if action is SavepointAction.ROLLBACK:
                    self._undo_since(self._savepoints[depth])
                self._pop_savepoints(depth + (action is SavepointAction.ROLLBACK))
        if statement.closes_all_cursors:
            psycopg.Cursor(self.connection).execute(OPEN_COMMIT_GUARD, prepare=False)
        self.raise_if_failed()

    def _get_text(self, query: Any) -> str:
        if isinstance(query, str):
            return query
        if isinstance(query, bytes):
            return query.decode(errors="replace")
        return sql.as_string(query, self.connection)

    @contextmanager
    def track_savepoint(self, block: AbstractContextManager[psycopg.Transaction]) -> Iterator[psycopg.Transaction]:
        """Wrap `connection.transaction()`, whose statements do not pass through a cursor."""
        self._prepare_for_access()
        depth, transaction = len(self._savepoints), None
        self._push_savepoint(None)
        try:
            with block as transaction:
                yield transaction
        finally:
            if transaction is not None and transaction.status != transaction.Status.COMMITTED:
                self._undo_since(self._savepoints[depth])
                self.write_error = None
            self._pop_savepoints(depth)

    def _push_savepoint(self, name: str | None) -> None:
        self._savepoints.append(_Savepoint(name, len(self.hooks), len(self.effects)))
        self._savepoint_count += 1
        self.add_write = self._send_write

    def _pop_savepoints(self, depth: int) -> None:
        del self._savepoints[depth:]
        if not self._savepoints:
            self.add_write = self._writes.append

    def _undo_since(self, savepoint: _Savepoint) -> None:
        self._writes.clear()  # earlier ones were sent before the savepoint
        del self.hooks[savepoint.hook_count :]
        while len(self.effects) > savepoint.effect_count:
            self._pop_effect()
        self._sender.forget_prepared()

    def _pop_effect(self) -> None:
        call, _ = self.effects.pop()
        self._effect_counts[call.event_id, call.name] -= 1

    def _send_write(self, write: Write) -> None:
        """Inside a savepoint the handler may catch a write's error, so the write cannot wait.

        An async handler's must, since it is not awaited: it is sent with the next statement, or as the savepoint ends.
        """
        self._writes.append(write)
        if not is_on_event_loop():
            self._prepare_for_access()

    def can_queue_unobserved(self, statement: str) -> bool:
        """Whether an ORM's statement may be queued as the current call ends, instead of being run by the ORM.

        A failure stands only in a transaction's first call, so that one must raise the ORM's own exception.
        """
        if not self.succeeded or self._uses_savepoints or self.has_used_database:
            return False
        if self._is_sending and not self._sender.has_proof(statement):
            self.wait_for_writes()
        return self._sender.is_known_inert(statement)

    def send_queued_writes(self) -> None:
        self._prepare_for_access()

    def _prepare_for_access(self) -> None:
        self.has_used_database = self.needs_finish = True
        self.raise_if_failed()
        if self._is_sending:
            self.wait_for_writes()
        if not self._writes:
            return
        if self.connection.pgconn.pipeline_status:
            self.fail(TransactionLostError("tx.insert and tx.defer cannot be used inside connection.pipeline()"))
        with self._recording_errors():
            self._start_flush()
            self._sender.begin_call(self.call_index)
            self._sender.wait_for_calls_up_to(self.call_index)
        self.watch.step = self.call_index

    def _start_flush(self) -> None:
        writes = self._writes.copy()
        del self._writes[: len(writes)]  # another task of an async handler may be appending
        if writes:
            self.watch.step = writes[0][2] if writes[0][2] == writes[-1][2] else SHARED_STEP
            self._sender.add_writes(writes)

    @contextmanager
    def _recording_errors(self) -> Iterator[None]:
        try:
            yield
        except WriteError as write_error:
            self.write_error = write_error
            raise write_error.error from None
        except BatchTooLargeError as error:
            self.fail(error)

    def fail(self, error: BaseException) -> None:
        """Raise an error that makes the whole transaction roll back."""
        self.fatal_error = self.fatal_error or error
        self.has_used_database = self.needs_finish = True
        raise error

    def raise_if_failed(self) -> None:
        if self.fatal_error is None and self.connection.pgconn.transaction_status == TransactionStatus.IDLE:
            self.fatal_error = TransactionLostError()
        if self.fatal_error is not None:
            raise self.fatal_error
        if self.write_error is not None:
            raise self.write_error.error

    def require_own_transaction(self) -> None:
        """The current call reads through another connection, so every earlier event must have been committed."""
        if self.succeeded:
            self.fail(BatchTooLargeError(self.call_index))
        self.watch.should_finish = True

    def finish_call(self) -> None:
        """Raise if the call's work cannot commit, and leave the session as the next call must find it."""
        self.raise_if_failed()
        if not self._is_sending and self.connection.pgconn.transaction_status != TransactionStatus.INTRANS:
            raise TransactionLostError(
                "the handler caught an SQL error and continued, but the transaction is aborted; "
                "put the statement in `with tx.savepoint():`"
            )
        call_index, sender = self.call_index, self._sender
        has_work = self.has_used_database or bool(self._writes)
        if self._is_exposed:
            sender.dirty_call_index = call_index
        if sender.dirty_call_index is not None or self._savepoints or (self._uses_savepoints and has_work):
            with self._recording_errors():
                self._send_end_of_call()
        call_savepoint_count = self._savepoint_count - self._savepoint_count_before_call
        if (
            sender.last_allowed_call_index is not None
            or self._savepoint_count + 2 * call_savepoint_count > MAX_SUBTRANSACTIONS
        ):
            self.watch.should_finish = True
        self._reset_call_state()

    def _send_end_of_call(self) -> None:
        call_index, sender = self.call_index, self._sender
        self._start_flush()
        sender.begin_call(call_index)
        if self._savepoints and (name := self._savepoints[0].name) is not None:
            # A later call must not be able to roll back to it.
            sender.add_statements(call_index, f"RELEASE {sql.Identifier(name).as_string()}".replace("%", "%%"))
        sender.add_reset(count_usage=True)
        if self._uses_savepoints:
            sender.add_statements(
                call_index, *_CHECK_DEFERRED_CONSTRAINTS, "RELEASE tailbox_call", _CREATE_CALL_SAVEPOINT
            )
            self._savepoint_count += 1
        sender.wait_for_calls_up_to(call_index)

    def _reset_call_state(self) -> None:
        self._pop_savepoints(0)
        self._savepoint_count_before_call = self._savepoint_count
        self.has_used_database = self._is_exposed
        self.needs_finish = self._uses_savepoints or self._is_exposed

    def undo_call(self) -> bool:
        """Undo the current call's work. Returns False if that takes a rollback of the whole transaction."""
        if self.fatal_error is not None:
            return False
        if self.has_used_database or self.write_error is not None:
            status = self.connection.pgconn.transaction_status
            if not self._uses_savepoints or status not in (TransactionStatus.INTRANS, TransactionStatus.INERROR):
                return False
            try:
                self._sender.add_statements(self.call_index, "ROLLBACK TO tailbox_call")
                self._sender.wait()
            except WriteError:
                return False
            self._sender.dirty_call_index = self._sender.last_allowed_call_index = self.write_error = None
            self._savepoint_count = self._savepoint_count_before_call  # aborted ones leave the server's cache
        while self._writes and self._writes[-1][2] == self.call_index:
            self._writes.pop()
        while self.hooks and self.hooks[-1][1] == self.call_index:
            self.hooks.pop()
        while self.effects and self.effects[-1][1] == self.call_index:
            self._pop_effect()
        self._reset_call_state()
        return True

    def send_writes_early(self) -> None:
        """Between two calls, so that the server works while the next handlers run.

        Inserts and upserts that can be combined are cheaper in one run at the end.
        """
        if len(self._writes) < _MIN_EARLY_WRITE_COUNT or self._is_exposed:
            return
        if not all(parse_insert(target) for target, _, _ in self._writes[-_SAMPLED_WRITE_COUNT:]):
            self.send_remaining_writes()

    def send_remaining_writes(self) -> None:
        """Start sending after a call has ended. The connection is busy until `wait_for_writes` returns."""
        if self._is_sending:
            self.wait_for_writes()
        self._last_call_index = self._writes[-1][2] if self._writes else None
        with self._recording_errors():
            self._start_flush()
            self._sender.add_reset(count_usage=False)
            self._sender.send()
        self._is_sending = True

    def wait_for_writes(self) -> None:
        step, self._is_sending = self.watch.step, False
        if self._last_call_index is not None and step != self._last_call_index:
            self.watch.step = SHARED_STEP
        with self._recording_errors():
            self._sender.wait()
            if self._sender.last_allowed_call_index is not None and self._last_call_index is not None:
                self._sender.wait_for_calls_up_to(max(self.call_index, self._last_call_index))
        self.watch.step = step

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Must run before the transaction ends, since a pooler then gives the connection to another client."""
        if self._is_sending:
            with suppress(WriteError, BatchTooLargeError, psycopg.Error):  # the transaction is rolling back
                self._sender.wait()
        if not self.connection.closed and self.connection.pgconn.transaction_status != TransactionStatus.ACTIVE:
            self._sender.close()
