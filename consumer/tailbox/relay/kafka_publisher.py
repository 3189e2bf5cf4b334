"""Sending outbox rows to Kafka as the connector would."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import confluent_kafka
from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.cimpl import NewTopic

from tailbox.clients.kafka import TIMEOUT_SECONDS, Brokers
from tailbox.clients.waiting import poll_until
from tailbox.codec.records import HEADER_NAMES, MAX_RECORD_BYTES, RESEND_HEADER, format_topic_name
from tailbox.errors import TailboxError, Unreachable, iter_causes
from tailbox.settings import Settings

PAGE_BYTES = 16 * 2**20
_PAGE_SECONDS = 1  # a slow read must not outlast the lease, which is renewed between pages
_FLUSH_TIMEOUT_SECONDS = 10
_ANY_PARTITION = -1
# Acknowledged records are freed while the server reads, instead of all at once while it is idle.
_POLL_INTERVAL_ROWS = 250
# After a fatal error, the client runs the remaining callbacks with its exception set, and CPython wraps it.
_CLIENT_ERRORS = (KafkaException, SystemError)

_TUNING = frozendict({"compression.type": "lz4", "linger.ms": 5, "batch.size": 2**18})
_REQUIRED = frozendict(
    {
        "acks": "all",
        "enable.idempotence": True,
        "enable.gapless.guarantee": True,  # a record that fails is not overtaken by a later one
        # Idempotence alone is not enough. If a producer's first batch for a partition is refused, as it may
        # be on a new topic, the broker has no sequence to check the second against, and accepts it.
        "max.in.flight.requests.per.connection": 1,
        "partitioner": "murmur2_random",  # Java's, so that a key gets the partition that Connect gives it
        "message.timeout.ms": 0,  # `flush` applies one timeout to all records
        "message.max.bytes": MAX_RECORD_BYTES,
        "delivery.report.only.error": True,
    }
)


class QueuedPage(NamedTuple):
    row_count: int
    last_row: tuple[Any, ...] | None
    is_complete: bool  # False if rows were left unread


class KafkaPublisher:
    """After a failure it discards its producer, and the caller must send again from its last acknowledged row."""

    def __init__(
        self, settings: Settings, build_resend_header: Callable[[tuple[Any, ...]], bytes] | None = None
    ) -> None:
        self._build_resend_header = build_resend_header
        self._topic_prefix = settings.topic_prefix
        self._partition_count = settings.partitions
        self.brokers = Brokers(settings)
        self._producer: confluent_kafka.Producer | None = None
        self._delivery_errors: list[KafkaError] = []
        self._topic_by_aggregate_type: dict[bytes, str] = {}
        self._unknown_aggregate_type: bytes | None = None

    def reset(self) -> None:
        """Discard the producer with its queued records and its cached partition counts."""
        if self._producer is not None:
            # After a fatal error, such as a gap in the sequence, these calls raise it again.
            with suppress(*_CLIENT_ERRORS):
                self._producer.purge(blocking=False)
                self._producer.poll(0)
        self._producer, self._topic_by_aggregate_type, self._unknown_aggregate_type = None, {}, None

    def _get_producer(self) -> confluent_kafka.Producer:
        if self._producer is None:
            errors = self._delivery_errors = []
            required = {**_REQUIRED, "on_delivery": lambda error, _: errors.append(error)}
            self._producer = self.brokers.create_client(confluent_kafka.Producer, _TUNING, required)
        return self._producer

    def queue_rows(self, rows: Iterable[tuple[Any, ...]]) -> QueuedPage:
        """Queue rows that start with ROW_AS_RECORD as bytes, without waiting for Kafka.

        It stops early at PAGE_BYTES, and at an aggregate type whose topic `flush` has to look up first.
        """
        producer = self._get_producer()
        produce, topics, deadline = producer.produce, self._topic_by_aggregate_type, time.monotonic() + _PAGE_SECONDS
        # The client copies the headers, so each row is unpacked into one dict. A list each costs a third more.
        headers: dict[str, Any] = {}
        h0, h1, h2, h3, h4, h5, h6 = HEADER_NAMES
        build_resend_header = self._build_resend_header
        row_count, byte_count, last_row = 0, 0, None
        try:
            for row in rows:
                kind, key, value, headers[h0], headers[h1], headers[h2], headers[h3], headers[h4], headers[h5] = row[:9]
                metadata = headers[h6] = row[9]
                topic = topics.get(kind)
                if topic is None or byte_count > PAGE_BYTES:
                    self._unknown_aggregate_type = None if topic else kind
                    return QueuedPage(row_count, last_row, is_complete=False)
                if build_resend_header:
                    headers[RESEND_HEADER] = build_resend_header(row)
                # Positional arguments: keywords cost the client a fifth more.
                produce(topic, value, key, _ANY_PARTITION, None, None, 0, headers)
                row_count, byte_count, last_row = row_count + 1, byte_count + len(value) + len(key), row
                if metadata:
                    byte_count += len(metadata)
                if not row_count % _POLL_INTERVAL_ROWS:
                    producer.poll(0)
                    if time.monotonic() > deadline:
                        return QueuedPage(row_count, last_row, is_complete=False)
        except _CLIENT_ERRORS as error:
            raise self._reset_after_error(error) from None
        return QueuedPage(row_count, last_row, is_complete=True)

    def flush(self, renew_lease: Callable[[], None]) -> None:
        """Wait until Kafka has acknowledged every queued record, calling `renew_lease` once a second."""
        producer = self._get_producer()

        def is_finished() -> bool:
            if producer.flush(1) and not self._delivery_errors:
                renew_lease()
                return False
            return True

        try:
            is_flushed = poll_until(is_finished, _FLUSH_TIMEOUT_SECONDS, 0)
            if self._delivery_errors:
                raise KafkaException(self._delivery_errors[0])
            if not is_flushed:
                raise KafkaException(KafkaError(KafkaError._TIMED_OUT))
            if self._unknown_aggregate_type:
                self._ensure_topic(self._unknown_aggregate_type)
        except _CLIENT_ERRORS as error:
            raise self._reset_after_error(error) from None

    def _reset_after_error(self, error: Exception) -> TailboxError:
        self.reset()
        kafka_error = next((cause for cause in iter_causes(error) if isinstance(cause, KafkaException)), None)
        cause: KafkaError = kafka_error.args[0] if kafka_error else KafkaError(KafkaError._FATAL, str(error))
        if cause.code() == KafkaError._TIMED_OUT or "AUTHORIZATION_FAILED" in cause.name():
            return self.brokers.translate_error(KafkaException(cause))
        return Unreachable(f"Kafka refuses a record: {cause.str()}. Run `tailbox doctor`.")

    def _ensure_topic(self, aggregate_type: bytes) -> None:
        topic, brokers = format_topic_name(self._topic_prefix, aggregate_type.decode()), self.brokers
        if not brokers.describe_topics([topic]):
            new_topic = NewTopic(topic, self._partition_count, -1, config={"cleanup.policy": "delete"})
            future = brokers.admin.create_topics([new_topic], request_timeout=TIMEOUT_SECONDS)[topic]
            brokers.wait_for_result(future, KafkaError.TOPIC_ALREADY_EXISTS)
            poll_until(lambda: brokers.describe_topics([topic]), TIMEOUT_SECONDS, 0.02)
        self._topic_by_aggregate_type[aggregate_type], self._unknown_aggregate_type = topic, None
