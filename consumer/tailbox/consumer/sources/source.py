"""The protocol between a batch and the origin of its records."""

from tailbox.codec.records import Aggregate, Record
from tailbox.consumer.batch.bisection import BatchQueue
from tailbox.consumer.batch.result import BatchResult
from tailbox.storage import blocked_aggregates, parked_events
from tailbox.storage.consumer_connection import ConsumerConnection
from tailbox.storage.consumers import ConsumerState, Fence


class Source:
    """Methods are in the order in which a batch calls them. This base class is a list that stores no progress."""

    def __init__(self, max_batch_size: int) -> None:
        self.queue = BatchQueue(max_batch_size)

    def build_read_fence(self) -> Fence:
        """Return a SELECT without row locks that fails once the stored progress has gone back or been taken over."""
        return Fence()

    def build_fence(self, records: list[Record]) -> Fence:
        """Return the statement that proves that these records are still this process's to apply."""
        return Fence()

    def lock_blocked(self, db: ConsumerConnection, records: list[Record], state: ConsumerState) -> set[Aggregate]:
        """Return the aggregates whose records must not run."""
        if not state.has_blocked_aggregates:
            return set()
        return blocked_aggregates.lock_blocked(db, {record.aggregate for record in records})

    def prefetch(self) -> None:
        """Read more records while the server is busy. This must not use the batch's connection."""

    def store_progress(self, db: ConsumerConnection, result: BatchResult) -> None:
        """Make sure, in the batch's transaction, that the records that were not applied are not lost."""
        parked_events.park_records(db, [parked.record for parked in result.parked])

    def record_commit(self, result: BatchResult) -> None:
        """Called once the batch is durable."""
