"""Reading Kafka records outside any consumer group."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from datetime import datetime
from uuid import UUID

import confluent_kafka
from confluent_kafka import KafkaError, KafkaException, Message, TopicPartition

from tailbox.clients.kafka import Brokers
from tailbox.errors import Unreachable

# Topic, partition, first offset, and the offset after the last.
type Span = tuple[str, int, int, int]

_READ_TIMEOUT_SECONDS = 15.0
# A consumer's own setting may be below the default session timeout, which the client refuses. Readers join no group.
_MAX_POLL_INTERVAL_MS = 86_400_000
_BATCH_RECORDS = 2000
_BATCH_BYTES = 2 * 2**20
# librdkafka decompresses a whole fetch before it applies its queue limit, and payloads can compress 1000 to 1.
# A broker returns the first record batch even if that is larger.
_FETCH_BYTES = 32 * 1024


def create_reader(brokers: Brokers, prefix: str, group: str | None = None) -> confluent_kafka.Consumer:
    """A client that is assigned its partitions explicitly, and commits nothing. Its group matters only for ACLs."""
    required = {
        "group.id": group or f"{prefix}.tailbox-cli",
        "enable.auto.commit": False,
        "enable.partition.eof": True,
        "auto.offset.reset": "earliest",
        "fetch.max.bytes": _FETCH_BYTES,
        "message.max.bytes": _FETCH_BYTES,  # limits only producers, but must not exceed fetch.max.bytes
        "queued.max.messages.kbytes": 8192,
        "max.poll.interval.ms": _MAX_POLL_INTERVAL_MS,
    }
    tuning = {"fetch.queue.backoff.ms": 5, "fetch.wait.max.ms": 100}
    return brokers.create_client(confluent_kafka.Consumer, tuning, required)


def scan_records(
    brokers: Brokers, prefix: str, spans: list[Span], *, group: str | None = None
) -> Iterator[list[Message]]:
    """The records in `spans`, in batches of bounded size."""
    end_offsets = {(topic, partition): end for topic, partition, start, end in spans if start < end}
    if not end_offsets:
        return
    with closing(create_reader(brokers, prefix, group)) as client:
        client.assign([TopicPartition(topic, number, start) for topic, number, start, end in spans if start < end])
        batch: list[Message] = []
        batch_bytes = 0
        while end_offsets:
            if (message := client.poll(_READ_TIMEOUT_SECONDS)) is None:
                raise Unreachable("Kafka stopped sending records. Check that the brokers are up, and run this again.")
            key, error = (message.topic() or "", message.partition() or 0), message.error()
            if error is not None and error.code() != KafkaError._PARTITION_EOF:
                raise brokers.translate_error(KafkaException(error))
            if key not in end_offsets:
                continue
            if error is None:
                batch.append(message)
                batch_bytes += len(message)
            if error is not None or (message.offset() or 0) + 1 >= end_offsets[key]:
                del end_offsets[key]
                client.pause([TopicPartition(*key)])
            if len(batch) >= _BATCH_RECORDS or batch_bytes >= _BATCH_BYTES or not end_offsets:
                yield batch
                batch, batch_bytes = [], 0


def get_header(message: Message, name: str) -> bytes | None:
    try:
        value = dict(message.headers() or ()).get(name)
    except UnicodeError, SystemError:
        return None
    return value if isinstance(value, bytes) else None


def get_creation_time(message: Message) -> float | None:
    """The created_at header as a Unix time, if the record has a valid one."""
    try:
        return datetime.fromisoformat((get_header(message, "created_at") or b"").decode()).timestamp()
    except ValueError, OverflowError:
        return None


def read_last_event_ids(
    brokers: Brokers, prefix: str, watermarks: Mapping[str, Sequence[tuple[int, int]]], *, group: str | None = None
) -> dict[tuple[str, int], UUID]:
    """The id in the record just below each partition's high watermark, where there is such a record."""
    spans = [
        (topic, number, max(low, high - 1), high)
        for topic, by_partition in watermarks.items()
        for number, (low, high) in enumerate(by_partition)
    ]
    event_ids = {}
    for messages in scan_records(brokers, prefix, spans, group=group):
        for message in messages:
            topic, number = message.topic() or "", message.partition() or 0
            if message.offset() == watermarks[topic][number][1] - 1:
                with suppress(ValueError):
                    event_ids[topic, number] = UUID((get_header(message, "id") or b"").decode())
    return event_ids
