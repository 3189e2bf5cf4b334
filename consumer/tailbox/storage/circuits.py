"""tailbox.circuits: the event types whose handler fails for every aggregate."""

import msgspec

from tailbox.storage import blocked_aggregates
from tailbox.storage.consumer_connection import ConsumerConnection

# The event type, then the fields of Circuit.
SELECT_ACTIVE = """
    SELECT event_type, state = 'open', probe_at <= now(), probe_count,
           extract(epoch FROM now() - opened_at)::float8, error
    FROM tailbox.circuits WHERE consumer = %(consumer)s AND state <> 'closed'
"""


class Circuit(msgspec.Struct, frozen=True):
    is_open: bool  # new events are parked without a handler call; otherwise only retries are delayed
    is_probe_due: bool = False
    probe_count: int = 0
    age_seconds: float = 0.0
    error: str = ""


class CircuitUpdate(msgspec.Struct, frozen=True):
    """The state of a circuit after a batch in which its handler failed, or in which it parked events."""

    event_type: str
    is_open: bool
    probe_count: int
    probe_delay_seconds: float | None  # None keeps the time of the next probe
    error: str


def read_circuits(db: ConsumerConnection) -> dict[str, Circuit]:
    return {event_type: Circuit(*fields) for event_type, *fields in db.execute(SELECT_ACTIVE)}


def store_circuit(db: ConsumerConnection, update: CircuitUpdate) -> None:
    query = """
        INSERT INTO tailbox.circuits AS c (consumer, event_type, state, probe_at, probe_count, error)
        VALUES (%(consumer)s, %(event_type)s, CASE WHEN %(is_open)s THEN 'open' ELSE 'failing' END,
                clock_timestamp() + coalesce(%(probe_delay_seconds)s::float8, 0) * interval '1 second',
                %(probe_count)s, %(error)s)
        ON CONFLICT (consumer, event_type) DO UPDATE
        SET state = excluded.state, probe_count = excluded.probe_count, error = excluded.error,
            opened_at = CASE WHEN c.state = 'closed' THEN now() ELSE c.opened_at END,
            probe_at = CASE WHEN %(probe_delay_seconds)s::float8 IS NULL THEN c.probe_at ELSE excluded.probe_at END
    """
    db.execute(query, **msgspec.structs.asdict(update))


def close_circuit(db: ConsumerConnection, event_type: str) -> None:
    query = "UPDATE tailbox.circuits SET state = 'closed' WHERE consumer = %(consumer)s AND event_type = %(type)s"
    db.execute(query, type=event_type)


def wake_delayed_aggregates(db: ConsumerConnection) -> None:
    """Make one aggregate due for each circuit that needs a probe, and release those of closed circuits."""
    actionable = """
        SELECT event_type, state = 'closed' FROM tailbox.circuits
        WHERE consumer = %(consumer)s AND (state = 'closed' OR probe_at <= now())
    """
    if not db.execute(actionable).rowcount:
        return
    with db.connection.transaction():
        # A batch that delays aggregates writes the circuit's row, so none can be added while the row is locked.
        for event_type, is_closed in db.execute(f"{actionable} FOR UPDATE SKIP LOCKED").fetchall():
            if is_closed:
                blocked_aggregates.release_from_circuit(db, event_type)
            else:
                blocked_aggregates.wake_probe(db, event_type)
            if not blocked_aggregates.is_any_delayed_by_circuit(db, event_type):
                query = "DELETE FROM tailbox.circuits WHERE consumer = %(consumer)s AND event_type = %(type)s"
                db.execute(query, type=event_type)


def is_any_releasing(db: ConsumerConnection) -> bool:
    return bool(db.execute("SELECT FROM tailbox.circuits WHERE consumer = %(consumer)s AND state = 'closed'").rowcount)
