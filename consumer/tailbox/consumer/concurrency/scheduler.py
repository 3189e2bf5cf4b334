"""Deciding which record runs next, and where: as a detached call, or in a lane's transaction from its start."""

import functools
import math
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from tailbox.codec.records import Aggregate, Record
from tailbox.consumer.batch.plan import BatchPlan
from tailbox.consumer.concurrency.call_runners import CallRunners
from tailbox.consumer.concurrency.detached_call import DetachedCall
from tailbox.consumer.concurrency.lanes import LaneFactory, LaneJob, LanePool, LaneSource
from tailbox.consumer.concurrency.window import Chain, Window
from tailbox.consumer.config import ConsumerConfig
from tailbox.consumer.handlers import Handler
from tailbox.consumer.orm.session import Session
from tailbox.consumer.registry import Registry
from tailbox.consumer.tx import DetachedTx

# A handler that usually needs the database this soon gains nothing from starting detached, and loses batching.
_EARLY_ATTACH_SECONDS = 0.005
_MIN_EARLY_ATTACH_COUNT = 16
# The events of a lane's batch commit together, so this bounds how long a finished one waits in the usual case.
_LANE_BATCH_SECONDS = 0.25


class Scheduler:
    """Called from the worker's thread, the handlers' threads, the event loop and the lanes. One lock guards it all."""

    def __init__(
        self,
        config: ConsumerConfig,
        registry: Registry,
        session: Session,
        open_lane: LaneFactory,
        on_hang: Callable[[], None],
    ) -> None:
        self._config = config
        self._registry = registry
        self._session = session
        self._on_hang = on_hang
        self._runners = CallRunners(session.event_loop, self._handle_return)
        self._lanes = LanePool(open_lane)
        self._lock = threading.Lock()
        self._free_slot_count = config.concurrency
        self._busy_lane_count = 0
        self._ready: deque[Chain] = deque()  # their next record starts detached
        self._ready_for_lane: deque[Chain] = deque()  # their next record starts in a transaction
        self._attaching: deque[DetachedCall] = deque()  # they wait for a lane
        self._chains: dict[DetachedCall, Chain] = {}  # of each call that holds a slot
        self._timed_calls: dict[DetachedCall, None] = {}  # those that have not asked for a transaction, oldest first
        self._hung_calls: set[DetachedCall] = set()
        self._lane_handlers: set[Handler] = set()
        self._call_counts: Counter[Handler] = Counter()
        self._early_attach_counts: Counter[Handler] = Counter()
        self._lane_seconds_per_record = _LANE_BATCH_SECONDS
        self.is_draining = False  # no further call is started

    @property
    def is_idle(self) -> bool:
        return self._free_slot_count == self._config.concurrency

    def start_draining(self) -> None:
        self.is_draining = self._lanes.is_draining = True

    def close(self) -> None:
        self._runners.close()
        self._lanes.close()

    @contextmanager
    def _updating(self) -> Iterator[None]:
        """Change the state under the lock, and then start whatever can start."""
        with self._lock:
            yield
            calls = self._dispatch()
        if calls:
            self._runners.start_calls(calls)

    def admit(self, window: Window, plan: BatchPlan) -> None:
        runnable = set(plan.runnable)
        versioned = runnable.union(plan.ignored) if self._config.versions else ()
        with self._updating():
            for index, record in enumerate(plan.records):
                aggregate = record.aggregate
                if (chain := window.chains.get(aggregate)) is None:
                    chain = window.chains[aggregate] = Chain(window, aggregate)
                if index in versioned and (version := record.event.version) is not None:
                    chain.version = version if chain.version is None else max(version, chain.version)
                chain.waiting.append((record, plan.handlers[index] if index in runnable else None))
                self._advance(chain)

    def get_admitted_versions(self, window: Window) -> dict[Aggregate, int]:
        with self._lock:
            return {aggregate: chain.version for aggregate, chain in window.chains.items() if chain.version is not None}

    def take_returned(self, window: Window) -> list[tuple[Record, DetachedCall | None]]:
        with self._lock:
            returned, window.returned = window.returned, []
        return returned

    def record_commit(self, window: Window, records: Iterable[Record], parked_records: Iterable[Record]) -> None:
        """These records from `take_returned` are finished."""
        with self._updating():
            for record in parked_records:
                window.chains[record.aggregate].is_blocked = True
            for record in records:
                window.finished.add(id(record))
                chain = window.chains[record.aggregate]
                chain.uncommitted_count -= 1
                if chain.uncommitted_count:
                    continue
                if chain.call_awaiting_commit is not None:
                    self._attaching.append(chain.call_awaiting_commit)
                    chain.call_awaiting_commit = None
                self._advance(chain)

    def skip_event_type(self, windows: Iterable[Window], event_type: str) -> None:
        """Its circuit has opened, so the records that still wait need no call."""
        with self._updating():
            for chain in [chain for window in windows for chain in window.chains.values()]:
                chain.waiting = deque(
                    (record, handler if handler and record.event.type != event_type else None)
                    for record, handler in chain.waiting
                )

    def cancel(self, window: Window) -> None:
        """Nothing more of this window is started or committed, apart from a batch that began in a lane."""
        with self._updating():
            window.cancelled.set()
            for call, chain in list(self._chains.items()):
                if chain.window is not window:
                    continue
                call.abandon()  # if it has a transaction, that rolls back, since the next owner needs its claim
                if call in self._attaching or chain.call_awaiting_commit is call:
                    self._attaching = deque(other for other in self._attaching if other is not call)
                    self._release_slot(call).call_awaiting_commit = None

    def expire_calls(self) -> None:
        """Fail the detached calls that are past their deadline. A lane's watchdog covers the attached ones."""
        timeout_seconds = self._config.handler_timeout
        with self._updating():
            while (
                call := next(iter(self._timed_calls), None)
            ) and time.monotonic() - call.started_at > timeout_seconds:
                call.abandon(TimeoutError(f"the handler passed its deadline of {timeout_seconds:g} s"))
                call.seconds = timeout_seconds
                self._hung_calls.add(call)
                self._finish_detached(call)
        # Each has lost its slot but keeps its thread or task, so their number must be bounded.
        if len(self._hung_calls) > 2 * self._config.concurrency:
            self._on_hang()

    def _advance(self, chain: Chain) -> None:
        """Pass on the records that need no call, and queue the chain for its next call."""
        window = chain.window
        if chain.is_busy or window.cancelled.is_set():
            return
        while chain.waiting:
            record, handler = chain.waiting[0]
            if handler is None or chain.is_blocked:
                chain.waiting.popleft()
                chain.uncommitted_count += 1
                window.returned.append((record, None))
                continue
            chain.ready_at = time.monotonic()
            if not self._needs_lane(handler):
                self._ready.append(chain)
                chain.is_busy = True
            elif not chain.uncommitted_count:
                self._ready_for_lane.append(chain)
                chain.is_busy = True
            return
        if not chain.uncommitted_count:
            del window.chains[chain.aggregate]

    def _needs_lane(self, handler: Handler) -> bool:
        # Django's connection belongs to a thread, and is used without the tx.
        return handler.takes_batch or handler in self._lane_handlers or self._config.orm == "django"

    def _dispatch(self) -> list[DetachedCall]:
        """The three queues compete for slots and lanes. The oldest entry goes first, so that none of them starves."""
        calls: list[DetachedCall] = []
        while True:
            idle_lane_count = self._config.max_connections - self._busy_lane_count
            can_start = self._free_slot_count and not self.is_draining
            can_start_batch = can_start and idle_lane_count and self._ready_for_lane
            batch_ready_at = self._ready_for_lane[0].ready_at if can_start_batch else math.inf
            if idle_lane_count and self._attaching and self._attaching[0].started_at <= batch_ready_at:
                call = self._attaching.popleft()
                self._submit_job([self._chains[call]], [call.record], call)
            elif can_start and self._ready and self._ready[0].ready_at <= batch_ready_at:
                if new_call := self._create_call(self._ready.popleft()):
                    calls.append(new_call)
            elif can_start_batch:
                self._start_lane_batch(min(self._free_slot_count, idle_lane_count))
            else:
                return calls

    def _create_call(self, chain: Chain) -> DetachedCall | None:
        record, handler = chain.waiting[0]
        if handler is None or chain.is_blocked or self._needs_lane(handler) or chain.window.cancelled.is_set():
            chain.is_busy = False
            self._advance(chain)
            return None
        chain.waiting.popleft()
        call = DetachedCall(record, handler, self._session, self._create_tx, self._handle_transaction_request)
        self._chains[call], self._timed_calls[call] = chain, None
        self._free_slot_count -= 1
        self._call_counts[handler] += 1
        return call

    def _create_tx(self, call: DetachedCall) -> DetachedTx:
        return DetachedTx(call, self._config.name, self._registry.effects)

    def _start_lane_batch(self, idle_lane_count: int) -> None:
        """Take a share of the ready aggregates, with as many records as fit in the time of a batch."""
        record_limit = max(1, min(self._config.batch_size, int(_LANE_BATCH_SECONDS / self._lane_seconds_per_record)))
        chain_limit = min(record_limit, math.ceil(len(self._ready_for_lane) / idle_lane_count))
        window, records = self._ready_for_lane[0].window, []
        chains: list[Chain] = []
        while self._ready_for_lane and len(chains) < chain_limit and self._ready_for_lane[0].window is window:
            chains.append(self._ready_for_lane.popleft())
        if window.cancelled.is_set():
            return
        for chain in chains:
            for _ in range(min(len(chain.waiting), record_limit // len(chains))):
                handler = chain.waiting[0][1]
                if handler is not None and not self._needs_lane(handler):
                    break
                records.append(chain.waiting.popleft()[0])
        self._free_slot_count -= 1
        self._submit_job(chains, records, None)

    def _submit_job(self, chains: list[Chain], records: list[Record], call: DetachedCall | None) -> None:
        window = chains[0].window
        source = LaneSource(window.source, window.commit_source.fence, self._config.batch_size)
        source.queue.records = list(records)
        on_done = functools.partial(self._handle_job_done, chains, records, time.monotonic())
        self._lanes.submit(LaneJob(source, window.cancelled, on_done, call), self._busy_lane_count)
        self._busy_lane_count += 1

    def _handle_job_done(self, chains: list[Chain], records: list[Record], started_at: float, job: LaneJob) -> None:
        window = chains[0].window
        with self._updating():
            self._busy_lane_count -= 1
            if job.call is None:
                self._free_slot_count += 1
                seconds_per_record = (time.monotonic() - started_at) / max(1, len(records))
                self._lane_seconds_per_record = (3 * self._lane_seconds_per_record + seconds_per_record) / 4
            else:
                self._release_slot(job.call)
                if job.call.is_interrupted and not job.call.has_returned:
                    self._hung_calls.add(job.call)
                job.call.abandon()  # it still waits if its event turned out to be a duplicate or blocked
            if job.error is not None:
                window.error = job.error
            elif not window.cancelled.is_set():
                window.finished.update(map(id, records))
                for chain in chains:
                    chain.is_busy = False
                    chain.is_blocked |= chain.aggregate in job.parked_aggregates
                    self._advance(chain)

    def _handle_transaction_request(self, call: DetachedCall) -> None:
        with self._updating():
            if call not in self._timed_calls or self._chains[call].window.cancelled.is_set():
                return  # it has been abandoned
            if time.monotonic() - call.started_at < _EARLY_ATTACH_SECONDS:
                self._early_attach_counts[call.handler] += 1
                if self._early_attach_counts[call.handler] > max(
                    _MIN_EARLY_ATTACH_COUNT, self._call_counts[call.handler] / 2
                ):
                    self._lane_handlers.add(call.handler)
            self._queue_for_transaction(call)

    def _queue_for_transaction(self, call: DetachedCall) -> None:
        del self._timed_calls[call]
        chain = self._chains[call]
        if chain.uncommitted_count:
            chain.call_awaiting_commit = call
        else:
            self._attaching.append(call)

    def _handle_return(self, call: DetachedCall) -> None:
        call.finish()
        with self._updating():
            self._hung_calls.discard(call)
            if call not in self._timed_calls:
                return  # a lane has it, or it has expired
            if call.has_orm_session and call.error is None:
                self._queue_for_transaction(call)  # a flush cannot be repeated after a rollback, as a queued write can
            else:
                self._finish_detached(call)

    def _release_slot(self, call: DetachedCall) -> Chain:
        self._timed_calls.pop(call, None)
        self._free_slot_count += 1
        return self._chains.pop(call)

    def _finish_detached(self, call: DetachedCall) -> None:
        chain = self._release_slot(call)
        chain.is_busy = False
        if call.needs_own_transaction:
            self._lane_handlers.add(call.handler)
            chain.waiting.appendleft((call.record, call.handler))
        else:
            chain.uncommitted_count += 1
            chain.is_blocked |= call.error is not None
            chain.window.returned.append((call.record, call))
        self._advance(chain)
