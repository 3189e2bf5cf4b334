"""tailbox.processed_events, the inbox: a row claims an event for a consumer, and records its outcome."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from operator import attrgetter
from uuid import UUID

import msgspec
import psycopg

from tailbox.clients.libpq import CopyIn
from tailbox.event import Event
from tailbox.storage.consumer_connection import ConsumerConnection, format_id_array
from tailbox.storage.pruning import delete_by_page

_HAS_ID = "consumer = %(consumer)s AND event_id = ANY (%(ids)s::uuid[])"


class DuplicateClaimError(Exception):
    """One of the events has been claimed already, so the batch must look its ids up before it claims them."""


class PendingClaims:
    """Claims that have been sent. The caller may do other work, but not on the connection, before it waits."""

    def __init__(self, copy: CopyIn) -> None:
        self._copy = copy

    def wait(self) -> None:
        try:
            self._copy.wait()
        except psycopg.errors.UniqueViolation:
            raise DuplicateClaimError from None


def send_claims(
    db: ConsumerConnection, events_by_outcome: Mapping[str, Sequence[Event]], now: datetime
) -> PendingClaims:
    columns, last_field = "event_id, consumer, outcome", ""
    get_created_at = attrgetter("created_at")
    newest = max(max(map(get_created_at, events), default=now) for events in events_by_outcome.values())
    # processed_at must not be before created_at. The default is cheaper, and suffices unless a clock is ahead.
    if newest > now:
        columns, last_field = f"{columns}, processed_at", f"\t{newest.isoformat()}"
    copy = CopyIn(db.connection, f"COPY tailbox.processed_events ({columns}) FROM STDIN")
    for outcome, events in events_by_outcome.items():
        if events:
            row_end = f"\t{db.consumer}\t{outcome}{last_field}\n".encode()
            # msgspec formats UUIDs many times faster than str() does.
            id_list = msgspec.json.encode([event.id for event in events])
            copy.write(id_list[2:-2].replace(b'","', row_end) + row_end)
    copy.end()
    return PendingClaims(copy)


def find_claimed(db: ConsumerConnection, event_ids: Sequence[UUID]) -> list[int]:
    """Return the indexes in `event_ids` of those that are claimed."""
    query = """
        SELECT n - 1 FROM unnest(%(ids)s::uuid[]) WITH ORDINALITY AS u(id, n), LATERAL (
            SELECT FROM tailbox.processed_events WHERE consumer = %(consumer)s AND event_id = u.id LIMIT 1) p
    """
    return [index for (index,) in db.execute(query, ids=format_id_array(event_ids))]


def delete_claims(db: ConsumerConnection, event_ids: Sequence[UUID | str]) -> None:
    if event_ids:
        db.execute(f"DELETE FROM tailbox.processed_events WHERE {_HAS_ID}", ids=format_id_array(event_ids))


def claim_as_discarded(db: ConsumerConnection, created_at_by_id: Mapping[UUID, datetime]) -> None:
    """Without a claim, a repeat of a discarded event would be applied."""
    query = """
        INSERT INTO tailbox.processed_events AS p (consumer, event_id, processed_at, outcome)
        SELECT %(consumer)s, id, greatest(created_at, now()), 'discarded'
        FROM unnest(%(ids)b::uuid[], %(times)b::timestamptz[]) u(id, created_at)
        ON CONFLICT (consumer, event_id) DO UPDATE SET outcome = 'discarded' WHERE p.outcome = 'late'
    """
    db.execute(query, ids=list(created_at_by_id), times=list(created_at_by_id.values()))


def group_by_outcome(db: ConsumerConnection, event_ids: Sequence[str]) -> dict[str | None, list[str]]:
    """Group ids by their claim's outcome, `parked`, or None if the consumer has no trace of them."""
    # One statement, so that an event on its way from parked to processed is seen in one of the two.
    query = """
        SELECT outcome, string_agg(id::text, ',') FROM (
            SELECT id, coalesce(
                (SELECT outcome FROM tailbox.processed_events WHERE consumer = %(consumer)s AND event_id = id),
                (SELECT 'parked' FROM tailbox.parked_events WHERE consumer = %(consumer)s AND event_id = id)) AS outcome
            FROM unnest(%(ids)s::uuid[]) id OFFSET 0) outcomes
        GROUP BY outcome
    """
    return {outcome: ids.split(",") for outcome, ids in db.execute(query, ids="{" + ",".join(event_ids) + "}")}


def has_claims_before(db: ConsumerConnection, cutoff: datetime) -> bool:
    query = "SELECT FROM tailbox.processed_events WHERE consumer = %(consumer)s AND processed_at < %(cutoff)s LIMIT 1"
    return bool(db.execute(query, cutoff=cutoff).rowcount)


def delete_claims_before(db: ConsumerConnection, cutoff: datetime) -> int:
    """Call `consumers.advance_pruned_before` first."""
    condition = "consumer = %(consumer)s AND processed_at < %(cutoff)s"
    return delete_by_page(db.connection, "processed_events", condition, {"consumer": db.consumer, "cutoff": cutoff})
