"""Cancelling an event that was emitted with `deliver_at`."""

from typing import Any
from uuid import UUID

from tailbox.errors import InvalidEvent
from tailbox.producer import drivers
from tailbox.storage.scheduled_events import CANCEL_EVENT


def _build_parameters(event_id: UUID | str) -> dict[str, str]:
    try:
        return {"id": UUID(str(event_id)).hex}
    except ValueError:
        raise InvalidEvent(f"event_id must be the UUID that emit returned, got {event_id!r:.60}.") from None


def cancel_event(connection: Any, event_id: UUID | str) -> bool:
    """Cancel a scheduled event in the connection's transaction.

    Returns True if it will never be published, provided that the transaction commits. Returns False if it has been
    released, has been cancelled before, or was never scheduled.
    """
    return bool(drivers.execute(connection, CANCEL_EVENT, _build_parameters(event_id), fetch=True))


async def acancel_event(connection: Any, event_id: UUID | str) -> bool:
    """`cancel_event` for an asynchronous connection."""
    return bool(await drivers.aexecute(connection, CANCEL_EVENT, _build_parameters(event_id), fetch=True))
