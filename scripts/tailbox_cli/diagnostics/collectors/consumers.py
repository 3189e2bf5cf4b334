"""A consumer's progress, processes, circuits, parked events and unconfirmed effects."""

import time
from collections.abc import Iterator

from tailbox.clients.kafka import Brokers
from tailbox.clients.postgres import COUNT_LIMIT
from tailbox.clients.scanning import get_creation_time, scan_records
from tailbox.storage import (
    backfills,
    blocked_aggregates,
    circuits,
    consumers,
    effects,
    ignored_types,
    offsets,
    parked_events,
    processes,
    subscriptions,
)
from tailbox.storage.gaps import TopicOffsets
from tailbox_cli.consumer_databases import ConsumerDatabase
from tailbox_cli.diagnostics.snapshot import ConsumerSnapshot, PartitionProgress


def iter_partitions(topic: TopicOffsets, seconds_since_heartbeat: float = 0.0) -> Iterator[PartitionProgress]:
    """A partition with no stored offset is read from its start, and has waited since the last heartbeat."""
    stored = [] if topic.is_recreated else topic.partitions
    for number, (low, high) in enumerate(topic.watermarks):
        if number < len(stored):
            offset, timings = max(low, stored[number].next_offset), stored[number]
            ages = (timings.seconds_since_moved, timings.seconds_since_heartbeat)
            yield PartitionProgress(topic.name, number, offset, max(0, high - offset), *ages, timings.crash_count)
        else:
            ages = (seconds_since_heartbeat, seconds_since_heartbeat)
            yield PartitionProgress(topic.name, number, low, high - low, *ages)


def _read_unread_ages(brokers: Brokers, prefix: str, partitions: list[PartitionProgress]) -> None:
    """Fill in the ages of each partition's first unread record."""
    lagging = {(partition.topic, partition.number): partition for partition in partitions if partition.lag}
    spans = [(*key, partition.next_offset, partition.next_offset + 1) for key, partition in lagging.items()]
    for messages in scan_records(brokers, prefix, spans):
        for message in messages:
            partition = lagging.pop((message.topic() or "", message.partition() or 0))
            now, published_at = time.time(), message.timestamp()[1] / 1000
            partition.oldest_unread_seconds = max(0, now - (get_creation_time(message) or published_at))
            partition.seconds_since_published = now - published_at
    for partition in lagging.values():  # only transaction markers are left
        partition.lag = 0


def read_consumer(database: ConsumerDatabase, name: str) -> ConsumerSnapshot:
    """Everything but what `add_kafka_progress` adds."""
    db = database.bind(name)
    return ConsumerSnapshot(
        name,
        database.address,
        database.subscriptions[name],
        processes=processes.list_live_processes(db),
        circuits=circuits.read_circuits(db),
        gap=next(iter(subscriptions.list_gaps(db)), None),
        event_types=consumers.read_event_types(db),
        ignored_types=ignored_types.list_ignored_types(db),
        backfill=backfills.read_backfill(db),
        late_count=parked_events.count_late(db, COUNT_LIMIT),
        parked_count=parked_events.count_parked(db, COUNT_LIMIT),
        oldest_parked_seconds=parked_events.read_first_event_age(db),
        blocked_aggregate_count=blocked_aggregates.count_blocked(db, COUNT_LIMIT),
        stuck_aggregate_count=blocked_aggregates.count_blocked(db, COUNT_LIMIT, only_stuck=True),
        effects=effects.read_backlog(db.connection, name),
    )


def add_kafka_progress(consumer: ConsumerSnapshot, database: ConsumerDatabase, brokers: Brokers, prefix: str) -> None:
    db = database.bind(consumer.name)
    topics = offsets.read_consumer_offsets(db, brokers, consumer.topics)
    deleted = (f"topic {topic.name} was deleted" for topic in topics if topic.stored_id and not topic.topic)
    consumer.gap = next(filter(None, (topic.gap for topic in topics)), None) or next(deleted, None)
    consumer.absent_topics = [topic.name for topic in topics if not topic.stored_id and not topic.topic]
    seconds_since_heartbeat = consumers.read_seconds_since_heartbeat(db)
    partitions = [partition for topic in topics for partition in iter_partitions(topic, seconds_since_heartbeat)]
    _read_unread_ages(brokers, prefix, partitions)
    consumer.partitions = partitions
