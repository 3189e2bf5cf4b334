"""Parked events as a source: leasing the aggregates that are due, and running them through the same claim."""

import time
from typing import override
from uuid import uuid4

from tailbox.codec.records import Aggregate, Record, RecordFormat
from tailbox.consumer.batch.result import BatchResult
from tailbox.consumer.crash_detector import CRASHES_BEFORE_ISOLATION, isolate_after_crashes
from tailbox.consumer.sources.source import Source
from tailbox.storage import blocked_aggregates, circuits, parked_events
from tailbox.storage.consumer_connection import ConsumerConnection
from tailbox.storage.consumers import ConsumerState

_RENEWAL_INTERVAL_SECONDS = 1.0


class ParkedSource(Source):
    """`load` and `release` take a connection in autocommit, so that the lease survives a crash of the batch."""

    def __init__(self, max_batch_size: int, record_format: RecordFormat | None = None) -> None:
        super().__init__(max_batch_size)
        self._record_format = record_format
        self._lease = uuid4()
        self._leased: set[Aggregate] = set()
        self._locked: set[Aggregate] = set()
        self._crash_count_on_release = 0
        self._renewed_at = 0.0

    def load(self, db: ConsumerConnection, among: set[Aggregate] | None = None) -> bool:
        """Fill the queue with events that are due, unless it is still in use. Returns whether any are queued."""
        if self.queue.is_in_use:
            if time.monotonic() - self._renewed_at > _RENEWAL_INTERVAL_SECONDS:
                blocked_aggregates.renew_lease(db, self._lease, self._leased)
                self._renewed_at = time.monotonic()
            return True
        self.release(db)
        circuits.wake_delayed_aggregates(db)
        self._lease, size = uuid4(), self.queue.batch_size
        crash_counts = blocked_aggregates.lease_due(db, self._lease, size, CRASHES_BEFORE_ISOLATION, among)
        self._leased = set(crash_counts)
        if not crash_counts:
            return False
        # One crash counts against every aggregate of a lease, so each first gets leases of its own.
        # Only an aggregate that crashes even then goes one event at a time.
        own_crash_count = max(crash_counts.values()) - CRASHES_BEFORE_ISOLATION
        is_isolated = own_crash_count >= CRASHES_BEFORE_ISOLATION
        self._crash_count_on_release = 2 * CRASHES_BEFORE_ISOLATION if is_isolated else 0
        depth = 1 if is_isolated else max(1, size // len(crash_counts))
        self.queue.records = parked_events.load_records(db, self._leased, depth, self._record_format)
        isolate_after_crashes(self.queue, own_crash_count)
        if without_records := self._leased - {record.aggregate for record in self.queue.records}:
            with db.connection.transaction():
                parked_events.delete_records(db, [], blocked_aggregates.lock_leased(db, self._lease, without_records))
        return bool(self.queue.records)

    def release(self, db: ConsumerConnection) -> None:
        """Make the aggregates that have events left due again, and clear their crash counts."""
        self.queue.drop_records()
        if self._leased:
            blocked_aggregates.release_lease(db, self._lease, self._leased, self._crash_count_on_release)
            self._leased = set()

    @override
    def lock_blocked(self, db: ConsumerConnection, records: list[Record], state: ConsumerState) -> set[Aggregate]:
        aggregates = {record.aggregate for record in records}
        self._locked = blocked_aggregates.lock_leased(db, self._lease, aggregates)
        return aggregates - self._locked

    @override
    def store_progress(self, db: ConsumerConnection, result: BatchResult) -> None:
        remaining = {*result.pending, *(parked.index for parked in result.parked)}
        finished = [record for index, record in enumerate(result.records) if index not in remaining]
        seqs = [record.parked_seq for record in finished if record.aggregate in self._locked]
        parked_events.delete_records(db, seqs, self._locked)


def is_any_retry_due(db: ConsumerConnection) -> bool:
    return blocked_aggregates.is_any_due(db) or circuits.is_any_releasing(db)
