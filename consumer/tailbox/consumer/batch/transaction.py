"""One batch in one transaction. docs/internals.md describes the steps of `BatchTransaction.run`."""

from collections.abc import Callable, Mapping, Sequence

import msgspec

from tailbox.clients import sqlstates
from tailbox.clients.postgres import get_sqlstate
from tailbox.clients.watchdog import INTERNAL_STEP, Watch
from tailbox.codec.records import MUTED, Aggregate
from tailbox.consumer.batch import history, retries
from tailbox.consumer.batch.bisection import Batch
from tailbox.consumer.batch.calls import CallFailedError, CallRunner
from tailbox.consumer.batch.failures import Rollback, TransactionLostError
from tailbox.consumer.batch.plan import BatchPlan, StoredState, find_first_occurrences, plan_batch
from tailbox.consumer.batch.result import BatchResult, build_result
from tailbox.consumer.batch.scope import HandlerScope
from tailbox.consumer.circuit_breaker import CircuitBreaker, CircuitDecision
from tailbox.consumer.config import ConsumerConfig
from tailbox.consumer.orm.session import Session
from tailbox.consumer.registry import Registry
from tailbox.consumer.sources.source import Source
from tailbox.consumer.tx import Tx
from tailbox.producer.metadata import active_tx, is_emit_muted
from tailbox.storage import aggregate_versions, consumers, effects, processed_events
from tailbox.storage.consumer_connection import ConsumerConnection
from tailbox.storage.consumers import ConsumerState
from tailbox.storage.processed_events import DuplicateClaimError


class TransactionOptions(msgspec.Struct, frozen=True):
    serialize: bool  # wait for the batches of all other processes
    expects_duplicates: bool  # look the ids up before claiming them
    retries_conflicts: bool  # a deadlock is not yet treated as an event's failure


class CommittedBatch(msgspec.Struct, frozen=True):
    result: BatchResult
    state: ConsumerState
    circuit_decision: CircuitDecision
    hooks: Sequence[Callable[[], object]]
    has_effects: bool


class BatchTransaction:
    def __init__(
        self,
        config: ConsumerConfig,
        registry: Registry,
        session: Session,
        circuit_breaker: CircuitBreaker,
        watch: Watch,
    ) -> None:
        self._config = config
        self._registry = registry
        self._session = session
        self._circuit_breaker = circuit_breaker
        self._watch = watch
        self._db = ConsumerConnection(watch.connection, config.name)
        self._scope: HandlerScope | None = None
        self._calls: CallRunner | None = None

    def run(self, batch: Batch, source: Source, options: TransactionOptions) -> CommittedBatch:
        db, config, session = self._db, self._config, self._session
        baseline = session.prepare_batch(db.connection)
        self._scope = scope = HandlerScope(self._watch, baseline, uses_savepoints=batch.uses_savepoints)
        with session.open_transaction(db.connection), scope:
            # 1. Lock, fence out other processes, and guard against a handler's COMMIT.
            fence = source.build_fence(batch.records)
            state = consumers.begin_batch(db, config.handler_timeout, fence, serialize=options.serialize)

            # 2. Decide what becomes of each record.
            stored = self._read_stored_state(batch, source, state, options)
            plan = plan_batch(batch.records, batch.known_failures, stored, config, self._registry)
            if plan.ignored and (event_types := history.find_types_handled_elsewhere(db, plan, config)):
                stored = msgspec.structs.replace(stored, types_handled_elsewhere=event_types)
                plan = plan_batch(batch.records, batch.known_failures, stored, config, self._registry)
            if plan.held_from and not options.expects_duplicates:
                self._require_unclaimed(plan)

            # 3. Claim the events. Decode and read ahead while the server works.
            calls = CallRunner(batch, plan, scope, session, self._watch, retries_conflicts=options.retries_conflicts)
            claims = processed_events.send_claims(db, plan.group_claims(), state.now)
            calls.decode_payloads()
            source.prefetch()
            claims.wait()

            # 4. Call the handlers.
            self._calls = calls
            is_muted = (lambda: batch.records[scope.call_index].flags & MUTED) if plan.has_flags else None
            tx = Tx(scope, session, config.name, self._registry.effects, calls.get_event, is_muted)
            with session.observe_handlers(scope), active_tx.set(tx), is_emit_muted.set(is_muted):
                calls.run(tx)

            # 5. Send what they queued. Read ahead again while the server works.
            scope.send_remaining_writes()
            source.prefetch()
            scope.wait_for_writes()
            self._watch.step = INTERNAL_STEP

            # 6. Store the outcomes: release the claims of what did not take effect, and park what failed.
            result = build_result(plan, calls.outcomes)
            processed_events.delete_claims(db, [result.events[index].id for index in result.released_claims])
            if config.versions:
                aggregate_versions.store_versions(db, result.get_versions())
            if scope.effects:
                effects.insert_calls(
                    db.connection, config.name, history.select_effects(db, batch.records, scope.effects)
                )
            if plan.has_flags or result.ignored:
                history.store_outcomes(db, result, config.ignore)
            source.store_progress(db, result)
            circuit_decision = self._circuit_breaker.evaluate(result, state.circuits)
            retries.store_failures(db, result.parked, circuit_decision, config)

            # 7. Commit.
            consumers.release_commit_guard(db)
        return CommittedBatch(result, state, circuit_decision, [hook for hook, _ in scope.hooks], bool(scope.effects))

    def preview(self, batch: Batch, source: Source, admitted_versions: Mapping[Aggregate, int]) -> BatchPlan:
        """Run steps 1 and 2 only."""
        db, config = self._db, self._config
        self._session.prepare_batch(db.connection)
        with self._session.open_transaction(db.connection):
            state = consumers.begin_batch(
                db, config.handler_timeout, source.build_fence(batch.records), serialize=False
            )
            options = TransactionOptions(serialize=False, expects_duplicates=True, retries_conflicts=True)
            stored = self._read_stored_state(batch, source, state, options)
            consumers.release_commit_guard(db)
        stored = msgspec.structs.replace(stored, versions={**stored.versions, **admitted_versions})
        return plan_batch(batch.records, batch.known_failures, stored, config, self._registry)

    def _read_stored_state(
        self, batch: Batch, source: Source, state: ConsumerState, options: TransactionOptions
    ) -> StoredState:
        db, records = self._db, batch.records
        blocked = source.lock_blocked(db, records, state)
        duplicates: set[int] = set()
        if options.expects_duplicates:
            duplicates = self._find_duplicates(batch)
        versions = {}
        if self._config.versions:
            versions = aggregate_versions.read_versions(db, {record.aggregate for record in records})
        late: set[int] = set()
        if has_flags := history.has_flags(records):
            dropped, late = history.find_dropped_and_late(db, records)
            duplicates |= dropped
        consumer_state = state.pruned_before, state.circuits, state.has_partial_history
        return StoredState(duplicates, blocked, versions, *consumer_state, has_flags, late)

    def _find_duplicates(self, batch: Batch) -> set[int]:
        records = batch.records
        first_indexes = find_first_occurrences(records)
        claimed = processed_events.find_claimed(self._db, [records[index].event.id for index in first_indexes])
        new_indexes = set(first_indexes) - {first_indexes[position] for position in claimed}
        return {
            index for index, record in enumerate(records) if hasattr(record.event, "id") and index not in new_indexes
        }

    def _require_unclaimed(self, plan: BatchPlan) -> None:
        """Records that are parked at once are not claimed, so the claim does not reveal their duplicates."""
        claimed = {*plan.runnable, *plan.ignored, *plan.stale, *plan.late}
        event_ids = [event.id for index, event in enumerate(plan.events) if event and index not in claimed]
        is_repeated = len({event.id.int for event in plan.events if event}) < sum(map(bool, plan.events))
        if is_repeated or processed_events.find_claimed(self._db, event_ids):
            raise DuplicateClaimError

    def describe_rollback(self, error: BaseException, batch: Batch) -> Rollback:
        """Gather what is known about the error that `run` raised."""
        watch, scope, calls = self._watch, self._scope, self._calls
        failed_indexes: Sequence[int] = ()
        is_conclusive, call_seconds = False, 0.0
        if scope is not None and calls is not None:
            failed_indexes, is_conclusive = sorted(scope.succeeded), batch.uses_savepoints
            has_used_database = True
            if isinstance(error, CallFailedError) and error.__cause__ is not None:
                failed_indexes, call_seconds, is_conclusive = error.indexes, error.call_seconds, True
                error, has_used_database = error.__cause__, scope.has_used_database
            error = calls.get_effective_error(error)
            if scope.write_error is not None:
                call_index = scope.write_error.call_index
                is_conclusive = is_conclusive and call_index is not None
                if call_index is None:
                    failed_indexes = sorted({*scope.succeeded, *failed_indexes})
                else:
                    failed_indexes = calls.get_call_indexes(call_index)
            elif watch.overdue_step is not None and watch.overdue_step >= 0:
                failed_indexes = calls.get_call_indexes(watch.overdue_step)
            is_first = not scope.succeeded or scope.succeeded[0] in failed_indexes
            is_conclusive = is_conclusive and len(failed_indexes) == 1 and (is_first or not has_used_database)
            if get_sqlstate(error) == sqlstates.INVALID_CURSOR_NAME and "tailbox_guard" in str(error):
                error = TransactionLostError()
        is_connection_lost = self._db.connection.closed
        return Rollback(
            error,
            failed_indexes,
            is_conclusive,
            call_seconds,
            watch.overdue_step,
            is_connection_lost,
            watch.is_link_cut,
        )
