"""The outcome of each record of a batch, from its plan and from what its handlers did. No I/O."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from tailbox.codec.records import Aggregate, Record
from tailbox.consumer.batch.failures import Failure
from tailbox.consumer.batch.plan import BatchPlan
from tailbox.event import Event


class CallOutcomes(msgspec.Struct):
    """What became of the runnable records. Those that are in none of these collections were not reached."""

    succeeded: list[int] = []
    failures: dict[int, Failure] = {}
    postponed_count: int = 0  # failed after another event's work, and must fail again before they are parked
    savepoint_rollback_count: int = 0


class ParkedRecord(msgspec.Struct, frozen=True):
    index: int
    record: Record
    event: Event | None
    failure: Failure | None  # None if it only waits behind an earlier event
    is_head: bool


class BatchResult(msgspec.Struct, frozen=True):
    """Collections hold indexes into `records`."""

    records: list[Record]
    events: list[Any]
    applied: Sequence[int]
    ignored: Sequence[int] = ()
    stale: Sequence[int] = ()
    duplicate_count: int = 0
    parked: Sequence[ParkedRecord] = ()
    pending: Sequence[int] = ()  # left for a later batch, in order
    released_claims: Sequence[int] = ()  # claimed in advance, and then parked or left pending
    postponed_count: int = 0
    savepoint_rollback_count: int = 0
    late: Sequence[int] = ()  # finished, like ignored ones: they are claimed, and kept for an operator

    def get_versions(self) -> Mapping[Aggregate, int]:
        """Return the version that each aggregate has reached."""
        indexes = sorted(index for index in (*self.applied, *self.ignored) if self.events[index].version is not None)
        return {self.records[index].aggregate: self.events[index].version for index in indexes}


def build_result(plan: BatchPlan, outcomes: CallOutcomes) -> BatchResult:
    records, duplicate_count = plan.records, len(plan.duplicates)
    if len(outcomes.succeeded) == len(plan.runnable) and not plan.held_from:
        ignored, stale = list(plan.ignored), list(plan.stale)
        return BatchResult(records, plan.events, plan.runnable, ignored, stale, duplicate_count, late=list(plan.late))

    failures = {**plan.failures, **outcomes.failures}
    succeeded, runnable = set(outcomes.succeeded), set(plan.runnable)
    # Only an aggregate's first record that did not succeed decides whether the rest are parked or pending.
    first_unfinished = dict(plan.held_from)
    for index in runnable - succeeded:
        aggregate = records[index].aggregate
        first_unfinished[aggregate] = min(index, first_unfinished.get(aggregate, index))

    keys = {key for _, key in first_unfinished}
    parked, pending, finished = [], [], succeeded.union(plan.duplicates, plan.late)
    for index, record in enumerate(records):
        if index in finished or (record.key not in keys and index not in failures):
            continue
        first_index = first_unfinished.get(record.aggregate, len(records))
        if index < first_index:
            continue
        if first_index < 0 or first_index in failures:
            parked.append(ParkedRecord(index, record, plan.events[index], failures.get(index), index == first_index))
        else:
            pending.append(index)

    unfinished = {*pending, *(parked_record.index for parked_record in parked)}
    return BatchResult(
        records,
        plan.events,
        applied=sorted(succeeded),
        ignored=[index for index in plan.ignored if index not in unfinished],
        stale=[index for index in plan.stale if index not in unfinished],
        duplicate_count=duplicate_count,
        parked=parked,
        pending=pending,
        released_claims=list(unfinished & runnable.union(plan.ignored, plan.stale)),
        postponed_count=outcomes.postponed_count,
        savepoint_rollback_count=outcomes.savepoint_rollback_count,
        late=list(plan.late),
    )
