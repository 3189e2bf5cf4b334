"""The Kafka side of a running consumer: group membership, seeking, and filling the queue."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import confluent_kafka
from confluent_kafka import OFFSET_END, KafkaError, KafkaException, Message, TopicPartition

from tailbox.clients.kafka import Brokers
from tailbox.codec.records import MAX_PAYLOAD_BYTES, Record, RecordFormat
from tailbox.consumer.batch.bisection import BatchQueue
from tailbox.consumer.kafka_records import build_records
from tailbox.consumer.sources.kafka import Checkpoint, PartitionKey
from tailbox.errors import SetupError, TailboxError, Unreachable
from tailbox.event import Event

log = logging.getLogger("tailbox")

# Few enough that the client's objects are created, read and freed within the processor's cache.
_CHUNK_SIZE = 250
_MIN_READ_AHEAD_SIZE = 50
_MAX_POLL_INTERVAL_SECONDS = 1.0
_TOPIC_CONFIG_TTL_SECONDS = 10.0

_TUNING = frozendict(
    {
        "topic.metadata.refresh.interval.ms": 2000,  # notices a new topic; the default is five minutes
        "fetch.wait.max.ms": 200,  # a seek waits for the fetch in flight
        "fetch.queue.backoff.ms": 10,  # the default idles for a second each time the queue fills
        "fetch.error.backoff.ms": 100,
        "queued.min.messages": 30_000,
        "queued.max.messages.kbytes": 16_384,
        # The client decompresses a whole response at once, and LZ4 expands up to 255 times.
        "fetch.max.bytes": 2**18,
        "max.partition.fetch.bytes": 2**18,
        "message.max.bytes": 2**18,  # must not exceed fetch.max.bytes; larger records are still read
        "auto.commit.interval.ms": 2000,
    }
)
_CLASSIC_GROUP_TUNING = frozendict(
    {
        # Short, because a member that is wrongly considered dead cannot do harm: its compare-and-set fails.
        "session.timeout.ms": 6000,
        "heartbeat.interval.ms": 500,
    }
)
_REQUIRED = frozendict(
    {
        "auto.offset.reset": "error",
        "enable.auto.commit": True,
        "enable.auto.offset.store": False,
        "enable.partition.eof": True,
        "isolation.level": "read_committed",
        "allow.auto.create.topics": False,
    }
)


class KafkaReader:
    """After a rebalance or a `reset`, whatever is read is dropped until `seek` is called."""

    def __init__(
        self,
        brokers: Brokers,
        group: str,
        topics: list[str],
        handler_timeout: float,
        queue: BatchQueue,
        record_format: RecordFormat | None,
        client_id: str,
        is_compacted: Callable[[str], bool],
    ) -> None:
        self._is_compacted = is_compacted
        self._record_format = record_format
        tuning: dict[str, Any] = {**_TUNING, "max.poll.interval.ms": int(max(300, 4 * handler_timeout) * 1000)}
        tuning["client.id"] = client_id
        if "message.max.bytes" in brokers.config:
            tuning["fetch.max.bytes"] = max(tuning["fetch.max.bytes"], int(brokers.config["message.max.bytes"]))
        required: dict[str, Any] = {**_REQUIRED, "group.id": group}
        if brokers.config.get("group.protocol", "classic") == "classic":
            tuning |= _CLASSIC_GROUP_TUNING
            required["partition.assignment.strategy"] = "cooperative-sticky"
        self._client = brokers.create_client(confluent_kafka.Consumer, tuning, required)
        self._translate_error = brokers.translate_error
        self._queue = queue
        queue.record_bytes = MAX_PAYLOAD_BYTES  # until records have been seen
        self.assigned: set[PartitionKey] = set()
        self.has_joined = False
        self.is_positioned = False
        self.ends: dict[PartitionKey, int] = {}  # of partitions that end with offsets that hold no record
        self._polled_at = 0.0
        self._fatal_error: TailboxError | None = None  # raised by `read`, so that it cannot pass for a batch's failure
        self._next_offsets: dict[Any, int] = {}
        self._unconfirmed_jumps: set[tuple[PartitionKey, int, int]] = set()
        self._topics_with_holes: dict[str, float] = {}  # when each was last seen not to be compacted
        self._checkpoints: dict[PartitionKey, Checkpoint] = {}  # of partitions that are reread up to their offset
        self.gap: tuple[PartitionKey, str] | None = None  # found in the records; the worker stores it
        self._client.subscribe(topics, on_assign=self._on_assign, on_revoke=self._on_revoke, on_lost=self._on_revoke)

    def _on_assign(self, client: confluent_kafka.Consumer, partitions: list[TopicPartition]) -> None:
        client.incremental_assign([TopicPartition(p.topic, p.partition, OFFSET_END) for p in partitions])
        self.has_joined = True
        self.assigned |= {(p.topic, p.partition) for p in partitions}
        self.reset()

    def _on_revoke(self, _: confluent_kafka.Consumer, partitions: list[TopicPartition]) -> None:
        self.assigned -= {(p.topic, p.partition) for p in partitions}
        self.reset()

    def reset(self) -> None:
        self.is_positioned = False
        self.ends = {}
        self._queue.drop_records()

    def seek(self, offsets: dict[PartitionKey, int], checkpoints: dict[PartitionKey, Checkpoint]) -> None:
        """A partition with a checkpoint is read from there, to verify that Kafka still has the same record."""
        self._checkpoints = {key: checkpoint for key, checkpoint in checkpoints.items() if key in self.assigned}
        try:
            for topic, partition in self.assigned:
                if (topic, partition) not in offsets:
                    raise Unreachable(f"Kafka has no metadata for {topic} partition {partition} yet.")
                checkpoint = checkpoints.get((topic, partition))
                offset = checkpoint.offset if checkpoint else offsets[topic, partition]
                self._client.seek(TopicPartition(topic, partition, offset))
        except KafkaException as error:
            raise Unreachable(f"Cannot seek yet: {error.args[0].str()}.") from None
        self._next_offsets = dict(offsets)
        self.is_positioned = True

    def read(self, timeout_seconds: float) -> None:
        """Fill the queue up to a batch with whatever has arrived. Waits only for a first record."""
        if self._fatal_error:
            raise self._fatal_error
        queue = self._queue
        if len(queue.records) < queue.batch_size or time.monotonic() - self._polled_at > _MAX_POLL_INTERVAL_SECONDS:
            self._fill(lambda: queue.batch_size, 0 if queue.records else timeout_seconds)

    def read_ahead(self) -> None:
        """Read half of the next batch. A batch waits for the server twice: for its claims and for its writes."""
        queue, record_count = self._queue, len(self._queue.records)
        if _MIN_READ_AHEAD_SIZE < record_count < 2 * queue.batch_size:
            self._fill(lambda: min(record_count + queue.batch_size // 2 + 1, 2 * queue.batch_size), 0)

    def _fill(self, get_target_count: Callable[[], int], timeout_seconds: float) -> None:
        self._polled_at = time.monotonic()
        messages = [] if (first := self._client.poll(timeout_seconds)) is None else [first]
        while messages:
            self._enqueue(messages)
            missing_count = get_target_count() - len(self._queue.records) if self.is_positioned else 0
            messages = self._client.consume(min(missing_count, _CHUNK_SIZE), 0) if missing_count > 0 else []

    def _enqueue(self, messages: list[Message]) -> None:
        if notices := list(filter(Message.error, messages)):
            messages = [message for message in messages if message.error() is None]
        if self.is_positioned and messages:
            records: list[Any] = build_records(messages, self._record_format)
            if self._checkpoints:
                records = self._drop_reread_records(records)
            next_offsets = self._next_offsets
            for record in records:
                key = record.topic, record.partition
                if record.offset != next_offsets.get(key) and not self._accept_jump(key, record.offset):
                    break
                next_offsets[key] = record.offset + 1
            else:
                self._queue.records += records
            average_bytes = sum(map(len, messages)) // len(messages)
            self._queue.record_bytes = max(1, average_bytes, self._queue.record_bytes // 2)
        for notice in notices:
            self._handle_notice(notice)

    def _stop_at_gap(self, key: PartitionKey, reason: str) -> None:
        self.gap = key, reason
        self.reset()

    def _drop_reread_records(self, records: list[Any]) -> list[Record]:
        new_records = []
        for record in records:
            key = record.topic, record.partition
            if (checkpoint := self._checkpoints.get(key)) is None or record.offset >= self._next_offsets[key]:
                self._checkpoints.pop(key, None)
                new_records.append(record)
                continue
            event = record.event
            if record.offset == checkpoint.offset and isinstance(event, Event) and event.id != checkpoint.event_id:
                reason = f"{key[0]} partition {key[1]} was truncated, and offset {record.offset} has another record now"
                self._stop_at_gap(key, reason)
                return []
            if record.offset + 1 == self._next_offsets[key]:
                del self._checkpoints[key]
        return new_records

    def _accept_jump(self, key: PartitionKey, offset: int) -> bool:
        """Transaction markers leave holes in the offsets, but so would compaction, or a client that skipped records.

        A hole is accepted once it is seen again after a seek, and from then on for the whole topic unless that is
        compacted.
        """
        jump = key, self._next_offsets.get(key, -1), offset
        if jump in self._unconfirmed_jumps or key[0] in self._topics_with_holes:
            return self._accept_hole(key, jump[1], offset)
        log.info("Offset %d of %s partition %d did not come next; reading again from there", jump[1], *key)
        self._unconfirmed_jumps.add(jump)
        self.reset()
        return False

    def _accept_hole(self, key: PartitionKey, first_offset: int, end_offset: int) -> bool:
        topic, partition = key
        if time.monotonic() - self._topics_with_holes.get(topic, -math.inf) > _TOPIC_CONFIG_TTL_SECONDS:
            try:
                is_compacted = self._is_compacted(topic)
            except Unreachable as error:
                log.warning("%s", error)  # not raised, since a batch that reads ahead would take it for its own
                self.reset()
                return False
            if is_compacted:
                hole = f"offsets {first_offset} to {end_offset - 1} of {topic} partition {partition}"
                self._stop_at_gap(key, f"{hole} were compacted away before they were read")
                return False
            self._topics_with_holes[topic] = time.monotonic()
        return True

    def _handle_notice(self, message: Message) -> None:
        error = message.error()
        assert error is not None
        if error.code() == KafkaError._PARTITION_EOF:
            key, end = (message.topic() or "", message.partition() or 0), message.offset() or 0
            if self.is_positioned and end > self._next_offsets.get(key, end) and self._accept_jump(key, end):
                self.ends[key] = end
        elif error.fatal() or error.code() == KafkaError._FATAL:
            self._fatal_error = SetupError(f"Kafka's client has stopped with a fatal error: {error.str()}.")
        elif "AUTHORIZATION_FAILED" in error.name():
            self._fatal_error = self._translate_error(KafkaException(error))
        elif self.is_positioned and "log truncation detected" in error.str():
            # The text is the only sign: with auto.offset.reset=error, librdkafka gives it the code of any reset.
            key = message.topic() or "", message.partition() or 0
            self._stop_at_gap(key, f"{key[0]} partition {key[1]} was truncated after a change of leader")
        elif error.code() != KafkaError.UNKNOWN_TOPIC_OR_PART:
            # The client may skip what it could not read. Seeking to the stored offset skips nothing.
            log.warning("Kafka: %s", error.str())
            self.reset()

    def store_group_offsets(self, offsets: dict[PartitionKey, int]) -> None:
        """The group's offsets are for lag tools, and are never read back."""
        if offsets:
            with suppress(KafkaException):
                self._client.store_offsets(offsets=[TopicPartition(*key, offset) for key, offset in offsets.items()])

    def close(self) -> None:
        self._client.close()
