"""Following a few events from their outbox row, through partition and offset, to their outcome in each consumer."""

import math
from contextlib import ExitStack
from datetime import timedelta
from uuid import UUID

import msgspec
from confluent_kafka import TopicPartition
from confluent_kafka.admin import OffsetSpec

from tailbox.clients.kafka import TIMEOUT_SECONDS, Brokers
from tailbox.clients.scanning import Span, get_header, scan_records
from tailbox.codec.records import format_topic_name
from tailbox.errors import TailboxError
from tailbox.settings import Settings
from tailbox.storage import outbox_queries, scheduled_events
from tailbox.storage.outbox_queries import OutboxRow
from tailbox_cli.consumer_databases import require_aggregate_type
from tailbox_cli.diagnostics.collectors.pipeline import SnapshotCollector
from tailbox_cli.maintenance.audit import Auditor, AuditResult

MAX_EVENTS = 200
# A record's timestamp comes from the publisher's clock, which may be behind the database's.
MAX_CLOCK_SKEW = timedelta(minutes=5)


class RecordLocation(msgspec.Struct):
    partition: int
    offset: int


class EventTrace(msgspec.Struct):
    row: OutboxRow
    topic: str
    records: list[RecordLocation] = []  # more than one if it was sent again
    outcomes: dict[str, str] = {}  # by consumer


def locate_records(brokers: Brokers, prefix: str, traces: list[EventTrace]) -> None:
    """Fill in `records`, by reading each topic from the time of its earliest event."""
    spans: list[Span] = []
    for topic in brokers.describe_topics(trace.topic for trace in traces).values():
        since = min(trace.row.created_at for trace in traces if trace.topic == topic.name) - MAX_CLOCK_SKEW
        spec = OffsetSpec.for_timestamp(max(0, int(since.timestamp() * 1000)))
        request = {TopicPartition(topic.name, number): spec for number in range(topic.partitions)}
        watermarks = brokers.get_watermarks(topic)
        for partition, future in brokers.admin.list_offsets(request, request_timeout=TIMEOUT_SECONDS).items():
            if (answer := brokers.wait_for_result(future)) and answer.offset >= 0:
                spans.append((topic.name, partition.partition, answer.offset, watermarks[partition.partition][1]))
    keys = {trace.row.aggregate_id.encode() for trace in traces}
    traces_by_id = {trace.row.id.encode(): trace for trace in traces}
    for messages in scan_records(brokers, prefix, spans):
        for message in messages:
            if message.key() in keys and (trace := traces_by_id.get(get_header(message, "id") or b"")):
                trace.records.append(RecordLocation(message.partition() or 0, message.offset() or 0))


def trace_events(settings: Settings, ids: list[UUID], aggregate: str | None) -> tuple[AuditResult, list[EventTrace]]:
    """Audit only `ids`, and the latest MAX_EVENTS events of `aggregate`."""
    collector, prefix = SnapshotCollector(settings), settings.topic_prefix
    with ExitStack() as stack:
        auditor = Auditor(collector, stack)
        result, requested_ids = auditor.result, set(map(str, ids))
        # Before the outbox, so that an event that is released in between is found in one of the two.
        scheduled = [event for event_id in ids if (event := scheduled_events.find_event(auditor.outbox, event_id))]
        if aggregate is not None:
            search = outbox_queries.Search(aggregate=aggregate)
            scheduled += scheduled_events.search_events(auditor.outbox, search, MAX_EVENTS)
            requested_ids.update(outbox_queries.search_ids(auditor.outbox, search, MAX_EVENTS, math.inf)[0])
        rows = outbox_queries.read_rows(auditor.outbox, list(requested_ids))
        released_ids = {row.id for row in rows}
        result.scheduled = [event for event in scheduled if str(event.id) not in released_ids]
        absent = sorted(requested_ids - released_ids - {str(event.id) for event in scheduled})
        if aggregate is not None and not rows and not scheduled:
            absent.append(f"of {aggregate}")
            require_aggregate_type(aggregate, collector.brokers.list_topic_names(prefix))
        reasons = "it never committed, or was cancelled or pruned"
        result.not_checked += [f"The outbox has no event {name}: {reasons}." for name in absent]
        traces = []
        for row in rows:
            counts_by_consumer = auditor.add_events(row.aggregate_type, [row.id])
            outcomes = {name: outcome for name, counts in counts_by_consumer.items() for outcome in counts}
            traces.append(EventTrace(row, format_topic_name(prefix, row.aggregate_type), outcomes=outcomes))
    try:
        locate_records(collector.brokers, prefix, traces)
    except TailboxError as error:
        result.not_checked.append(str(error))
    return result, traces
