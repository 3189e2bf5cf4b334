"""Giving a handler that has just been deployed the events that arrived shortly before it."""

import logging
from collections.abc import Collection

from tailbox.clients.kafka import Brokers
from tailbox.clients.scanning import Span, scan_records
from tailbox.consumer.config import ConsumerConfig
from tailbox.consumer.kafka_records import build_records
from tailbox.event import Event
from tailbox.settings import DATABASE, Settings
from tailbox.storage import backfills, ignored_types
from tailbox.storage.backfill_plans import IGNORED_EVENT_FLAGS, OutboxAccess, ReplaySelection, stage_replay
from tailbox.storage.backfills import build_kafka_row
from tailbox.storage.consumer_connection import ConsumerConnection
from tailbox.storage.outbox import open_outbox
from tailbox.storage.outbox_history import Row, get_own_topics
from tailbox.storage.processes import ANY_EVENT_TYPE, list_live_processes
from tailbox.storage.staging import ProgressCallback, StagedCounts, open_stager, open_staging_transaction

log = logging.getLogger("tailbox")

# A type that has been ignored for longer was ignored on purpose, and its old events must not run unasked.
MAX_IGNORED_SECONDS = 86_400


class IgnoredEventStager:
    def __init__(
        self, config: ConsumerConfig, settings: Settings, brokers: Brokers, on_progress: ProgressCallback
    ) -> None:
        self._config = config
        self._settings = settings
        self._brokers = brokers
        self._on_progress = on_progress
        self._topics = config.get_topic_names(settings.topic_prefix)

    def stage(self, db: ConsumerConnection, handled_types: Collection[str]) -> bool:
        """Returns False if another backfill must finish first. This process must be in tailbox.processes already.

        The lock waits for the batches that may still ignore these types. Later ones park them for this process.
        """
        # In this order: a process that lacks a handler and has ended by now has stored what it ignored.
        has_older_process = any(not set(handled_types) <= set(p.event_types) for p in list_live_processes(db))
        if not has_older_process and not self._read_first_offsets(db, handled_types):
            return True
        with open_staging_transaction(db):
            if backfills.read_backfill(db):
                return False
            if not (first_offsets := self._read_first_offsets(db, handled_types)):
                return True
            selection = ReplaySelection(event_types=first_offsets.keys(), only_ignored=True)
            if self._config.start == "outbox" and DATABASE in self._settings.values:
                counts = self._stage_from_outbox(db, selection)
            else:
                counts = self._stage_from_kafka(db, selection, self._build_spans(first_offsets.values()))
            ignored_types.clear_offsets(db, first_offsets)
        log.info("Staged %d %s for their new handlers", counts.event_count, selection.describe())
        return True

    def _read_first_offsets(self, db: ConsumerConnection, handled_types: Collection[str]) -> dict[str, dict[str, int]]:
        return {
            event_type: by_partition
            for event_type, by_partition in ignored_types.read_recent_offsets(db, MAX_IGNORED_SECONDS).items()
            if event_type in handled_types or ANY_EVENT_TYPE in handled_types
            if event_type not in self._config.ignore
        }

    def _stage_from_outbox(self, db: ConsumerConnection, selection: ReplaySelection) -> StagedCounts:
        """Such a consumer may have ignored events that Kafka no longer has."""
        prefix = self._settings.topic_prefix
        with open_outbox(self._settings) as outbox:
            access = OutboxAccess(outbox, prefix, get_own_topics(self._topics, prefix), self._on_progress)
            return stage_replay(db, access, selection)

    def _build_spans(self, first_offsets: Collection[dict[str, int]]) -> list[Span]:
        """Each partition from its first ignored record to its end, where the events that overtook it are."""
        spans = []
        for topic in self._brokers.describe_topics(self._topics).values():
            for number, (low, high) in enumerate(self._brokers.get_watermarks(topic)):
                name = f"{topic.name}/{number}"
                first_offset = min((offsets.get(name, high) for offsets in first_offsets), default=high)
                spans.append((topic.name, number, max(low, first_offset), high))
        return spans

    def _stage_from_kafka(self, db: ConsumerConnection, selection: ReplaySelection, spans: list[Span]) -> StagedCounts:
        def choose(outcome: str | None, row: Row) -> int | None:
            return IGNORED_EVENT_FLAGS if outcome == "ignored" and row[-1] in selection.event_types else None

        prefix, record_count = self._settings.topic_prefix, 0
        with open_stager(db, "replay", selection.describe()) as stager:
            for messages in scan_records(self._brokers, prefix, spans, group=f"{prefix}.{self._config.name}"):
                rows: dict[str, Row] = {}  # by event id, so that a repeat in the page is dropped
                for record in build_records(messages, self._config.record_format):
                    if isinstance(record.event, Event):
                        rows.setdefault(str(record.event.id), build_kafka_row(record))
                stager.add_rows(list(rows.values()), list(rows), choose, is_from_outbox=False)
                self._on_progress(record_count := record_count + len(messages))
        return stager.counts
