"""tailbox.scheduled_events: events that become outbox rows when they are due."""

from datetime import datetime
from uuid import UUID

import msgspec

from tailbox.clients.postgres import COUNT_LIMIT, Connection, fetch_row, fetch_value, force_index_scans
from tailbox.storage.outbox_queries import Search

# Runs on the application's connection, through any driver. The row lock decides a race with the release.
CANCEL_EVENT = "DELETE FROM tailbox.scheduled_events WHERE id = CAST(CAST(%(id)s AS text) AS uuid) RETURNING id"
# For tests: as if `interval` had passed.
ADVANCE_TIME = """
    UPDATE tailbox.scheduled_events SET deliver_at = deliver_at - CAST(CAST(%(interval)s AS text) AS interval)
"""
RELEASE_DUE = "SELECT tailbox.release_scheduled_events()"


class ScheduledBacklog(msgspec.Struct):
    """Counts stop at COUNT_LIMIT."""

    waiting_count: int
    overdue_count: int
    overdue_seconds: float  # since the earliest event was due; 0 if none is


class ScheduledEvent(msgspec.Struct):
    id: UUID
    aggregate_type: str
    aggregate_id: str
    type: str
    deliver_at: datetime
    created_at: datetime


_SELECT = "SELECT id, aggregatetype, aggregateid, type, deliver_at, created_at FROM tailbox.scheduled_events"


def release_due_events(connection: Connection) -> int:
    """Move a bounded number of due events to the outbox, and return how many."""
    return int(fetch_value(connection, RELEASE_DUE))


def read_backlog(connection: Connection) -> ScheduledBacklog:
    query = """
        SELECT count(*), count(*) FILTER (WHERE deliver_at <= now()),
               greatest(extract(epoch FROM now() - min(deliver_at)), 0)::float8
        FROM (SELECT deliver_at FROM tailbox.scheduled_events ORDER BY deliver_at LIMIT %s) earliest
    """
    with force_index_scans(connection):
        return ScheduledBacklog(*fetch_row(connection, query, (COUNT_LIMIT,)))


def find_event(connection: Connection, event_id: UUID) -> ScheduledEvent | None:
    row = connection.execute(f"{_SELECT} WHERE id = %s", (event_id,)).fetchone()
    return ScheduledEvent(*row) if row else None


def list_next_events(connection: Connection, limit: int) -> list[ScheduledEvent]:
    """List the first `limit` events in release order."""
    return [
        ScheduledEvent(*row) for row in connection.execute(f"{_SELECT} ORDER BY deliver_at, seq LIMIT %s", (limit,))
    ]


def search_events(connection: Connection, search: Search, limit: int) -> list[ScheduledEvent]:
    """List the first `limit` events in release order that match `search`."""
    condition, parameters = search.build_condition()
    # OFFSET 0 prevents a walk of the release index, which would read the table in random order.
    query = f"SELECT * FROM ({_SELECT} WHERE {condition} OFFSET 0) matches ORDER BY deliver_at LIMIT %(limit)s"
    return [ScheduledEvent(*row) for row in connection.execute(query.encode(), parameters | {"limit": limit})]
