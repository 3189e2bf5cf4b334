"""`emit` and its async and bulk forms: an INSERT in the caller's transaction, never a commit."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any
from uuid import UUID, uuid7

import msgspec

from tailbox.clients import tracing
from tailbox.codec import payloads
from tailbox.errors import InvalidEvent
from tailbox.event import Event
from tailbox.producer import drivers, validation
from tailbox.producer.metadata import active_tx, encode_metadata, is_emit_muted
from tailbox.storage.event_rows import EventRow, build_inserts


class NewEvent(msgspec.Struct):
    """One event for `emit_many`. The fields are `emit`'s arguments."""

    aggregate_type: str
    aggregate_id: str | int | UUID
    type: str
    payload: Any
    version: int | None = None
    schema_version: int = 1
    metadata: Mapping[str, str] | None = None
    deliver_at: datetime | None = None
    caused_by: Event | None = None


def _build_row(event_id: UUID, event: NewEvent, current_event: Event | None) -> EventRow:
    """Columns that keep their default are left out: they cost nothing, and an older table may lack them."""
    row: EventRow = {
        "id": event_id.hex,
        "aggregatetype": validation.validate_aggregate_type(event.aggregate_type),
        "aggregateid": validation.validate_aggregate_id(event.aggregate_id),
        "type": validation.validate_name("type", event.type),
        "payload": payloads.encode(event.payload),
    }
    if event.version is not None:
        row["aggregate_version"] = validation.validate_integer("version", event.version, 63)
    if event.schema_version != 1:
        row["schema_version"] = validation.validate_integer("schema_version", event.schema_version, 31)
    if traceparent := tracing.get_current_traceparent():
        row["traceparent"] = traceparent
    if event.caused_by is not None and not isinstance(event.caused_by, Event):
        raise InvalidEvent(f"caused_by must be a tailbox.Event, got {event.caused_by!r:.60}.")
    if metadata := encode_metadata(event.metadata, event.caused_by or current_event):
        row["metadata"] = metadata
    if event.deliver_at is not None:
        row["deliver_at"] = validation.validate_deliver_at(event.deliver_at)
    return row


def _build_rows(tx: Any, events: Iterable[NewEvent]) -> tuple[list[UUID], list[EventRow]]:
    """Validate every event before any is inserted. `tx` is the transaction of the running handler, or None."""
    current_event = None if tx is None else tx.current_event
    event_ids, rows = [], []
    for event in events:
        if not isinstance(event, NewEvent):
            raise InvalidEvent(f"events must contain only tailbox.NewEvent, got a {type(event).__name__}.")
        event_ids.append(event_id := uuid7())
        rows.append(_build_row(event_id, event, current_event))
    is_muted = is_emit_muted.get()
    return event_ids, [] if is_muted and is_muted() else rows


def emit_many(connection: Any, events: Iterable[NewEvent]) -> list[UUID]:
    """Add `events` to the connection's transaction, in order and in one round trip. Returns their ids."""
    if drivers.is_handler_tx(connection.__class__):
        event_ids, rows = _build_rows(connection, events)
        connection.queue_events(rows)
        return event_ids
    event_ids, rows = _build_rows(active_tx.get(), events)
    for statement, parameters in build_inserts(rows):
        drivers.execute(connection, statement, parameters)
    return event_ids


async def aemit_many(connection: Any, events: Iterable[NewEvent]) -> list[UUID]:
    """`emit_many` for an asynchronous connection."""
    if drivers.is_handler_tx(connection.__class__):
        return emit_many(connection, events)
    event_ids, rows = _build_rows(active_tx.get(), events)
    for statement, parameters in build_inserts(rows):
        await drivers.aexecute(connection, statement, parameters)
    return event_ids


def emit(
    connection: Any,
    aggregate_type: str,
    aggregate_id: str | int | UUID,
    type: str,
    payload: Any,
    *,
    version: int | None = None,
    schema_version: int = 1,
    metadata: Mapping[str, str] | None = None,
    deliver_at: datetime | None = None,
    caused_by: Event | None = None,
) -> UUID:
    """Add an event to the connection's transaction, and return its id.

    `connection` is a psycopg or psycopg2 connection, a SQLAlchemy session or connection, django.db.connection or a
    handler's tx. With `deliver_at` the event is published at that time. The event inherits the metadata of
    `caused_by`, which inside a handler defaults to the handler's event.
    """
    event = NewEvent(
        aggregate_type, aggregate_id, type, payload, version, schema_version, metadata, deliver_at, caused_by
    )
    return emit_many(connection, (event,))[0]


async def aemit(
    connection: Any,
    aggregate_type: str,
    aggregate_id: str | int | UUID,
    type: str,
    payload: Any,
    *,
    version: int | None = None,
    schema_version: int = 1,
    metadata: Mapping[str, str] | None = None,
    deliver_at: datetime | None = None,
    caused_by: Event | None = None,
) -> UUID:
    """`emit` for async psycopg, asyncpg and async SQLAlchemy."""
    event = NewEvent(
        aggregate_type, aggregate_id, type, payload, version, schema_version, metadata, deliver_at, caused_by
    )
    return (await aemit_many(connection, (event,)))[0]
