"""The worker thread's part in concurrency: admitting records, committing returned calls, and storing the watermark."""

import time

from tailbox.codec.records import RESET
from tailbox.consumer.batch.processor import BatchProcessor
from tailbox.consumer.batch.result import BatchResult
from tailbox.consumer.concurrency.lanes import RETRIED_ERRORS, JoiningRegistry, wait_before_retry
from tailbox.consumer.concurrency.scheduler import Scheduler
from tailbox.consumer.concurrency.window import Window
from tailbox.consumer.config import ConsumerConfig
from tailbox.consumer.sources.parked import ParkedSource
from tailbox.consumer.sources.source import Source
from tailbox.storage import consumers
from tailbox.storage.consumers import Fence, OffsetConflictError

_STEP_INTERVAL_SECONDS = 0.01
_WATERMARK_INTERVAL_SECONDS = 0.1
# Admitting holds the interpreter lock, and so delays the calls in flight.
_MAX_ADMISSION_SIZE = 2000
_RECORDS_PER_SLOT = 8


class ConcurrentProcessor:
    def __init__(
        self, config: ConsumerConfig, processor: BatchProcessor, registry: JoiningRegistry, scheduler: Scheduler
    ) -> None:
        """`registry` is the one that `processor` uses."""
        self._config = config
        self._processor = processor
        self._registry = registry
        self._scheduler = scheduler
        self._windows: dict[Source, Window] = {}

    @property
    def has_work_in_flight(self) -> bool:
        windows = self._windows.values()
        return not self._scheduler.is_idle or any(
            w.returned or w.commit_source.queue.records or w.finished or w.error for w in windows
        )

    def stop_starting_calls(self) -> list[Source]:
        """Returns the sources that must be stepped until no work is in flight."""
        self._scheduler.start_draining()
        return list(self._windows)

    def skip_event_type(self, event_type: str) -> None:
        self._scheduler.skip_event_type(list(self._windows.values()), event_type)

    def cancel_stale_windows(self) -> None:
        """A source drops its records at a rebalance or after an error, and reads them again from its watermark."""
        for source, window in list(self._windows.items()):
            if window.generation != source.queue.generation:
                self._cancel_window(source)

    def close(self) -> None:
        for source in list(self._windows):
            self._cancel_window(source)
        self._scheduler.close()

    def _cancel_window(self, source: Source) -> None:
        self._scheduler.cancel(self._windows.pop(source))
        source.queue.admitted_count = 0

    def step(self, source: Source) -> None:
        """Make progress on the source's queue without waiting for a handler."""
        self.cancel_stale_windows()
        self._scheduler.expire_calls()
        queue, window = source.queue, self._windows.get(source)
        if queue.records and not queue.admitted_count and (queue.is_bisecting or queue.records[0].flags & RESET):
            self._processor.process_batch(source)  # a reset, or a record that is isolated after crashes, runs alone
            return
        if window is None:
            window = self._open_window(source)
        try:
            if window.error is not None:
                raise window.error
            if not queue.is_bisecting and not self._scheduler.is_draining:
                self._admit_records(window)
            if not window.commit_source.queue.records:
                time.sleep(max(0.0, window.stepped_at + _STEP_INTERVAL_SECONDS - time.monotonic()))
            window.stepped_at = time.monotonic()
            needs_readmission = self._commit_returned(window)
            self._store_watermark(window)
        except BaseException:
            self._cancel_window(source)
            raise
        if needs_readmission:
            self._cancel_window(source)

    def _open_window(self, source: Source) -> Window:
        with self._processor.open_transaction() as db:
            start_time = consumers.read_server_start_time(db)
        window = Window(source, self._build_fence(source, start_time), self._config.batch_size, start_time)
        self._windows[source] = window
        size = _RECORDS_PER_SLOT * self._config.concurrency
        # Retries are taken a few at a time, because live records wait behind them for a slot.
        source.queue.set_batch_size(size if isinstance(source, ParkedSource) else max(size, self._config.batch_size))
        return window

    @staticmethod
    def _build_fence(source: Source, server_start_time: str) -> Fence:
        """A failover may have lost commits above the watermark, which only this window knows of."""
        return consumers.require_server_start_time(source.build_read_fence(), server_start_time)

    def _admit_records(self, window: Window) -> None:
        queue = window.source.queue
        if records := queue.records[queue.admitted_count : queue.admitted_count + _MAX_ADMISSION_SIZE]:
            # Before the stored versions are read, since a chain disappears when its records are committed.
            versions = self._scheduler.get_admitted_versions(window) if self._config.versions else {}
            self._scheduler.admit(window, self._processor.preview_records(records, window.commit_source, versions))
            queue.admitted_count += len(records)

    def _commit_returned(self, window: Window) -> bool:
        """Returns whether the batch ran out of time calling handlers that had not been called in advance."""
        queue = window.commit_source.queue
        for record, call in self._scheduler.take_returned(window):
            queue.records.append(record)
            if call is not None:
                window.calls[id(record.event)] = call
        if not queue.records:
            return False
        queue.record_bytes = window.source.queue.record_bytes
        self._registry.calls = window.calls
        try:
            result = self._processor.process_batch(window.commit_source)
        except RETRIED_ERRORS as error:
            if self._scheduler.is_draining:
                raise
            wait_before_retry(error, window.cancelled)
            return False
        finally:
            self._registry.calls = {}
        if result is None:
            return False
        has_called_handlers = any(id(result.events[index]) not in window.calls for index in result.applied)
        pending = set(result.pending)
        finished = [record for index, record in enumerate(result.records) if index not in pending]
        for record in finished:
            window.calls.pop(id(record.event), None)
        self._scheduler.record_commit(window, finished, [parked.record for parked in result.parked])
        return has_called_handlers and bool(pending)

    def _store_watermark(self, window: Window) -> None:
        source, finished = window.source, set(window.finished)
        is_due = time.monotonic() - window.watermark_stored_at > _WATERMARK_INTERVAL_SECONDS
        if not finished or not (is_due or 2 * len(finished) >= source.queue.admitted_count):
            return
        records = source.queue.records[: source.queue.admitted_count]
        result = BatchResult(
            records, [], (), pending=[i for i, record in enumerate(records) if id(record) not in finished]
        )
        if not isinstance(source, ParkedSource):
            with self._processor.open_transaction() as db:
                consumers.begin_batch(db, self._config.handler_timeout, source.build_fence(records), serialize=False)
                if consumers.read_server_start_time(db) != window.server_start_time:
                    raise OffsetConflictError
                source.store_progress(db, result)
                consumers.release_commit_guard(db)
            source.record_commit(result)
            window.commit_source.fence = self._build_fence(source, window.server_start_time)
        window.finished.difference_update(finished)  # before the records are freed, and their id() is reused
        source.queue.remove_finished(result)
        window.watermark_stored_at = time.monotonic()
