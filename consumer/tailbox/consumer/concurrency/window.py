"""The records of one source that have been admitted and are not yet below its stored watermark."""

import threading
from collections import deque

from tailbox.codec.records import Aggregate, Record
from tailbox.consumer.concurrency.detached_call import DetachedCall
from tailbox.consumer.concurrency.lanes import LaneSource
from tailbox.consumer.handlers import Handler
from tailbox.consumer.sources.source import Source
from tailbox.storage.consumers import Fence


class Chain:
    """The unfinished records of one aggregate. At most one of them is being called at any time."""

    def __init__(self, window: Window, aggregate: Aggregate) -> None:
        self.window = window
        self.aggregate = aggregate
        self.waiting: deque[tuple[Record, Handler | None]] = deque()  # no handler: it needs no call
        self.uncommitted_count = 0  # of its records that wait in `window.commit_source`
        self.version: int | None = None  # the highest that its admitted records will reach
        self.ready_at = 0.0  # when it was last queued for a call
        self.is_busy = False
        self.is_blocked = False  # one of its records is parked, or about to be, so the later ones need no call
        self.call_awaiting_commit: DetachedCall | None = (
            None  # needs a transaction once the earlier records are committed
        )


class Window:
    """Covers the admitted records of the source's queue. It is replaced when that queue is dropped."""

    def __init__(self, source: Source, fence: Fence, max_batch_size: int, server_start_time: str) -> None:
        self.source = source
        self.generation = source.queue.generation
        self.server_start_time = server_start_time
        self.chains: dict[Aggregate, Chain] = {}
        self.returned: list[tuple[Record, DetachedCall | None]] = []  # ready to commit, in order per aggregate
        self.commit_source = LaneSource(source, fence, max_batch_size)
        self.calls: dict[int, DetachedCall] = {}  # for the records in `commit_source`, by the id() of the event
        self.finished: set[int] = set()  # the id() of each record whose outcome is committed
        self.cancelled = threading.Event()
        self.error: BaseException | None = None  # of a lane
        self.stepped_at = self.watermark_stored_at = 0.0
