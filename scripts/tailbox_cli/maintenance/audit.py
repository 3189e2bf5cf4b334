"""Accounting for every outbox event, for every consumer, in flat memory."""

import sqlite3
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing

import msgspec

from tailbox.clients.kafka import Brokers
from tailbox.clients.scanning import Span, get_header, scan_records
from tailbox.codec.records import format_topic_name
from tailbox.errors import TailboxError
from tailbox.settings import Settings
from tailbox.storage import backfills, consumers, offsets, outbox_queries, processed_events, subscriptions
from tailbox.storage.consumer_connection import ConsumerConnection
from tailbox.storage.outbox import find_published_watermark, open_outbox
from tailbox.storage.outbox_history import HistoryBoundary
from tailbox.storage.scheduled_events import ScheduledEvent
from tailbox_cli.connector.gaps import find_publisher_gap
from tailbox_cli.consumer_databases import open_consumer_databases
from tailbox_cli.diagnostics.collectors.consumers import iter_partitions
from tailbox_cli.diagnostics.collectors.pipeline import SnapshotCollector
from tailbox_cli.diagnostics.findings import Level

OUTCOMES = (
    "applied",
    "ignored",
    "stale",
    "discarded",
    "before_start",
    "parked",
    "late",
    "in_flight",
    "missing",
    "unknown",
)
_PAGE_ROWS = 20_000
_MAX_EXAMPLES = 10


class ConsumerAudit(msgspec.Struct):
    name: str
    database: str
    counts: Counter[str] = msgspec.field(default_factory=Counter)  # by outcome
    missing_examples: list[str] = []


class AuditResult(msgspec.Struct):
    event_count: int = 0
    unsubscribed_count: int = 0  # of aggregate types that no known consumer reads
    checked: list[str] = []
    not_checked: list[str] = []
    consumers: list[ConsumerAudit] = []
    scheduled: list[ScheduledEvent] = []  # of the events that were asked for, those that are not released yet

    @property
    def status(self) -> Level:
        totals = sum((consumer.counts for consumer in self.consumers), Counter[str]())
        if totals["missing"]:
            return "critical"
        if self.not_checked or totals["unknown"]:
            return "unknown"
        return "warning" if totals["parked"] or totals["late"] else "ok"


class _UnreadIds:
    """The ids of the records that a consumer has not read, in a temporary file."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE unread (id TEXT PRIMARY KEY) WITHOUT ROWID")

    def close(self) -> None:
        self._database.close()

    def load(self, brokers: Brokers, prefix: str, spans: list[Span]) -> None:
        for messages in scan_records(brokers, prefix, spans):
            ids = [((get_header(message, "id") or b"").decode(errors="replace"),) for message in messages]
            self._database.executemany("INSERT OR IGNORE INTO unread VALUES (?)", ids)

    def exclude_from(self, ids: list[str]) -> list[str]:
        query = "SELECT value FROM json_each(?) WHERE NOT EXISTS (SELECT 1 FROM unread WHERE id = value)"
        return [event_id for (event_id,) in self._database.execute(query, (msgspec.json.encode(ids).decode(),))]


class _AuditedConsumer(msgspec.Struct):
    db: ConsumerConnection
    topics: list[str]
    result: ConsumerAudit
    boundary: HistoryBoundary
    had_backfill: bool = False  # at some time during the audit; staged events have no claim and are not in Kafka
    unread_ids: _UnreadIds | None = None  # None without Kafka


class Auditor:
    """Reads the published watermark, then each consumer's unread records, and only then the outcomes.

    In that order, an event below the watermark that is neither unread nor processed is certainly missing.
    """

    def __init__(self, collector: SnapshotCollector, stack: ExitStack) -> None:
        settings = collector.settings
        self.result = AuditResult(checked=[f"the outbox at {settings.database}"])
        self.outbox = stack.enter_context(open_outbox(settings))
        self._prefix = settings.topic_prefix
        snapshot = collector.collect_publisher()
        if snapshot.outbox is None:
            raise TailboxError(snapshot.errors[0].message)
        self.last_stamp = snapshot.outbox.last_stamp
        self._has_gap = bool(find_publisher_gap(snapshot.outbox, snapshot.connector))
        self._published_stamp = find_published_watermark(self.outbox, snapshot.outbox, self._has_gap)
        self._consumers = list(self._open_consumers(settings, stack))
        self.result.consumers = [consumer.result for consumer in self._consumers]
        if self._consumers:
            self._load_unread_ids(collector, stack)
        elif not self.result.not_checked:
            self.result.not_checked.append("No consumer of this outbox was found. Check TAILBOX_CONSUMER_DATABASE_URL.")

    def _open_consumers(self, settings: Settings, stack: ExitStack) -> Iterator[_AuditedConsumer]:
        for database in stack.enter_context(open_consumer_databases(settings, self.result.not_checked.append)):
            for name, topics in database.subscriptions.items():
                if own_topics := [topic for topic in topics if topic.rpartition(".")[0] == self._prefix]:
                    self.result.checked.append(f"consumer {name} at {database.address}")
                    db = database.bind(name)
                    is_starting = bool(subscriptions.list_pending_starts(db))  # so its history is not known yet
                    boundary = HistoryBoundary(db, self.outbox, self._prefix)
                    yield _AuditedConsumer(db, own_topics, ConsumerAudit(name, database.address), boundary, is_starting)

    def _load_unread_ids(self, collector: SnapshotCollector, stack: ExitStack) -> None:
        try:
            for consumer in self._consumers:
                topics = offsets.read_consumer_offsets(consumer.db, collector.brokers, consumer.topics)
                partitions = [partition for topic in topics for partition in iter_partitions(topic)]
                spans = [(p.topic, p.number, p.next_offset, p.next_offset + p.lag) for p in partitions]
                unread_ids = stack.enter_context(closing(_UnreadIds()))
                unread_ids.load(collector.brokers, self._prefix, spans)
                consumer.unread_ids = unread_ids
        except TailboxError as error:
            self.result.not_checked.append(f"{error} Unprocessed events count as unknown.")
        else:
            self.result.checked.append("the records that Kafka still holds for them")

    def add_events(self, aggregate_type: str, ids: list[str]) -> dict[str, Counter[str]]:
        """Count these events in `result`. Returns their outcomes for each consumer that subscribes to them."""
        topic = format_topic_name(self._prefix, aggregate_type)
        subscribers = [consumer for consumer in self._consumers if topic in consumer.topics]
        self.result.event_count += len(ids)
        self.result.unsubscribed_count += 0 if subscribers else len(ids)
        outcomes = {}
        for consumer in subscribers:
            outcomes[consumer.result.name] = counts = self._count_outcomes(consumer, ids)
            consumer.result.counts += counts
        return outcomes

    def _count_outcomes(self, consumer: _AuditedConsumer, ids: list[str]) -> Counter[str]:
        counts = Counter[str]()
        consumer.had_backfill |= backfills.read_backfill(consumer.db) is not None
        for outcome, outcome_ids in processed_events.group_by_outcome(consumer.db, ids).items():
            counts += (
                Counter({outcome: len(outcome_ids)}) if outcome else self._classify_unprocessed(consumer, outcome_ids)
            )
        return counts

    def _classify_unprocessed(self, consumer: _AuditedConsumer, ids: list[str]) -> Counter[str]:
        if consumer.unread_ids is None:
            return Counter(unknown=len(ids))
        absent_ids = consumer.unread_ids.exclude_from(ids)
        counts = Counter(in_flight=len(ids) - len(absent_ids))
        pruned_before = consumers.read_pruned_before(consumer.db)
        excluded_ids = consumer.boundary.find_excluded(absent_ids)
        consumer.had_backfill |= backfills.read_backfill(consumer.db) is not None
        # A row that was pruned in the meantime is not found, and does not count.
        for row in outbox_queries.read_rows(self.outbox, absent_ids):
            if row.id in excluded_ids:
                counts["before_start"] += 1
            elif consumer.had_backfill or (row.stamp and row.stamp > self._published_stamp and not self._has_gap):
                counts["in_flight"] += 1
            elif pruned_before and row.created_at < pruned_before:
                counts["unknown"] += 1
            else:
                counts["missing"] += 1
                if len(consumer.result.missing_examples) < _MAX_EXAMPLES:
                    consumer.result.missing_examples.append(row.id)
        return counts


def audit_outbox(settings: Settings, on_progress: Callable[[int, int], None] = lambda *_: None) -> AuditResult:
    """`on_progress` gets the number of events checked and an estimate of the total."""
    with ExitStack() as stack:
        auditor = Auditor(SnapshotCollector(settings), stack)
        estimate = outbox_queries.estimate_row_count(auditor.outbox)
        for page in outbox_queries.iter_id_pages(auditor.outbox, auditor.last_stamp, _PAGE_ROWS):
            for group in page:
                auditor.add_events(group.aggregate_type, group.ids)
            on_progress(auditor.result.event_count, max(estimate, auditor.result.event_count))
        return auditor.result
