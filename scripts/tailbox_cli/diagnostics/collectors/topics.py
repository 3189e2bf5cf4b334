"""Kafka: how the event topics are configured, and which groups read them."""

from concurrent.futures import Future
from typing import Any

from confluent_kafka import ConsumerGroupTopicPartitions, KafkaError
from confluent_kafka.admin import ConfigResource, ResourceType

from tailbox.clients.kafka import TIMEOUT_SECONDS, Brokers
from tailbox.errors import Unreachable
from tailbox_cli.diagnostics.snapshot import ClusterConfig, TopicConfig

type Config = dict[str, str | None]

_RETENTION_UNITS_MS = frozendict(
    {"log.retention.ms": 1, "log.retention.minutes": 60_000, "log.retention.hours": 3_600_000}
)


def _describe_configs(brokers: Brokers, kind: ResourceType, names: list[str]) -> dict[str, Config]:
    """A resource that this client may not describe is left out."""
    if not names:
        return {}
    resources = [ConfigResource(kind, name) for name in names]
    tolerated = (KafkaError.CLUSTER_AUTHORIZATION_FAILED, KafkaError.TOPIC_AUTHORIZATION_FAILED)
    configs: dict[str, Config] = {}
    for resource, future in brokers.admin.describe_configs(resources, request_timeout=TIMEOUT_SECONDS).items():
        if (entries := brokers.wait_for_result(future, *tolerated)) is not None:
            configs[resource.name] = {key: entry.value for key, entry in entries.items()}
    return configs


def _get_integer(config: Config, key: str) -> int | None:
    return int(value) if (value := config.get(key)) else None


def _allows_unclean_election(config: Config) -> bool:
    return config.get("unclean.leader.election.enable") == "true"


def parse_topic_config(name: str, replicas: int, config: Config) -> TopicConfig:
    return TopicConfig(
        name,
        replicas,
        min_in_sync=_get_integer(config, "min.insync.replicas"),
        max_message_bytes=_get_integer(config, "max.message.bytes"),
        retention_ms=_get_integer(config, "retention.ms"),
        cleanup_policy=config.get("cleanup.policy"),
        allows_unclean_election=_allows_unclean_election(config),
    )


def parse_broker_defaults(config: Config) -> TopicConfig:
    """tailbox creates topics with cleanup.policy=delete, so that default does not matter."""
    retentions_ms = (int(value) * unit for key, unit in _RETENTION_UNITS_MS.items() if (value := config.get(key)))
    return TopicConfig(
        None,
        _get_integer(config, "default.replication.factor"),
        min_in_sync=_get_integer(config, "min.insync.replicas"),
        max_message_bytes=_get_integer(config, "message.max.bytes"),
        retention_ms=next(retentions_ms, None),
        allows_unclean_election=_allows_unclean_election(config),
    )


def read_cluster_config(brokers: Brokers, prefix: str) -> ClusterConfig:
    topics = brokers.describe_topics(brokers.list_topic_names(prefix))
    description = brokers.wait_for_result(brokers.admin.describe_cluster(request_timeout=TIMEOUT_SECONDS))
    nodes = description.nodes if description else []
    topic_configs = _describe_configs(brokers, ResourceType.TOPIC, list(topics))
    broker_configs = _describe_configs(brokers, ResourceType.BROKER, [str(node.id) for node in nodes[:1]])
    configs = [parse_topic_config(name, topics[name].replicas, config) for name, config in topic_configs.items()]
    configs += map(parse_broker_defaults, broker_configs.values())
    return ClusterConfig(len(nodes), configs, sorted(topics.keys() - topic_configs.keys()))


def count_records(brokers: Brokers, prefix: str) -> dict[str, int]:
    """For each event topic, the number of records ever written."""
    topics = brokers.describe_topics(brokers.list_topic_names(prefix)).values()
    return {topic.name: sum(high for _, high in brokers.get_watermarks(topic)) for topic in topics}


def list_reading_groups(brokers: Brokers, prefix: str) -> list[str]:
    """The consumer groups that have an offset or an assigned partition in an event topic."""
    admin, topic_names = brokers.admin, set(brokers.list_topic_names(prefix))
    listing = brokers.wait_for_result(admin.list_consumer_groups(request_timeout=TIMEOUT_SECONDS))
    if listing is None or listing.errors:
        raise Unreachable("Kafka could not list every consumer group. Check that all brokers are up.")
    if not (groups := [group.group_id for group in listing.valid]):
        return []
    descriptions = admin.describe_consumer_groups(groups, request_timeout=TIMEOUT_SECONDS)
    offsets: dict[str, Future[Any]] = {}
    for group in groups:  # the client takes one group in a request
        request = [ConsumerGroupTopicPartitions(group)]
        offsets |= admin.list_consumer_group_offsets(request, request_timeout=TIMEOUT_SECONDS)
    tolerated = (KafkaError.GROUP_AUTHORIZATION_FAILED, KafkaError.GROUP_ID_NOT_FOUND)
    reading_groups = []
    for group in groups:
        stored = brokers.wait_for_result(offsets[group], *tolerated)
        partitions = list(stored.topic_partitions) if stored else []
        if description := brokers.wait_for_result(descriptions[group], *tolerated):
            partitions += [p for member in description.members for p in member.assignment.topic_partitions]
        if any(partition.topic in topic_names for partition in partitions):
            reading_groups.append(group)
    return sorted(reading_groups)
