"""A consumer's first start on a topic: applying its `start` option, and storing where its history begins."""

import logging
from collections.abc import Iterable
from datetime import datetime

import psycopg

from tailbox.clients.kafka import Brokers, Topic, get_partition
from tailbox.clients.scanning import read_last_event_ids, scan_records
from tailbox.codec.records import Record, is_native, unpack_headers
from tailbox.consumer.config import ConsumerConfig
from tailbox.consumer.kafka_records import build_records
from tailbox.errors import SetupError, TailboxError
from tailbox.event import Event
from tailbox.settings import CONSUMER_DATABASE, DATABASE, TOPIC_PREFIX, Settings
from tailbox.storage import consumers, offsets, starts, subscriptions
from tailbox.storage.backfill_plans import OutboxAccess, stage_unprocessed
from tailbox.storage.consumer_connection import ConsumerConnection
from tailbox.storage.outbox import open_outbox
from tailbox.storage.outbox_history import get_own_topics
from tailbox.storage.staging import open_staging_transaction
from tailbox.storage.starts import Start

log = logging.getLogger("tailbox")

# Adding partitions moves at least half of the keys, so a partition's oldest records show whether that has happened.
_SAMPLE_RECORD_COUNT = 200
_CLIENT_ID_PREFIX = "tailbox-db-"


def has_moved_keys(records: Iterable[Record], partition_count: int) -> bool:
    """Whether the publisher wrote some of `records` when their topic had fewer than `partition_count` partitions."""
    misplaced = {
        (record.key, record.partition or 0)
        for record in records
        if record.key and get_partition(record.key, partition_count) != record.partition
        if is_native(dict(unpack_headers(record.packed_headers)))
    }
    # A key that fits no smaller count shows that the topic has another partitioner, about which nothing is known.
    return bool(misplaced) and all(
        any(get_partition(key, count) == partition for count in range(partition + 1, partition_count))
        for key, partition in misplaced
    )


class Subscriber:
    def __init__(self, config: ConsumerConfig, settings: Settings, brokers: Brokers) -> None:
        self._config = config
        self._settings = settings
        self._brokers = brokers
        self._topics = config.get_topic_names(settings.topic_prefix)
        self._prefix = settings.topic_prefix
        self._group = f"{settings.topic_prefix}.{config.name}"
        self.client_id = ""  # names the consumer's database, once `subscribe` has run
        self._has_checked_group = False

    def subscribe(self, db: ConsumerConnection) -> None:
        """Record what the consumer reads, and apply its `start` option to each topic that is new to it."""
        self.client_id = _CLIENT_ID_PREFIX + consumers.read_database_token(db)
        topics = self._brokers.describe_topics(self._topics)
        with db.connection.transaction():
            consumers.register_consumer(db, orders_by_version=self._config.versions == "in_order")
            subscriptions.store_subscriptions(db, self._topics)
        if subscriptions.list_pending_starts(db):
            with open_staging_transaction(db):
                names = subscriptions.list_pending_starts(db)  # another process may have been first
                if self._config.start != "outbox":
                    for name in names:
                        self._start_in_kafka(db, name, topics.get(name))
                elif names:
                    self._start_in_outbox(db, names)
        for name in sorted(set(self._topics) - topics.keys()):
            log.info("Waiting for topic %s, which is created with its first event", name)

    def require_one_database(self) -> None:
        """Refuse to share the group with another database's processes. Call this after joining; it checks once."""
        if self._has_checked_group:
            return
        self._has_checked_group = True
        try:
            client_ids = set(self._brokers.list_group_client_ids(self._group))
        except TailboxError as error:
            log.warning("Cannot check that no other database uses the group %s: %s", self._group, error)
            return
        if any(other.startswith(_CLIENT_ID_PREFIX) for other in client_ids - {self.client_id}):
            raise SetupError(
                f"Consumer {self._config.name!r} is running with another database too, and each would get only some "
                f"of the partitions. Give this one a name of its own, or correct {CONSUMER_DATABASE}."
            )

    def is_compacted(self, topic_name: str) -> bool:
        """Another system's topic may be compacted by design, and no outbox could repair it."""
        return bool(get_own_topics([topic_name], self._prefix)) and self._brokers.is_compacted(topic_name)

    def _start_in_outbox(self, db: ConsumerConnection, names: list[str]) -> None:
        prefix = self._prefix
        if foreign_names := sorted(set(names) - set(get_own_topics(names, prefix))):
            raise SetupError(
                f'start="outbox" needs topics of the outbox with {TOPIC_PREFIX}={prefix}, got {foreign_names[0]!r}.'
            )
        if DATABASE not in self._settings.values:
            raise SetupError(f'start="outbox" reads the outbox table when the consumer first runs. Set {DATABASE}.')
        try:
            with open_outbox(self._settings) as outbox:
                log.info("Reading the history of %s from the outbox", ", ".join(names))
                counts = stage_unprocessed(db, OutboxAccess(outbox, prefix, names), self._brokers, "start")
        except psycopg.errors.InsufficientPrivilege as error:
            raise SetupError(
                f'{error.diag.message_primary}. start="outbox" needs SELECT on tailbox.outbox, tailbox.commits and '
                f"tailbox.publisher for the role in {DATABASE}."
            ) from None
        log.info("Staged %d events from the outbox", counts.event_count)

    def _start_in_kafka(self, db: ConsumerConnection, name: str, topic: Topic | None) -> None:
        if topic is not None:
            started_at = consumers.read_clock(db)
            watermarks = self._brokers.get_watermarks(topic)
            oldest: dict[int, list[Record]] = {}
            if self._config.start == "latest":
                # A record format may take the event's id from elsewhere than the id header.
                checked = {} if self._config.record_format else {name: watermarks}
                last_event_ids = read_last_event_ids(self._brokers, self._prefix, checked, group=self._group)
                start_offsets = [high for _, high in watermarks]
            else:
                last_event_ids, start_offsets = {}, [low for low, _ in watermarks]
                oldest = self._read_oldest_records(topic, watermarks)
                if gap := self._describe_growth(topic, oldest):
                    subscriptions.store_gap(db, name, gap)
                    return
                if any(start_offsets):
                    log.warning('The oldest records of %s have expired, and start="outbox" would have read them', name)
            offsets.add_offsets(db, topic, start_offsets, last_event_ids)
            if any(start_offsets):
                partitions = enumerate(start_offsets)
                starts.store_starts(db, name, [_build_start(o, oldest.get(n, []), started_at) for n, o in partitions])
                consumers.mark_partial_history(db)
        subscriptions.finish_start_or_repair(db, name)

    def find_growth_gap(self, topic: Topic, watermarks: list[tuple[int, int]]) -> str | None:
        """For a topic of which nothing has been read: why its retained records cannot be read in order, if so."""
        return self._describe_growth(topic, self._read_oldest_records(topic, watermarks))

    def _describe_growth(self, topic: Topic, oldest: dict[int, list[Record]]) -> str | None:
        if not has_moved_keys((record for records in oldest.values() for record in records), topic.partitions):
            return None
        return (
            f"topic {topic.name} retains records from before it grew to {topic.partitions} partitions, which only the "
            'outbox can put in order (for a new consumer, start="outbox" does that)'
        )

    def _read_oldest_records(self, topic: Topic, watermarks: list[tuple[int, int]]) -> dict[int, list[Record]]:
        """Return a sample of each partition, without the values."""
        spans = [
            (topic.name, n, low, min(high, low + _SAMPLE_RECORD_COUNT)) for n, (low, high) in enumerate(watermarks)
        ]
        by_partition: dict[int, list[Record]] = {}
        for messages in scan_records(self._brokers, self._prefix, spans, group=self._group):
            for record in build_records(messages, self._config.record_format):
                record.value = record.raw_value = None
                by_partition.setdefault(record.partition or 0, []).append(record)
        return by_partition


def _build_start(start_offset: int, oldest_records: list[Record], started_at: datetime) -> Start:
    if start_offset == 0:
        return Start(0.0)
    first_event = next((record.event for record in oldest_records if isinstance(record.event, Event)), None)
    return Start(first_event.created_at.timestamp(), first_event.id) if first_event else Start(started_at.timestamp())
