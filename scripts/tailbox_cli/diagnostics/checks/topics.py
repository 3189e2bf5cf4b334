"""Configuration of the event topics, and of the brokers' defaults for new ones."""

import math
from collections.abc import Iterator

from tailbox.codec.records import MAX_RECORD_BYTES
from tailbox_cli.diagnostics.findings import Finding
from tailbox_cli.diagnostics.snapshot import ClusterConfig, TopicConfig
from tailbox_cli.formatting import format_count, format_duration

# The broker's name for a topic setting, where it differs.
_BROKER_SETTINGS = frozendict(
    {
        "max.message.bytes": "message.max.bytes",
        "retention.ms": "log.retention.ms",
        "cleanup.policy": "log.cleanup.policy",
    }
)


def _format_alter_command(topic: TopicConfig, setting: str, value: object) -> str:
    if topic.name:
        entity = f"--entity-type topics --entity-name {topic.name}"
    else:
        entity, setting = "--entity-type brokers --entity-default", _BROKER_SETTINGS.get(setting, setting)
    return f"kafka-configs.sh --bootstrap-server BROKER --alter {entity} --add-config {setting}={value}"


def _check_topic(topic: TopicConfig, broker_count: int, retention_seconds: float) -> Iterator[Finding]:
    name = topic.name or "a new topic"
    if topic.max_message_bytes is not None and topic.max_message_bytes < MAX_RECORD_BYTES:
        found = f"{name} takes records of at most {topic.max_message_bytes:,} bytes"
        fix = _format_alter_command(topic, "max.message.bytes", 1048588)
        yield Finding("topic", "size", "critical", found, fix, f"{MAX_RECORD_BYTES:,}, the outbox's largest")
    if "compact" in (topic.cleanup_policy or ""):
        found = f"{name} is compacted, which drops all but an aggregate's last event"
        yield Finding("topic", "cleanup", "critical", found, _format_alter_command(topic, "cleanup.policy", "delete"))
    if topic.replicas is not None and topic.replicas < (expected_replicas := min(3, broker_count)):
        fix = "add replicas with kafka-reassign-partitions.sh" if topic.name else "raise default.replication.factor"
        found = f"{name} has {format_count(topic.replicas, 'replica')}"
        yield Finding("topic", "replication", "warning", found, fix, str(expected_replicas))
    # Redpanda has no min.insync.replicas: it acknowledges once a majority has the record.
    elif (topic.replicas or 0) >= 3 and topic.min_in_sync is not None and topic.min_in_sync < 2:
        found = f"{name} acknowledges a record that only one broker has"
        yield Finding("topic", "replication", "warning", found, _format_alter_command(topic, "min.insync.replicas", 2))
    if topic.allows_unclean_election:
        found = f"{name} allows unclean leader election, which can lose acknowledged records"
        fix = _format_alter_command(topic, "unclean.leader.election.enable", "false")
        yield Finding("topic", "unclean_election", "warning", found, fix)
    if topic.retention_ms is not None:
        topic_seconds = math.inf if topic.retention_ms < 0 else topic.retention_ms / 1000
        if topic_seconds > retention_seconds:
            period = "for ever" if topic.retention_ms < 0 else f"for {format_duration(topic_seconds)}"
            found = f"{name} keeps records {period}, and the outbox only for {format_duration(retention_seconds)}"
            command = _format_alter_command(topic, "retention.ms", round(retention_seconds * 1000 / 2))
            yield Finding("topic", "retention", "warning", found, f"raise TAILBOX_RETENTION, or {command}")


def check_topics(cluster: ClusterConfig, retention_seconds: float) -> list[Finding]:
    findings = [f for topic in cluster.topics for f in _check_topic(topic, cluster.broker_count, retention_seconds)]
    if cluster.denied_topics:
        found = f"not checked: this client may not read the configuration of {', '.join(cluster.denied_topics)}"
        findings.append(Finding("topic", "config", "warning", found, "grant DescribeConfigs; see docs/production.md"))
    checked = format_count(sum(topic.name is not None for topic in cluster.topics), "topic")
    return findings or [Finding("topic", "config", "ok", f"size limit, replication and retention are safe ({checked})")]
