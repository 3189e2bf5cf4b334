"""The records that wait for a transaction, and how to cut the next batch from them after a rollback. No I/O."""

from collections.abc import Mapping, Sequence

import msgspec

from tailbox.codec.records import Record
from tailbox.consumer.batch.failures import Failure
from tailbox.consumer.batch.result import BatchResult

MAX_BATCH_BYTES = 8 * 2**20

FIRST_BATCH_SIZE = 1000
# Releasing this many unused claims costs next to nothing.
_SMALL_BATCH_SIZE = 16
_MIN_SAVEPOINT_BATCH_SIZE = 4
_MAX_SAVEPOINT_BATCH_SIZE = 1000


class Batch(msgspec.Struct, frozen=True):
    """The input of one transaction."""

    records: list[Record]
    known_failures: Mapping[int, Failure] = frozendict()  # by index; these records are parked without a call
    uses_savepoints: bool = False  # each call is sent and checked on its own, and can be rolled back alone
    has_single_event_calls: bool = False  # a batch handler gets one event at a time


class BatchSizer:
    def __init__(self, max_size: int) -> None:
        self._max_size = max_size
        self.size = min(max_size, FIRST_BATCH_SIZE)

    def record_commit(self, record_count: int, finished_count: int, *, is_too_long: bool) -> None:
        if finished_count < record_count:
            self.size = min(self.size, max(_SMALL_BATCH_SIZE, finished_count + finished_count // 4))
        elif is_too_long:
            self.size = min(self.size, max(min(self.size, _SMALL_BATCH_SIZE), record_count * 3 // 4))
        elif record_count >= self.size:
            self.size = min(self._max_size, self.size * 3 // 2 + 1)

    def record_event_failure(self, record_count: int) -> None:
        """The work before a failure is done twice, so frequent failures call for small batches."""
        self.size = max(min(self.size, 2 * record_count) * 3 // 4, min(self.size, 4 * _SMALL_BATCH_SIZE))


class BatchQueue:
    """Records in the order in which they must be applied. Every batch is a prefix of `records`."""

    def __init__(self, max_batch_size: int) -> None:
        self.records: list[Record] = []
        self.record_bytes = 1  # an estimate of the size of one record
        self.generation = 0  # changes whenever the records are dropped
        self.admitted_count = 0  # with concurrency: this many records at the front are in flight
        self.conflict_count = 0
        self.connection_failure_count = 0
        self._max_batch_size = max_batch_size
        self._sizer = BatchSizer(max_batch_size)
        self._savepoint_batch_size = _MIN_SAVEPOINT_BATCH_SIZE
        self._ends: list[int] = []  # prefixes that are known to contain a failure, the shortest last
        self._known_failures: dict[int, Failure] = {}  # by the record's id()
        self._savepoints_from: int | None = None  # an index into `records`
        self._single_event_call_count = 0

    def drop_records(self) -> None:
        """Forget the records and what is known about them. If savepoints are in use, they stay in use."""
        self.records, self.admitted_count = [], 0
        self.generation += 1
        self._ends, self._known_failures, self._single_event_call_count = [], {}, 0
        self._savepoints_from = 0 if self._savepoints_from == 0 else None

    @property
    def batch_size(self) -> int:
        return max(1, min(self._sizer.size, MAX_BATCH_BYTES // self.record_bytes))

    @property
    def is_bisecting(self) -> bool:
        """Whether a rollback has not been traced to an event that is now parked."""
        return bool(self._ends or self._known_failures or self._savepoints_from or self._single_event_call_count)

    @property
    def is_in_use(self) -> bool:
        """Whether dropping the records would lose work."""
        return bool(self.records) and (self.is_bisecting or self.admitted_count > 0)

    def peek_batch(self) -> Batch:
        size, uses_savepoints = self.batch_size, self._savepoints_from == 0
        if uses_savepoints:
            size = min(self._savepoint_batch_size, self._max_batch_size, max(1, MAX_BATCH_BYTES // self.record_bytes))
        elif self._savepoints_from is not None:
            size = min(size, self._savepoints_from)
        records = self.records[: min([size, *self._ends[-1:]])]
        known_failures = {}
        if self._known_failures:
            known_failures = {
                index: failure
                for index, record in enumerate(records)
                if (failure := self._known_failures.get(id(record)))
            }
        return Batch(records, known_failures, uses_savepoints, self._single_event_call_count > 0)

    def set_batch_size(self, size: int) -> None:
        self._sizer.size = size

    def remove_finished(self, result: BatchResult) -> None:
        """With concurrency: `result` covers the admitted records."""
        self.records[: self.admitted_count] = [result.records[index] for index in result.pending]
        self.admitted_count = len(result.pending)

    def limit_next_batch(self, record_count: int) -> None:
        if not self._ends or record_count < self._ends[-1]:
            self._ends.append(record_count)

    def isolate_first_record(self, known_failure: Failure | None = None) -> None:
        self.limit_next_batch(1)
        if known_failure is not None:
            self._known_failures[id(self.records[0])] = known_failure

    def record_commit(self, batch: Batch, result: BatchResult, *, is_too_long: bool = False) -> None:
        """Remove the records that are finished."""
        record_count, finished_count = len(batch.records), len(batch.records) - len(result.pending)
        # A rebalance during the batch clears the queue.
        if not self.records or self.records[0] is not batch.records[0]:
            return
        self.records[:record_count] = [batch.records[index] for index in result.pending]
        for index in batch.known_failures.keys() - set(result.pending):
            del self._known_failures[id(batch.records[index])]
        self._ends = [end - finished_count for end in self._ends if end > finished_count]
        self._single_event_call_count = max(0, self._single_event_call_count - finished_count)
        if batch.uses_savepoints:
            self._adapt_savepoint_batches(record_count, finished_count, result)
        else:
            self._sizer.record_commit(record_count, finished_count, is_too_long=is_too_long)
            if self._savepoints_from is not None:
                self._savepoints_from = max(0, self._savepoints_from - finished_count)
        if not self.is_bisecting and self._savepoints_from is None:
            self.conflict_count = self.connection_failure_count = 0

    def _adapt_savepoint_batches(self, record_count: int, finished_count: int, result: BatchResult) -> None:
        """Savepoints stay in use for as long as failures are dense."""
        if result.savepoint_rollback_count:
            self._ends.clear()  # that failure may be the one that was being bisected
        if result.savepoint_rollback_count <= 1 and result.applied and not result.postponed_count:
            self._savepoints_from, self._savepoint_batch_size = None, _MIN_SAVEPOINT_BATCH_SIZE
        elif finished_count == record_count:
            self._savepoint_batch_size = min(_MAX_SAVEPOINT_BATCH_SIZE, 2 * self._savepoint_batch_size)
        else:
            self._savepoint_batch_size = max(_SMALL_BATCH_SIZE, 2 * (finished_count + result.postponed_count))
        if not self.records:
            self.conflict_count = self.connection_failure_count = 0

    def limit_size(self, batch: Batch, max_size: int) -> None:
        """Continue with smaller batches, after a rollback that was no event's failure."""
        if not 0 < max_size < len(batch.records):
            max_size = len(batch.records) // 2
        self._sizer.size = max(1, max_size)
        if batch.uses_savepoints:
            self._ends.append(self._sizer.size)

    def record_failure(self, batch: Batch, failed_indexes: Sequence[int], failure: Failure | None) -> None:
        """Narrow down which of `failed_indexes` caused a rollback. `failure` is given once that is certain.

        An event that used the database is certain only after it has failed as the first of its transaction.
        """
        if not self.records or self.records[0] is not batch.records[0]:
            return
        if not self.is_bisecting and not batch.uses_savepoints:
            self._sizer.record_event_failure(len(batch.records))
        first_index, last_index = failed_indexes[0], failed_indexes[-1]
        if failure is not None:
            self._known_failures[id(batch.records[first_index])] = failure
            self._ends.clear()
            self._savepoints_from = 0 if batch.uses_savepoints else first_index
        elif len(failed_indexes) > 1 and (batch.uses_savepoints or len(failed_indexes) > _SMALL_BATCH_SIZE):
            if not self._ends or last_index + 1 < self._ends[-1]:
                self._ends.append(last_index + 1)
            self._ends.append(failed_indexes[len(failed_indexes) // 2])
        elif batch.uses_savepoints:
            # A savepoint could not undo it, so it needs a transaction in which it is first.
            self._ends.append(max(1, first_index))
        else:
            self._savepoints_from = first_index

    def use_single_event_calls(self, failed_indexes: Sequence[int]) -> None:
        """Find a hanging event in one more timeout, where bisection would take one for each level."""
        self._single_event_call_count = failed_indexes[-1] + 1
