"""Searching events by id, aggregate or metadata, in two steps: what the databases know, then what takes a scan."""

import copy
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from uuid import UUID

import msgspec

from tailbox.clients.postgres import Connection
from tailbox.codec.records import CAUSATION_KEY, format_topic_name
from tailbox.errors import TailboxError
from tailbox.settings import Settings
from tailbox.storage import outbox_queries, processed_events, scheduled_events
from tailbox.storage.outbox import open_outbox
from tailbox.storage.outbox_history import HistoryBoundary
from tailbox.storage.outbox_queries import OutboxRow, SearchCursor
from tailbox.storage.scheduled_events import ScheduledEvent
from tailbox_cli.consumer_databases import open_consumer_databases, read_database_identity
from tailbox_cli.diagnostics.collectors.pipeline import SnapshotCollector
from tailbox_cli.maintenance.trace import MAX_CLOCK_SKEW, EventTrace, RecordLocation, locate_records

_PAGE_EVENTS = 50
_MAX_CAUSED_EVENTS = 500
_SCAN_SECONDS = 10.0


class SearchResult(msgspec.Struct):
    traces: list[EventTrace]  # in commit order. The outcome is `pending` where none is stored.
    scheduled: list[ScheduledEvent] = []
    older: SearchCursor | None = None  # where to continue, if older rows were not searched
    payload: str | None = None  # only in a search by event id


class CausedEvent(msgspec.Struct):
    row: OutboxRow
    other_database: str | None  # the address of a consumer's database, if the event is in that outbox


class EventDetails(msgspec.Struct):
    """Each by event id."""

    records: dict[str, list[RecordLocation]] | None  # None without Kafka
    caused_events: dict[str, list[CausedEvent]]


def _parse_event_id(text: str) -> list[str]:
    with suppress(ValueError):
        return [str(UUID(text))]
    return []


def _add_stored_outcomes(
    settings: Settings, outbox: Connection, traces: list[EventTrace], on_error: Callable[[str], None]
) -> None:
    with open_consumer_databases(settings, on_error) as databases:
        for database in databases:
            for name, topics in database.subscriptions.items():
                db, subscribed = database.bind(name), {trace.row.id: trace for trace in traces if trace.topic in topics}
                ids_by_outcome = processed_events.group_by_outcome(db, list(subscribed))
                boundary = HistoryBoundary(db, outbox, settings.topic_prefix)
                excluded_ids = boundary.find_excluded(ids_by_outcome.get(None, []))
                for outcome, ids in ids_by_outcome.items():
                    for event_id in ids:
                        fallback = "before_start" if event_id in excluded_ids else "pending"
                        subscribed[event_id].outcomes[name] = outcome or fallback


def search_events(
    settings: Settings, text: str, *, before: SearchCursor | None, with_payload: bool, on_error: Callable[[str], None]
) -> SearchResult:
    """`text` is an event id, an aggregate as ID or TYPE/ID, or a metadata pair as KEY=VALUE."""
    result = SearchResult([])
    with open_outbox(settings) as outbox:
        event_ids = _parse_event_id(text)
        if rows := outbox_queries.read_rows(outbox, event_ids):
            result.payload = outbox_queries.read_payload(outbox, rows[0].id) if with_payload else None
        elif event_ids and (scheduled := scheduled_events.find_event(outbox, UUID(text))):
            result.scheduled = [scheduled]
        else:
            key, separator, value = text.partition("=")
            # Without payloads, metadata is hidden too, and a search by it would reveal it.
            metadata = (key.strip(), [value.strip()]) if separator and with_payload else None
            search = outbox_queries.Search(aggregate=text, metadata=metadata, before=before)
            result.scheduled = [] if before else scheduled_events.search_events(outbox, search, _PAGE_EVENTS)
            ids, result.older = outbox_queries.search_ids(
                outbox, search, _PAGE_EVENTS, time.monotonic() + _SCAN_SECONDS
            )
            rows = outbox_queries.read_rows(outbox, ids)
        result.traces = [EventTrace(row, format_topic_name(settings.topic_prefix, row.aggregate_type)) for row in rows]
        if result.traces:
            _add_stored_outcomes(settings, outbox, result.traces, on_error)
    return result


def _find_caused_events(
    settings: Settings, causes: list[OutboxRow], on_error: Callable[[str], None]
) -> dict[str, list[CausedEvent]]:
    """A handler emits into its own database, so every consumer's outbox is searched too."""
    search = outbox_queries.Search(
        metadata=(CAUSATION_KEY, [row.id for row in causes]),
        created_after=min(row.created_at for row in causes) - MAX_CLOCK_SKEW,
    )
    caused_events = defaultdict(list)
    # The search itself has reported any database that is down.
    with open_outbox(settings) as outbox, open_consumer_databases(settings, lambda _: None) as databases:
        identity = read_database_identity(outbox)
        connections: dict[str | None, Connection] = {None: outbox}
        for database in databases:
            if database.identity != identity and outbox_queries.can_read_outbox(database.connection):
                connections[database.address] = database.connection
        for address, connection in connections.items():
            deadline = time.monotonic() + _SCAN_SECONDS
            ids, older = outbox_queries.search_ids(connection, search, _MAX_CAUSED_EVENTS, deadline)
            if older:
                on_error("The search for caused events stopped at its limit, so some may be missing.")
            for row in outbox_queries.read_rows(connection, ids):
                caused_events[row.metadata[CAUSATION_KEY]].append(CausedEvent(row, address))
    return dict(caused_events)


def find_event_details(
    collector: SnapshotCollector, traces: list[EventTrace], on_error: Callable[[str], None]
) -> EventDetails:
    settings = collector.settings
    details = EventDetails(None, _find_caused_events(settings, [trace.row for trace in traces], on_error))
    located = [copy.replace(trace, records=[]) for trace in traces]
    try:
        locate_records(collector.brokers, settings.topic_prefix, located)
    except TailboxError as error:
        on_error(str(error))
    else:
        details.records = {trace.row.id: trace.records for trace in located}
    return details
