"""Live records as a source. Their offsets are in PostgreSQL, and move by compare-and-set with the handlers' writes."""

from collections.abc import Callable, Iterable
from itertools import takewhile
from operator import attrgetter
from typing import NamedTuple, NoReturn, override
from uuid import UUID

from tailbox.clients.kafka import Brokers
from tailbox.codec.records import Record
from tailbox.consumer.batch.result import BatchResult
from tailbox.consumer.config import ConsumerConfig
from tailbox.consumer.crash_detector import (
    CRASHES_BEFORE_ISOLATION,
    MAX_SEARCHED_COUNT,
    SEARCH_BATCH_SIZE,
    isolate_after_crashes,
)
from tailbox.consumer.sources.source import Source
from tailbox.consumer.subscribing import Subscriber
from tailbox.errors import GapError
from tailbox.event import Event
from tailbox.storage import consumers, offsets, subscriptions
from tailbox.storage.consumer_connection import ConsumerConnection
from tailbox.storage.consumers import Fence
from tailbox.storage.gaps import PartitionOffsets, TopicOffsets
from tailbox.storage.locks import lock_consumer_shared
from tailbox.storage.offsets import CrashCount, OffsetMove

type PartitionKey = tuple[str, int]

_get_partition_key = attrgetter("topic", "partition")


class Checkpoint(NamedTuple):
    """A record that has been read."""

    offset: int
    event_id: UUID


class KafkaSource(Source):
    """A partition's stored offset is its low watermark: records above it may be finished, and then have claims."""

    def __init__(self, config: ConsumerConfig, topics: list[str], brokers: Brokers, subscriber: Subscriber) -> None:
        super().__init__(config.batch_size)
        self._subscriber = subscriber
        self._config = config
        self._topics = topics
        self._brokers = brokers
        self.read_ahead: Callable[[], None] = lambda: None
        self.layout: dict[str, tuple[str, int]] = {}  # each topic's id and partition count
        self._stored: dict[PartitionKey, PartitionOffsets] = {}
        self._read_until: dict[PartitionKey, int] = {}  # the offset after the last record of any committed batch
        self._moves: dict[PartitionKey, OffsetMove] = {}  # of the batch in flight
        self._batch_ends: dict[PartitionKey, int] = {}
        self._search_until: dict[PartitionKey, int] = {}  # after crashes, batches are small up to these offsets
        self._proven: set[PartitionKey] = set()  # this process has committed a batch of these
        # The offset at which this process last raised a crash count, and the count before that.
        self._raised_counts: dict[PartitionKey, tuple[int, int]] = {}

    def read_offsets(self, db: ConsumerConnection) -> list[TopicOffsets]:
        """Compare the stored offsets with Kafka's. At a gap, store it and raise GapError."""
        topics = offsets.read_consumer_offsets(db, self._brokers, self._topics)
        if not any(topic.gap or topic.has_new_partitions for topic in topics):
            return topics
        # Again under the lock, since `repartition` or `recover` may be between changing Kafka and changing the offsets.
        with db.connection.transaction():
            lock_consumer_shared(db.connection, db.consumer)
            gaps = list(filter(None, (self._store_gap_or_new_partitions(db, name) for name in self._topics)))
        if gaps:
            self._raise_gap(gaps[0])
        return offsets.read_consumer_offsets(db, self._brokers, self._topics)

    def _store_gap_or_new_partitions(self, db: ConsumerConnection, name: str) -> str | None:
        (topic,) = offsets.read_consumer_offsets(db, self._brokers, [name])
        gap = topic.gap
        if not gap and topic.topic and topic.has_new_partitions:
            if not topic.partitions:
                gap = self._subscriber.find_growth_gap(topic.topic, topic.watermarks)
            if not gap:
                offsets.add_offsets(db, topic.topic, [0] * topic.topic.partitions)
                (topic,) = offsets.read_consumer_offsets(db, self._brokers, [name])
                gap = topic.gap
        if gap:
            subscriptions.store_gap(db, name, gap)
        return gap

    def stop_at_gap(self, db: ConsumerConnection, key: PartitionKey, reason: str) -> NoReturn:
        """Store a gap that the reader found, unless the partition's offset has changed since."""
        moves = [self._build_move(key, self._stored[key].next_offset)] if key in self._stored else []
        with db.connection.transaction():
            fence = offsets.build_move_fence(db.consumer, moves) if moves else Fence()
            consumers.begin_batch(db, self._config.handler_timeout, fence, serialize=False)
            subscriptions.store_gap(db, key[0], reason)
            consumers.release_commit_guard(db)
        self._raise_gap(reason)

    def _raise_gap(self, reason: str) -> NoReturn:
        name = self._config.name
        raise GapError(
            f"Consumer {name!r} stops, because {reason}. Run `tailbox recover --consumer {name}`, then start it again."
        )

    def load_offsets(self, db: ConsumerConnection) -> dict[PartitionKey, int]:
        """Return the offsets to read from. The queue must be empty."""
        topics = [(t.topic, t.partitions) for t in self.read_offsets(db) if t.topic]
        self.layout = {topic.name: (topic.id, topic.partitions) for topic, _ in topics}
        self._stored = {(topic.name, p.number): p for topic, partitions in topics for p in partitions}
        self._read_until = {}
        for key, (offset, crash_count) in self._raised_counts.items():
            if key in self._stored and self._stored[key].next_offset == offset:
                self._stored[key].crash_count = crash_count  # this process survived that run
        return self.get_offsets(self._stored)

    def get_offsets(self, keys: Iterable[PartitionKey]) -> dict[PartitionKey, int]:
        return {key: self._stored[key].next_offset for key in keys if key in self._stored}

    def get_checkpoints(self) -> dict[PartitionKey, Checkpoint]:
        """Return the last record read of each partition, if Kafka should still have it. Call `load_offsets` first."""
        return {
            key: Checkpoint(stored.last_offset, stored.last_event_id)
            for key, stored in self._stored.items()
            if stored.last_event_id and stored.last_offset is not None
            if stored.low <= stored.last_offset < stored.next_offset
        }

    def has_layout_changed(self) -> bool:
        topics = self._brokers.describe_topics(self._topics).values()
        return {topic.name: (topic.id, topic.partitions) for topic in topics} != self.layout

    def _build_move(self, key: PartitionKey, next_offset: int, last_record: Record | None = None) -> OffsetMove:
        move = self.layout[key[0]][0], key[1], self._stored[key].next_offset, next_offset
        if last_record is None or not isinstance(event := last_record.event, Event):
            return OffsetMove(*move)
        return OffsetMove(*move, event.created_at, last_record.offset, str(event.id))

    @override
    def build_read_fence(self) -> Fence:
        moves = [self._build_move(key, stored.next_offset) for key, stored in self._stored.items()]
        return offsets.build_read_fence(self._config.name, moves) if moves else Fence()

    @override
    def build_fence(self, records: list[Record]) -> Fence:
        """Move each partition as if the whole batch will finish. `store_progress` corrects that if it does not."""
        self._moves = {}
        for key, last_record in dict(zip(map(_get_partition_key, records), records, strict=True)).items():
            next_offset = (last_record.offset or 0) + 1
            if (read_until := self._read_until.get(key, 0)) > next_offset:
                # An earlier batch got further, and whatever it left pending is in this batch or still in the queue.
                queued = (r.offset or 0 for r in self.queue.records[len(records) :] if _get_partition_key(r) == key)
                next_offset = min(read_until, next(queued, read_until))
            self._moves[key] = self._build_move(key, next_offset, last_record)
        self._batch_ends = {key: move.next_offset for key, move in self._moves.items()}
        return offsets.build_move_fence(self._config.name, list(self._moves.values()))

    @override
    def prefetch(self) -> None:
        self.read_ahead()

    @override
    def store_progress(self, db: ConsumerConnection, result: BatchResult) -> None:
        if result.pending:
            first_pending: dict[PartitionKey, int] = {}
            for index in result.pending:
                first_pending.setdefault(_get_partition_key(result.records[index]), result.records[index].offset or 0)
            corrections = []
            for key, offset in first_pending.items():
                optimistic, created_at = self._moves[key], self._stored[key].last_created_at
                corrections.append(OffsetMove(optimistic.topic_id, key[1], optimistic.next_offset, offset, created_at))
                self._moves[key] = corrections[-1]
            offsets.move_offsets(db, corrections)
        super().store_progress(db, result)

    @override
    def record_commit(self, result: BatchResult) -> None:
        self._apply_moves(self._moves)
        self._proven.update(self._moves)
        for key, end in self._batch_ends.items():
            self._read_until[key] = max(end, self._read_until.get(key, 0))

    def _apply_moves(self, moves: dict[PartitionKey, OffsetMove]) -> None:
        for key, move in moves.items():
            stored = self._stored[key]
            if move.next_offset != stored.next_offset:
                stored.next_offset, stored.crash_count = move.next_offset, 0
                stored.last_created_at = move.last_created_at or stored.last_created_at

    def _commit_fence(self, db: ConsumerConnection, fence: Fence) -> None:
        with db.connection.transaction():
            consumers.begin_batch(db, self._config.handler_timeout, fence, serialize=False)
            consumers.release_commit_guard(db)

    def send_heartbeat(
        self, db: ConsumerConnection, assigned: Iterable[PartitionKey], ends: dict[PartitionKey, int]
    ) -> None:
        """Show that these partitions have an owner, and raise OffsetConflictError if their offsets have changed.

        `ends` moves an offset past trailing offsets that hold no record, such as transaction markers.
        """
        stored_offsets = self.get_offsets(assigned)
        moves = {key: self._build_move(key, max(offset, ends.get(key, 0))) for key, offset in stored_offsets.items()}
        if moves:
            self._commit_fence(db, offsets.build_move_fence(db.consumer, list(moves.values())))
            self._apply_moves(moves)

    def raise_crash_counts(self, db: ConsumerConnection, assigned: set[PartitionKey]) -> None:
        """Before a process's first batch on a partition, and before each isolated record, commit that a run began."""
        isolated = {
            key
            for key, stored in self._stored.items()
            if stored.crash_count >= CRASHES_BEFORE_ISOLATION
            or max(stored.isolate_until_offset, self._search_until.get(key, 0)) > stored.next_offset
        }
        if not isolated and self._proven >= assigned:
            return
        records = self.queue.records
        last_offsets = {_get_partition_key(record): record.offset or 0 for record in records}
        keys = last_offsets.keys() - self._proven
        if (first_key := _get_partition_key(records[0])) in isolated:
            keys, stored = {first_key}, self._stored[first_key]
            if stored.isolate_until_offset <= stored.next_offset and stored.crash_count <= CRASHES_BEFORE_ISOLATION:
                self._start_search_batch(db, first_key, last_offsets[first_key])
                return
            stored.crash_count = max(stored.crash_count, CRASHES_BEFORE_ISOLATION)
            isolate_after_crashes(self.queue, stored.crash_count)
        elif last_offsets.keys() & isolated:
            unisolated_keys = list(takewhile(lambda key: key not in isolated, map(_get_partition_key, records)))
            keys &= set(unisolated_keys)
            self.queue.limit_next_batch(len(unisolated_keys))
        counts = []
        for key in keys:
            stored, topic_id = self._stored[key], self.layout[key[0]][0]
            self._raised_counts[key] = (stored.next_offset, stored.crash_count)
            counts.append(
                CrashCount(topic_id, key[1], stored.next_offset, stored.crash_count + 1, stored.isolate_until_offset)
            )
        if counts:
            self._commit_fence(db, offsets.build_crash_count_fence(db.consumer, counts))

    def _start_search_batch(self, db: ConsumerConnection, key: PartitionKey, last_offset: int) -> None:
        """Limit the next batch to a few records, and commit that they must run alone if it does not finish."""
        next_offset = self._stored[key].next_offset
        if self._search_until.get(key, 0) <= next_offset:
            self._search_until[key] = min(last_offset + 1, next_offset + MAX_SEARCHED_COUNT)
        records = list(takewhile(lambda r: _get_partition_key(r) == key, self.queue.records[:SEARCH_BATCH_SIZE]))
        self.queue.limit_next_batch(len(records))
        end_offset = (records[-1].offset or 0) + 1
        count = CrashCount(self.layout[key[0]][0], key[1], next_offset, CRASHES_BEFORE_ISOLATION, end_offset)
        self._commit_fence(db, offsets.build_crash_count_fence(db.consumer, [count]))
