"""Reading a consumer's retained events from the outbox or from Kafka. Nothing is written to either."""

import random
from typing import Literal

import psycopg

from tailbox.clients import postgres
from tailbox.clients.kafka import Brokers
from tailbox.clients.scanning import scan_records
from tailbox.codec.records import build_record, format_topic_name, parse_records
from tailbox.consumer.contract import Contract, build_records
from tailbox.settings import DATABASE, Settings
from tailbox.storage import outbox_samples
from tailbox.storage.migrations import require_schema
from tailbox_cli.maintenance.contracts.check import ContractChecker, ContractReport

type Source = Literal["outbox", "kafka"]


def check_contract(
    settings: Settings, contract: Contract, source: Source | None, sample_size: int | None
) -> ContractReport:
    """Count every retained event, and decode about `sample_size` of each type and version, or all for None.

    Without a `source`, it reads the outbox if one is configured and all the consumer's topics come from it.
    """
    if source is None:
        has_only_own_topics = all(topic.rpartition(".")[0] == settings.topic_prefix for topic in contract.topics)
        is_in_outbox = DATABASE in settings.values and has_only_own_topics and contract.record_format is None
        source = "outbox" if is_in_outbox else "kafka"
    checker = ContractChecker(contract)
    read_events = _read_outbox if source == "outbox" else _read_kafka
    return checker.build_report(source, read_events(settings, contract, checker, sample_size))


def _read_outbox(
    settings: Settings, contract: Contract, checker: ContractChecker, sample_size: int | None
) -> list[str]:
    """Feed `checker`, and return the topics that have events."""
    prefix = settings.topic_prefix
    with postgres.connect(settings.database) as connection:
        require_schema(connection, "outbox")
        connection.read_only = True
        connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        with connection.transaction():
            counts, fractions = outbox_samples.count_events_by_kind(connection), {}
            for kind, count in counts.items():
                if (topic := format_topic_name(prefix, kind[0])) in contract.topics:
                    group = checker.get_group(topic, kind[1], kind[2])
                    group.event_count = count
                    if group.result == "accepted":
                        fractions[kind] = 1.0 if sample_size is None else sample_size / count
            for row in outbox_samples.stream_sample(connection, fractions):
                (record,) = parse_records([build_record(prefix, row)])
                checker.check_record(checker.get_group_of(record), record)
    return [format_topic_name(prefix, aggregate_type) for aggregate_type, _, _ in counts]


def _read_kafka(settings: Settings, contract: Contract, checker: ContractChecker, sample_size: int | None) -> list[str]:
    """Feed `checker`, and return the topics that exist."""
    brokers, rng = Brokers(settings, contract.kafka_config), random.Random(0)
    existing_topics = brokers.list_topic_names(None)
    spans = [
        (topic.name, partition, *watermarks)
        for topic in brokers.describe_topics(contract.topics).values()
        for partition, watermarks in enumerate(brokers.get_watermarks(topic))
    ]
    for messages in scan_records(brokers, settings.topic_prefix, spans):
        for record in build_records(messages, contract.record_format):
            group = checker.get_group_of(record)
            group.event_count += 1
            # The totals are not known yet. This gives the n-th event at least its chance in a uniform sample of n.
            is_sampled = sample_size is None or rng.random() * group.event_count < sample_size
            if is_sampled and group.result in ("accepted", "failing", "malformed"):
                checker.check_record(group, record)
    return existing_topics
