"""Collecting a snapshot. A server that cannot be read is recorded as an error, and does not hide the others."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import psycopg

from tailbox.clients.kafka import Brokers
from tailbox.errors import TailboxError, format_one_line
from tailbox.settings import CONNECT, DATABASE, Settings
from tailbox.storage import outbox_queries, scheduled_events
from tailbox.storage.outbox import open_outbox, read_outbox
from tailbox_cli.connector.rest_client import Connect
from tailbox_cli.consumer_databases import DatabaseIdentity, open_consumer_databases, read_database_identity
from tailbox_cli.diagnostics.collectors import setup, topics
from tailbox_cli.diagnostics.collectors.consumers import add_kafka_progress, read_consumer
from tailbox_cli.diagnostics.snapshot import CollectionError, PipelineSnapshot


@contextmanager
def record_errors(snapshot: PipelineSnapshot, stage: str) -> Iterator[None]:
    try:
        yield
    except (TailboxError, psycopg.Error) as error:
        snapshot.errors.append(CollectionError(stage, format_one_line(error)))


class SnapshotCollector:
    """Keeps its Kafka client between snapshots."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._outbox_identity: DatabaseIdentity | None = None

    @cached_property
    def brokers(self) -> Brokers:
        return Brokers(self.settings)

    def collect_publisher(self, *, with_config: bool = False) -> PipelineSnapshot:
        """The outbox database and the connector."""
        settings = self.settings
        snapshot = PipelineSnapshot(settings.name, settings.topic_prefix, has_connect_api=CONNECT in settings.values)
        # The slot before the connector's offset: the offset only grows, so a slot that is ahead of it has a gap.
        with record_errors(snapshot, "slot"), open_outbox(settings) as connection:
            snapshot.outbox = read_outbox(connection, settings.name)
            snapshot.scheduled = scheduled_events.read_backlog(connection)
            snapshot.recent_event_types = outbox_queries.list_recent_event_types(connection)
            self._outbox_identity = read_database_identity(connection)
            if with_config:
                snapshot.server = setup.read_server_config(connection)
                snapshot.outbox_config = setup.read_outbox_config(connection, settings)
        if snapshot.outbox and snapshot.outbox.publisher.mode == "relay" and not with_config:
            snapshot.has_connect_api = False
        if snapshot.has_connect_api:
            with record_errors(snapshot, "connector"):
                connect = Connect(settings, timeout_seconds=5)
                snapshot.connector = connect.read_connector()
                snapshot.debezium_version = connect.get_debezium_version() if with_config else None
        return snapshot

    def collect_setup(self) -> PipelineSnapshot:
        """What `doctor` checks."""
        snapshot = self.collect_publisher(with_config=True)
        with record_errors(snapshot, "topic"):
            snapshot.cluster = topics.read_cluster_config(self.brokers, snapshot.topic_prefix)
        return snapshot

    def collect_pipeline(self) -> PipelineSnapshot:
        """What `health` checks."""
        snapshot = self.collect_publisher()
        with record_errors(snapshot, "topic"):
            snapshot.record_counts = topics.count_records(self.brokers, snapshot.topic_prefix)
        with record_errors(snapshot, "consumer"):
            # If the consumers share the outbox database, its error is already recorded.
            if snapshot.outbox or [database.setting for database in self.settings.consumer_databases] != [DATABASE]:
                self._add_consumers(snapshot)
        return snapshot

    def _add_consumers(self, snapshot: PipelineSnapshot) -> None:
        def record_error(message: str) -> None:
            snapshot.errors.append(CollectionError("consumer", message))

        with open_consumer_databases(self.settings, record_error) as databases:
            for database in databases:
                with record_errors(snapshot, "consumer"):
                    is_other_outbox = database.identity != self._outbox_identity
                    if is_other_outbox and outbox_queries.has_unpublished_outbox(database.connection):
                        snapshot.unpublished_outboxes.append(database.address)
                    for name in database.subscriptions:
                        snapshot.consumers.append(consumer := read_consumer(database, name))
                        if not snapshot.has_error("topic"):
                            with record_errors(snapshot, "topic"):
                                add_kafka_progress(consumer, database, self.brokers, snapshot.topic_prefix)
