"""Storing the failures of a batch, and when each is retried."""

from collections.abc import Sequence

from tailbox.codec.records import MissingTypeError
from tailbox.consumer.batch.failures import FailureKind, plan_retry
from tailbox.consumer.batch.result import ParkedRecord
from tailbox.consumer.circuit_breaker import CircuitDecision
from tailbox.consumer.config import ConsumerConfig
from tailbox.storage import blocked_aggregates, circuits, parked_events
from tailbox.storage.blocked_aggregates import CIRCUIT_DELAY_SECONDS, Retry
from tailbox.storage.consumer_connection import ConsumerConnection
from tailbox.storage.parked_events import HeadFailure


def _plan_head(parked: ParkedRecord, decision: CircuitDecision, config: ConsumerConfig) -> tuple[HeadFailure, Retry]:
    record, failure = parked.record, parked.failure
    assert failure is not None
    event_type = parked.event.type if parked.event else None
    is_counted = event_type not in decision.uncounted_types
    attempts, delay_seconds = plan_retry(failure, record.attempts, config, is_counted=is_counted)
    is_skipped = failure.kind is FailureKind.CIRCUIT_OPEN
    head = HeadFailure(record.aggregate, attempts, None if is_skipped and record.has_failed else failure.error)
    is_delayed = is_skipped or (failure.kind is FailureKind.ERROR and not is_counted)
    if is_delayed and any(update.event_type == event_type for update in decision.updates):
        is_untried = is_skipped and not record.has_failed
        return head, Retry(record.aggregate, CIRCUIT_DELAY_SECONDS, circuit=event_type, is_untried=is_untried)
    return head, Retry(record.aggregate, delay_seconds, has_version_gap=failure.kind is FailureKind.VERSION_GAP)


def store_failures(
    db: ConsumerConnection, parked_records: Sequence[ParkedRecord], decision: CircuitDecision, config: ConsumerConfig
) -> None:
    """The records must be in the parked table already."""
    if plans := [_plan_head(parked, decision, config) for parked in parked_records if parked.is_head]:
        parked_events.store_head_failures(db, [head for head, _ in plans])
        blocked_aggregates.schedule_retries(db, [retry for _, retry in plans])
        # The missing version may be among the records that were just parked behind an early one.
        extended = {p.record.aggregate for p in parked_records if not p.is_head and not p.record.parked_seq}
        if woken := extended & {retry.aggregate for _, retry in plans if retry.has_version_gap}:
            blocked_aggregates.block_aggregates(db, woken)
    waiting = {parked.record.aggregate for parked in parked_records if parked.event and not parked.is_head}
    if waiting := waiting | {
        p.record.aggregate for p in parked_records if isinstance(p.record.event, MissingTypeError)
    }:
        parked_events.mark_untyped_as_late(db, waiting)
    for event_type in decision.closed_types:
        circuits.close_circuit(db, event_type)
    for update in decision.updates:
        circuits.store_circuit(db, update)
        if aggregates := decision.refunds.get(update.event_type):
            delayed = blocked_aggregates.delay_by_circuit(db, update.event_type, aggregates)
            parked_events.store_head_failures(db, [HeadFailure(aggregate, 0, None) for aggregate in delayed])
