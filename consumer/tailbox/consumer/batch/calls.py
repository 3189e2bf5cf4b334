"""Calling the handlers of a planned batch, and undoing a call that fails."""

from collections.abc import Sequence
from contextlib import nullcontext
from time import monotonic
from typing import Any

from msgspec.structs import force_setattr

from tailbox.clients import tracing
from tailbox.clients.watchdog import INTERNAL_STEP, Watch
from tailbox.codec.records import Aggregate
from tailbox.consumer.async_tx import AsyncCall
from tailbox.consumer.batch.bisection import Batch
from tailbox.consumer.batch.failures import (
    HANDLER_ERRORS,
    Failure,
    FailureKind,
    classify_error,
    is_transaction_conflict,
    unwrap_exception_group,
)
from tailbox.consumer.batch.plan import BatchPlan, build_steps
from tailbox.consumer.batch.result import CallOutcomes
from tailbox.consumer.batch.scope import NO_CALL, HandlerScope
from tailbox.consumer.composition import refuse_awaitable, wrap_as_plain
from tailbox.consumer.event_loop import RunSync, run_inline, run_without_loop
from tailbox.consumer.handlers import Handler
from tailbox.consumer.orm.session import Session
from tailbox.consumer.tx import Tx
from tailbox.consumer.writes.buffer import format_statement
from tailbox.event import Event

# After this many calls, what they have queued is sent.
_CHUNK_SIZE = 1000


class CallFailedError(Exception):
    """A call failed, and only a rollback of the whole transaction can undo it. `__cause__` is its error."""

    def __init__(self, indexes: Sequence[int], call_seconds: float) -> None:
        self.indexes = indexes
        self.call_seconds = call_seconds


class CallRunner:
    def __init__(
        self,
        batch: Batch,
        plan: BatchPlan,
        scope: HandlerScope,
        session: Session,
        watch: Watch,
        *,
        retries_conflicts: bool,
    ) -> None:
        self._batch = batch
        self._plan = plan
        self._scope = scope
        self._session = session
        self._watch = watch
        self._retries_conflicts = retries_conflicts
        self._held_from: dict[Aggregate, int] = {}  # an aggregate's events from this index on must not run
        self._batch_calls: dict[int, Sequence[int]] = {}
        self.outcomes = CallOutcomes(scope.succeeded)

    def get_call_indexes(self, call_index: int) -> Sequence[int]:
        """Return the events that a call was given."""
        return self._batch_calls.get(call_index, (call_index,))

    def get_event(self, call_index: int) -> Event | None:
        is_single_event_call = call_index != NO_CALL and len(self.get_call_indexes(call_index)) == 1
        return self._plan.events[call_index] if is_single_event_call else None

    def decode_payloads(self) -> None:
        events, records, handlers = self._plan.events, self._plan.records, self._plan.handlers
        for index in self._plan.runnable:
            try:
                force_setattr(events[index], "payload", handlers[index].decode(records[index].value))
            except Exception as error:
                location = handlers[index].location
                self._hold(index, classify_error(error, None, FailureKind.UNPROCESSABLE, location))

    def run(self, tx: Tx) -> None:
        """Call the handlers until all have run, or until the batch should finish.

        The loops are coroutines, so that they serve both kinds of handler. Without an async one they never suspend.
        """
        self._scope.begin_calls()
        self._tx, self._watch.should_finish = tx, False
        self._has_async_handler = any(handler.is_async for handler in set(self._plan.handlers) if handler)
        try:
            if self._has_async_handler and not self._session.has_ambient_connection:
                self._session.run_coroutine(self._run_steps, self._watch)
            else:
                run_without_loop(self._run_steps(run_inline))
        finally:
            self._scope.call_index, self._watch.step = NO_CALL, INTERNAL_STEP
            del self._tx  # it refers to this object, and a cycle would keep the batch's payloads in memory

    async def _run_steps(self, run_sync: RunSync) -> None:
        self._run_sync = run_sync
        for handler, indexes in build_steps(self._plan, self._plan.runnable):
            if handler is None:
                await self._run_in_chunks(indexes)
            else:
                await self._run_batch_calls(handler, indexes)
            if self._watch.should_finish and self._has_progress():
                return

    async def _run_in_chunks(self, indexes: Sequence[int]) -> None:
        # Django uses the connection without the scope, so it must never be busy.
        can_send_early = self._session.prepare_statement is None and not self._session.observes_every_call
        for start in range(0, len(indexes), _CHUNK_SIZE):
            if start and self._watch.should_finish:
                return
            if start and can_send_early:
                self._scope.call_index = NO_CALL
                await self._run_sync(self._scope.send_writes_early)
            await self._run_single_event_calls(indexes[start : start + _CHUNK_SIZE])

    def _has_progress(self) -> bool:
        return bool(self.outcomes.succeeded or self.outcomes.failures)

    async def _call_handler(self, handler: Handler, argument: Any, events: list[Event]) -> None:
        with tracing.open_span(events) if handler.is_traced else nullcontext():
            if not handler.is_async:
                refuse_awaitable(await self._run_sync(handler.function, argument, self._tx))
            elif self._run_sync is run_inline:
                wrap_as_plain(handler)(argument, self._tx)
            else:
                await AsyncCall(self._tx, self._run_sync, self._session.get_orm_session).run(handler.function, argument)

    async def _run_single_event_calls(self, indexes: Sequence[int]) -> None:
        # This loop runs once for each event, so it avoids attribute lookups and function calls.
        events, handlers, held_from = self._plan.events, self._plan.handlers, self._held_from
        scope, watch, add_succeeded = self._scope, self._watch, self.outcomes.succeeded.append
        tx, run_sync, get_orm_session = self._tx, self._run_sync, self._session.get_orm_session
        is_inline = not self._has_async_handler
        is_traced, observes_every_call = tracing.is_active(), self._session.observes_every_call
        for index in indexes:
            if held_from and self._is_held(index):
                continue
            event, handler = events[index], handlers[index]
            started_at = monotonic()
            try:
                watch.step = scope.call_index = index
                if is_traced and event.traceparent:
                    await self._call_handler(handler, event, [event])
                elif is_inline:
                    if (result := handler.function(event, tx)) is not None:
                        refuse_awaitable(result)
                elif handler.is_async and run_sync is not run_inline:
                    await AsyncCall(tx, run_sync, get_orm_session).run(handler.function, event)
                else:
                    await self._call_handler(handler, event, [])
                if scope.needs_finish or observes_every_call:
                    await self._run_sync(self._finish_call)
                add_succeeded(index)
            except HANDLER_ERRORS as error:
                await self._run_sync(self._undo_call, (index,), error, monotonic() - started_at)
            if watch.should_finish:
                return

    async def _run_batch_calls(self, handler: Handler, indexes: Sequence[int]) -> None:
        """A failed call that could be undone is bisected inside the transaction, left half first."""
        stack = [[index] for index in reversed(indexes)] if self._batch.has_single_event_calls else [list(indexes)]
        while stack and not (self._watch.should_finish and self._has_progress()):
            call_indexes = stack.pop()
            if self._held_from:
                call_indexes = [index for index in call_indexes if not self._is_held(index)]
            if not call_indexes:
                continue
            self._batch_calls[call_indexes[0]] = call_indexes
            events = list(map(self._plan.events.__getitem__, call_indexes))
            started_at = monotonic()
            try:
                self._watch.step = self._scope.call_index = call_indexes[0]
                await self._call_handler(handler, events, events)
                await self._run_sync(self._finish_call)
                self.outcomes.succeeded += call_indexes
            except HANDLER_ERRORS as error:
                await self._run_sync(self._undo_call, call_indexes, error, monotonic() - started_at)
                if len(call_indexes) > 1:
                    # When failing calls are slow, one event is all that there is time for.
                    middle = 1 if self._watch.should_finish else len(call_indexes) // 2
                    stack += [call_indexes[middle:], call_indexes[:middle]]

    def _finish_call(self) -> None:
        self._session.finish_call()
        self._scope.finish_call()

    def _undo_call(self, indexes: Sequence[int], error: BaseException, call_seconds: float) -> None:
        scope, outcomes = self._scope, self.outcomes
        self._watch.step = INTERNAL_STEP
        call_seconds = max(call_seconds, scope.detached_call_seconds)
        error = self.get_effective_error(error)
        self._session.abort_call()
        has_used_database = scope.has_used_database or scope.write_error is not None
        needs_rerun = has_used_database and self._retries_conflicts and is_transaction_conflict(error)
        if self._watch.overdue_step is not None or needs_rerun or not scope.undo_call():
            raise CallFailedError(indexes, call_seconds) from error
        if self._batch.uses_savepoints:
            outcomes.savepoint_rollback_count += 1
        if len(indexes) > 1:
            return
        if has_used_database and outcomes.succeeded:
            outcomes.postponed_count += 1
            self._hold(indexes[0], None)
        else:
            location = self._plan.handlers[indexes[0]].location
            self._hold(indexes[0], classify_error(error, call_seconds, default_location=location))

    def get_effective_error(self, error: BaseException) -> BaseException:
        """Return the failure that stands, whatever the handler caught or raised after it."""
        write_error = self._scope.write_error
        if write_error is None:
            return self._scope.fatal_error or unwrap_exception_group(error)
        if write_error.target and write_error.call_index is not None and not hasattr(write_error.error, "__notes__"):
            handler_name = self._plan.handlers[write_error.call_index].name
            write_error.error.add_note(f"In a statement of {handler_name}: {format_statement(write_error.target)}")
        return write_error.error

    def _hold(self, index: int, failure: Failure | None) -> None:
        if failure is not None:
            self.outcomes.failures[index] = failure
        aggregate = self._plan.records[index].aggregate
        self._held_from[aggregate] = min(index, self._held_from.get(aggregate, index))

    def _is_held(self, index: int) -> bool:
        return self._held_from.get(self._plan.records[index].aggregate, index + 1) <= index
