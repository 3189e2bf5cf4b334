"""A backfill as a source: a new consumer's history, a repair or a replay. One process at a time holds its lease."""

from collections import deque
from typing import override

from tailbox.codec.records import RESET, Record
from tailbox.consumer.batch.result import BatchResult
from tailbox.consumer.config import ConsumerConfig
from tailbox.consumer.crash_detector import CRASHES_BEFORE_ISOLATION, isolate_after_crashes
from tailbox.consumer.sources.source import Source
from tailbox.storage import backfills
from tailbox.storage.backfills import Backfill
from tailbox.storage.consumer_connection import ConsumerConnection
from tailbox.storage.consumers import Fence

_FETCHED_PAGE_COUNT = 4


class BackfillSource(Source):
    """The stored cursor is a low watermark. `load` and `release` take a connection in autocommit."""

    def __init__(self, config: ConsumerConfig, holder: str) -> None:
        super().__init__(config.batch_size)
        self._record_format = config.record_format
        self._holder = holder
        self.backfill: Backfill | None = None  # while this process holds the lease
        self._next_index = 0  # as stored
        self._moved_index = 0  # by the batch in flight
        self._queued_until = 0
        self._pages: deque[tuple[int, bytes]] = deque()  # fetched, and not in the queue yet

    def load(self, db: ConsumerConnection) -> bool:
        """Take or renew the lease, and fill the queue. Returns whether any records are queued."""
        previous, backfill = self.backfill, backfills.acquire_lease(db, self._holder)
        self.backfill = backfill
        if not (backfill and previous and (backfill.id, backfill.next_index) == (previous.id, self._next_index)):
            self.queue.drop_records()
            self._pages.clear()
            self._next_index = self._queued_until = backfill.next_index if backfill else 0
        if backfill is None:
            return False
        if missing_count := _FETCHED_PAGE_COUNT - len(self._pages):
            fetched_until = self._pages[-1][0] if self._pages else self._queued_until
            self._pages += backfills.read_pages(db, fetched_until, missing_count)
        while len(self.queue.records) < self.queue.batch_size and self._enqueue_page():
            pass
        if backfill.crash_count >= CRASHES_BEFORE_ISOLATION:
            if backfill.isolate_until_index <= self._next_index:
                backfills.store_isolation(db, min(self._queued_until, self._next_index + self.queue.batch_size))
            isolate_after_crashes(self.queue, backfill.crash_count)
        return bool(self.queue.records)

    def _enqueue_page(self) -> bool:
        queue = self.queue
        # No event may share a transaction with the reset, or run before it has committed.
        if not self._pages or (queue.records and queue.records[0].flags & RESET):
            return False
        end_index, data = self._pages.popleft()
        records = backfills.decode_page(data).build_records(end_index, self._record_format)
        queue.records += records[self._queued_until - end_index :]
        queue.record_bytes = max(1, sum(len(record.value or b"") for record in records) // len(records))
        self._queued_until = end_index
        return True

    def release(self, db: ConsumerConnection) -> None:
        if self.backfill:
            backfills.release_lease(db, self._holder)
            self.backfill = None

    def _build_fence(self, *, locks_row: bool) -> Fence:
        assert self.backfill is not None
        return backfills.build_fence(self.backfill.id, self._holder, self._next_index, locks_row=locks_row)

    @override
    def build_read_fence(self) -> Fence:
        return self._build_fence(locks_row=False)

    @override
    def build_fence(self, records: list[Record]) -> Fence:
        return self._build_fence(locks_row=True)

    @override
    def prefetch(self) -> None:
        if len(self.queue.records) < 2 * self.queue.batch_size:
            self._enqueue_page()

    @override
    def store_progress(self, db: ConsumerConnection, result: BatchResult) -> None:
        record_count = len(result.records)
        unfinished = [result.records[index] for index in result.pending[:1]]
        unfinished += self.queue.records[record_count : record_count + 1]
        self._moved_index = unfinished[0].backfill_index if unfinished else self._queued_until
        if self._moved_index > self._next_index:
            backfills.move_cursor(db, self._moved_index, CRASHES_BEFORE_ISOLATION)
        super().store_progress(db, result)

    @override
    def record_commit(self, result: BatchResult) -> None:
        self._next_index = self._moved_index
