"""Adding partitions without reordering any aggregate.

More partitions move keys, so an aggregate's new events could overtake its unread ones. The publisher is therefore
stopped until every consumer has read everything, and then starts with a new producer, which has no old partition count.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import msgspec
from confluent_kafka import ConsumerGroupTopicPartitions, TopicPartition
from confluent_kafka.cimpl import NewPartitions

from tailbox.clients.kafka import TIMEOUT_SECONDS, Brokers, Topic
from tailbox.clients.waiting import poll_until
from tailbox.codec.records import format_topic_name
from tailbox.errors import GapError, SetupError, TailboxError
from tailbox.relay.poller import make_lease_holder_id
from tailbox.settings import CONSUMER_DATABASE, Settings
from tailbox.storage import offsets, publisher_state
from tailbox.storage.consumer_connection import ConsumerConnection
from tailbox.storage.locks import lock_consumer
from tailbox.storage.slots import read_slot
from tailbox_cli.connector.lifecycle import require_managed_connector
from tailbox_cli.connector.session import ProgressCallback, PublisherSession, ignore_progress, open_session
from tailbox_cli.consumer_databases import ConsumerDatabase, open_consumer_databases
from tailbox_cli.diagnostics.collectors.topics import list_reading_groups
from tailbox_cli.diagnostics.fixes import format_fix
from tailbox_cli.formatting import format_count

# If this command is killed, the relay resumes by itself after this long.
_LEASE_SECONDS = 30.0
_GROWTH_TIMEOUT_SECONDS = 20.0


class RepartitionPlan(msgspec.Struct):
    partition_count: int
    topics: list[Topic]  # those with fewer partitions
    consumers: list[str]
    other_groups: list[str]  # groups that read the topics and are not tailbox consumers


class _Reader(msgspec.Struct):
    db: ConsumerConnection
    topic_names: list[str]


def _select_topics(brokers: Brokers, prefix: str, partition_count: int, aggregate_types: Sequence[str]) -> list[Topic]:
    existing_names = brokers.list_topic_names(prefix)
    names = [format_topic_name(prefix, aggregate_type) for aggregate_type in aggregate_types]
    if unknown_names := [name for name in names if name not in existing_names]:
        raise SetupError(f"There is no topic {unknown_names[0]}. Known: {', '.join(existing_names) or 'none'}.")
    topics = brokers.describe_topics(names or existing_names).values()
    if topics and all(topic.partitions > partition_count for topic in topics):
        fewest = min(topic.partitions for topic in topics)
        raise SetupError(f"Kafka cannot remove partitions: COUNT must be >= {fewest}, got {partition_count}.")
    return [topic for topic in topics if topic.partitions < partition_count]


def _list_readers(databases: list[ConsumerDatabase], topics: list[Topic]) -> list[_Reader]:
    """The consumers that read any of `topics`, each with those that it reads."""
    readers = []
    for database in databases:
        for name, subscribed_names in database.subscriptions.items():
            if topic_names := [topic.name for topic in topics if topic.name in subscribed_names]:
                readers.append(_Reader(database.bind(name), topic_names))
    return readers


def plan_repartition(
    settings: Settings, partition_count: int, aggregate_types: Sequence[str] = (), ignored_groups: Collection[str] = ()
) -> RepartitionPlan:
    """By default for every topic under the prefix. Nothing is changed."""
    brokers, prefix = Brokers(settings), settings.topic_prefix
    topics = _select_topics(brokers, prefix, partition_count, aggregate_types)
    with open_consumer_databases(settings) as databases:
        readers = _list_readers(databases, topics)
    # A retired consumer is known too: its group stays in Kafka until its offsets expire.
    known_groups = {*ignored_groups, *(f"{prefix}.{name}" for db in databases for name in db.consumer_names)}
    other_groups = [group for group in list_reading_groups(brokers, prefix) if group not in known_groups]
    if tailbox_groups := [group for group in other_groups if group.startswith(f"{prefix}.")]:
        raise SetupError(
            f"The databases of the consumers in groups {', '.join(tailbox_groups)} are unknown, so they would stop at "
            f"the new partitions. Set {CONSUMER_DATABASE}_<NAME> for each, or pass --ignore-group GROUP if it is gone."
        )
    consumers = [reader.db.consumer for reader in readers]
    return RepartitionPlan(partition_count, topics, consumers, other_groups)


@contextmanager
def _suspend_relay(session: PublisherSession) -> Iterator[Callable[[], bool]]:
    """Take the relay's lease. A page that it was sending is not in the cursor, and so is sent again in order."""
    connection, holder = session.connection, make_lease_holder_id()
    publisher_state.acquire_lease(connection, "relay", holder, _LEASE_SECONDS, force=True)
    try:
        yield lambda: publisher_state.renew_lease(connection, holder, _LEASE_SECONDS)
    finally:
        publisher_state.release_lease(connection, holder)


@contextmanager
def _suspend_connector(session: PublisherSession) -> Iterator[Callable[[], bool]]:
    def is_slot_idle() -> bool:
        slot = read_slot(session.connection, session.settings.name)
        return slot is None or not slot.active

    if session.publisher.operator_owned:
        if not is_slot_idle():
            raise SetupError(f"An operator owns this connector, so first {format_fix(session.publisher, 'stop')}.")
        yield is_slot_idle
        return
    connect, connector = require_managed_connector(session, "pause")
    try:
        session.stop_connector()
        poll_until(is_slot_idle, _GROWTH_TIMEOUT_SECONDS)
        yield is_slot_idle
    finally:
        if connector.state not in ("PAUSED", "STOPPED"):
            connect.resume()


@contextmanager
def _suspend_publisher(session: PublisherSession) -> Iterator[Callable[[], bool]]:
    """Yield a function that tells whether publishing is still suspended. Call it at least every few seconds."""
    if session.publisher.mode is None:
        yield lambda: publisher_state.read_publisher(session.connection).mode is None
        return
    with (_suspend_relay if session.publisher.mode == "relay" else _suspend_connector)(session) as is_suspended:
        yield is_suspended


def _count_consumer_lag(brokers: Brokers, reader: _Reader) -> int:
    topics = offsets.read_consumer_offsets(reader.db, brokers, reader.topic_names)
    if gap := next((topic.gap for topic in topics if topic.gap), None):
        name = reader.db.consumer
        raise GapError(f"Consumer {name} has a gap: {gap}. Run `tailbox recover --consumer {name}` first.")
    return sum(topic.lag for topic in topics)


def _count_group_lag(brokers: Brokers, group: str, topics: list[Topic]) -> int:
    """A topic in which the group has committed nothing does not count."""
    lag = 0
    for topic in topics:
        request = ConsumerGroupTopicPartitions(group, [TopicPartition(topic.name, n) for n in range(topic.partitions)])
        future = brokers.admin.list_consumer_group_offsets([request], request_timeout=TIMEOUT_SECONDS)[group]
        response = brokers.wait_for_result(future)
        committed = {p.partition: p.offset for p in response.topic_partitions} if response else {}
        if any(offset >= 0 for offset in committed.values()):
            watermarks = enumerate(brokers.get_watermarks(topic))
            lag += sum(max(0, high - max(low, committed[partition])) for partition, (low, high) in watermarks)
    return lag


def _create_partitions(settings: Settings, brokers: Brokers, plan: RepartitionPlan) -> dict[str, Topic]:
    """Wait until every broker reports them, since a new producer may ask any of the brokers."""
    requests = [NewPartitions(topic.name, plan.partition_count) for topic in plan.topics]
    for future in brokers.admin.create_partitions(requests, request_timeout=TIMEOUT_SECONDS).values():
        brokers.wait_for_result(future)
    names = [topic.name for topic in plan.topics]
    cluster = brokers.wait_for_result(brokers.admin.describe_cluster(request_timeout=TIMEOUT_SECONDS))
    addresses = [f"{node.host}:{node.port}" for node in cluster.nodes] if cluster else []
    clients = [brokers, *(Brokers(settings, {"bootstrap.servers": address}) for address in addresses)]

    def has_grown() -> bool:
        topics = [topic for client in clients for topic in client.describe_topics(names).values()]
        return all(topic.partitions == plan.partition_count for topic in topics)

    if not poll_until(has_grown, _GROWTH_TIMEOUT_SECONDS):
        raise TailboxError(f"A broker did not report the new partitions within {_GROWTH_TIMEOUT_SECONDS:g} s.")
    return brokers.describe_topics(names)


def _grow_topics(settings: Settings, brokers: Brokers, plan: RepartitionPlan, readers: list[_Reader]) -> None:
    """The consumers are locked throughout, so that none sees the new partitions without its offsets for them."""
    with ExitStack() as transactions:
        for reader in readers:
            transactions.enter_context(reader.db.connection.transaction())
            lock_consumer(reader.db.connection, reader.db.consumer)
        topics = _create_partitions(settings, brokers, plan)
        for topic in topics.values():
            end_offsets = [high for _, high in brokers.get_watermarks(topic)]
            for reader in readers:
                if topic.name in reader.topic_names:
                    offsets.add_offsets(reader.db, topic, end_offsets)


def apply_repartition(
    settings: Settings,
    plan: RepartitionPlan,
    timeout_seconds: float,
    report_progress: ProgressCallback = ignore_progress,
) -> str | None:
    """Publishing resumes even if this fails. Returns how to resume a connector that an operator owns, or None."""
    brokers = Brokers(settings)
    with open_session(settings) as session, open_consumer_databases(settings) as databases:
        readers = _list_readers(databases, plan.topics)
        session.require_no_gap()
        lags: dict[str, int] = {}

        def is_drained() -> bool:
            lags.update({f"consumer {reader.db.consumer}": _count_consumer_lag(brokers, reader) for reader in readers})
            lags.update(
                {f"group {group}": _count_group_lag(brokers, group, plan.topics) for group in plan.other_groups}
            )
            if not is_suspended():
                raise TailboxError("The publisher was started again, so no partition was added. Run this again.")
            return not any(lags.values())

        with _suspend_publisher(session) as is_suspended:
            report_progress("Publishing is suspended until every consumer has caught up")
            if not poll_until(is_drained, timeout_seconds, 0.2):
                unread = ", ".join(f"{name} ({format_count(lag, 'record')})" for name, lag in lags.items() if lag)
                raise TailboxError(
                    f"No partition was added, because these had unread records after {timeout_seconds:g} s: {unread}. "
                    "Start them or raise --timeout. For one that is gone, use `tailbox retire` or --ignore-group."
                )
            _grow_topics(settings, brokers, plan, readers)
        return format_fix(session.publisher, "resume") if session.publisher.operator_owned else None
