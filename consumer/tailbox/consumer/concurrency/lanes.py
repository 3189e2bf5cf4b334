"""Lanes: threads that each own a connection, and run ordinary batches for calls that need the database."""

import copy
import logging
import queue
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import override

import msgspec

from tailbox.codec.records import Aggregate, Record
from tailbox.consumer.batch.bisection import BatchQueue
from tailbox.consumer.batch.processor import BatchProcessor
from tailbox.consumer.batch.result import BatchResult
from tailbox.consumer.concurrency.detached_call import DetachedCall
from tailbox.consumer.handlers import Handler
from tailbox.consumer.orm.session import Session
from tailbox.consumer.registry import Registry
from tailbox.consumer.sources.parked import ParkedSource
from tailbox.consumer.sources.source import Source
from tailbox.errors import Unreachable, format_one_line
from tailbox.event import Event
from tailbox.storage.consumer_connection import ConsumerConnection
from tailbox.storage.consumers import ConsumerState, Fence, LockTimeoutError

log = logging.getLogger("tailbox")

# After one of these a batch stays in its queue, where the failure policy counts the lost connections.
RETRIED_ERRORS = (Unreachable, LockTimeoutError)

_RECONNECT_DELAY_SECONDS = 0.2
_CLOSE_TIMEOUT_SECONDS = 2.0


class JoiningRegistry(Registry):
    """Gives an event whose handler has been called already a handler that joins that call."""

    def __init__(self, registry: Registry, session: Session) -> None:
        vars(self).update(vars(registry))
        self._registry = registry
        self._session = session
        self.calls: dict[int, DetachedCall] = {}  # by the id() of the record's event

    @override
    def find_handler(self, event: Event) -> Handler | None:
        call = self.calls.get(id(event))
        if call is None or call.is_consumed:
            return self._registry.find_handler(event)
        origin = call.handler.origin or call.handler.function
        return Handler(
            lambda *_: call.join(self._session), lambda _: call.event.payload, False, None, False, False, origin
        )

    @override
    def find_handlers(self, events: list[Event]) -> list[Handler | None]:
        return list(map(self.find_handler, events)) if self.calls else self._registry.find_handlers(events)


class LaneSource(Source):
    """Some records of another source. It stores their outcomes, and leaves that source's progress to its window."""

    def __init__(self, origin: Source, fence: Fence, max_batch_size: int) -> None:
        super().__init__(max_batch_size)
        self.fence = fence
        # Parked events have no watermark: each is deleted with its outcome, under the lease that it was loaded with.
        self._outcome_store = copy.copy(origin) if isinstance(origin, ParkedSource) else Source(max_batch_size)

    @override
    def build_fence(self, records: list[Record]) -> Fence:
        return self.fence

    @override
    def lock_blocked(self, db: ConsumerConnection, records: list[Record], state: ConsumerState) -> set[Aggregate]:
        return self._outcome_store.lock_blocked(db, records, state)

    @override
    def store_progress(self, db: ConsumerConnection, result: BatchResult) -> None:
        self._outcome_store.store_progress(db, result)


class LaneJob(msgspec.Struct, eq=False):
    source: LaneSource
    cancelled: threading.Event
    on_done: Callable[[LaneJob], None]
    call: DetachedCall | None = None
    parked_aggregates: set[Aggregate] = set()
    error: BaseException | None = None
    is_requeued: bool = False  # its queue then holds the counts of its failures


type LaneFactory = Callable[[], AbstractContextManager[tuple[BatchProcessor, JoiningRegistry]]]


def wait_before_retry(error: BaseException, cancelled: threading.Event) -> None:
    log.warning("%s Retrying.", format_one_line(error).rstrip(".") + "." if str(error) else "A lock is busy.")
    cancelled.wait(_RECONNECT_DELAY_SECONDS)


class LanePool:
    """The caller limits how many jobs are in flight. A lane is started when no other is idle."""

    def __init__(self, open_lane: LaneFactory) -> None:
        self._open_lane = open_lane
        self._jobs: queue.SimpleQueue[LaneJob | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self.is_draining = False  # nothing is retried, so that an outage cannot delay a shutdown

    def submit(self, job: LaneJob, busy_lane_count: int) -> None:
        if len(self._threads) <= busy_lane_count:
            self._threads.append(thread := threading.Thread(target=self._run_lane, name="tailbox-lane", daemon=True))
            thread.start()
        self._jobs.put(job)

    def close(self) -> None:
        for _ in self._threads:
            self._jobs.put(None)
        deadline = time.monotonic() + _CLOSE_TIMEOUT_SECONDS
        for thread in self._threads:
            thread.join(timeout=max(0.0, deadline - time.monotonic()))

    def _run_lane(self) -> None:
        with self._open_lane() as (processor, registry):
            # Kept between jobs, since it learns the batch size that the handlers allow.
            batch_queue: BatchQueue | None = None
            while job := self._jobs.get():
                if batch_queue is not None and not job.is_requeued:
                    batch_queue.drop_records()
                    batch_queue.records, job.source.queue = job.source.queue.records, batch_queue
                batch_queue = job.source.queue
                registry.calls = {id(job.call.record.event): job.call} if job.call else {}
                try:
                    while batch_queue.records and not job.cancelled.is_set():
                        if result := processor.process_batch(job.source):
                            job.parked_aggregates.update(parked.record.aggregate for parked in result.parked)
                except BaseException as error:
                    if isinstance(error, RETRIED_ERRORS) and not self.is_draining:
                        # The server may be at its connection limit, while another lane has a connection and is idle.
                        batch_queue, job.is_requeued = None, True
                        self._jobs.put(job)
                        wait_before_retry(error, job.cancelled)
                        continue
                    job.error = error
                    processor.disconnect()  # an abandoned handler may still hold the connection
                job.on_done(job)
