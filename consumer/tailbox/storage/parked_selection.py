"""Operators' queries on parked events. They span the consumers of a database, and are safe while those run."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, Literal
from uuid import UUID

import msgspec
import psycopg
from psycopg.rows import dict_row

from tailbox.clients.postgres import Connection
from tailbox.storage.parked_events import LATE_ERROR_CLASS, build_head_subquery

type ParkedState = Literal["retrying", "early", "stuck", "behind", "late"]

_STATE = f"""
    CASE WHEN p.is_late THEN 'late' WHEN p.seq <> {build_head_subquery("seq", "p.consumer", "p")} THEN 'behind'
         WHEN b.retry_at IS NULL THEN 'stuck' WHEN b.has_version_gap THEN 'early' ELSE 'retrying' END
"""
# The same as conditions, which the planner can run as one join where _STATE needs a lookup for each row.
_HAS_PREDECESSOR = """EXISTS (
    SELECT FROM tailbox.parked_events e WHERE (e.consumer, e.topic, e.aggregate) = (p.consumer, p.topic, p.aggregate)
        AND NOT e.is_late AND (e.queue_version, e.seq) < (p.queue_version, p.seq))"""
_STATE_CONDITIONS = frozendict(
    late="p.is_late",
    behind=f"NOT p.is_late AND {_HAS_PREDECESSOR}",
    stuck=f"NOT p.is_late AND NOT {_HAS_PREDECESSOR} AND b.retry_at IS NULL",
    early=f"NOT p.is_late AND NOT {_HAS_PREDECESSOR} AND b.retry_at IS NOT NULL AND b.has_version_gap",
    retrying=f"NOT p.is_late AND NOT {_HAS_PREDECESSOR} AND b.retry_at IS NOT NULL AND NOT b.has_version_gap",
)
_WITH_SCHEDULE = """
    tailbox.parked_events p LEFT JOIN tailbox.blocked_aggregates b
        ON (b.consumer, b.topic, b.aggregate) = (p.consumer, p.topic, p.aggregate) AND NOT p.is_late
"""


class ParkedSelection(msgspec.Struct, frozen=True, kw_only=True):
    """A filter on parked events. Every field that is set must match, so the default matches all.

    An empty `event_type`, `error_class` or `error_location` matches the events that have none.
    """

    consumer: str | None = None
    event_ids: Sequence[UUID] = ()  # an event matches if it is in `event_ids` or in `seqs`
    seqs: Sequence[int] = ()
    aggregate: str | None = None  # ID or TYPE/ID
    event_type: str | None = None
    error: str | None = None  # a case-insensitive part of the error's first line
    error_class: str | None = None
    error_location: str | None = None
    has_error: bool | None = None
    state: ParkedState | None = None

    @property
    def names_late_events(self) -> bool:
        """Whether it asks for late events. Retrying one breaks the order, so a broad selection must not."""
        return bool(self.event_ids or self.seqs) or self.state == "late" or self.error_class == LATE_ERROR_CLASS


def _build_filter(selection: ParkedSelection) -> tuple[str, dict[str, Any]]:
    """Return a FROM and WHERE clause in which `p` is a selected event, and its parameters."""
    parameters = msgspec.structs.asdict(selection)
    conditions = [
        f"p.{column} = %({column})s" if parameters[column] else f"p.{column} IS NULL"
        for column in ("consumer", "event_type", "error_class", "error_location")
        if parameters[column] is not None
    ]
    if selection.event_ids or selection.seqs:
        parameters |= {"event_ids": list(selection.event_ids), "seqs": list(selection.seqs)}
        conditions.append("(p.event_id = ANY (%(event_ids)s::uuid[]) OR p.seq = ANY (%(seqs)s::bigint[]))")
    if selection.aggregate is not None:
        aggregate_type, _, key = selection.aggregate.partition("/")
        parameters |= {
            "aggregate": selection.aggregate.encode(errors="surrogateescape"),
            "aggregate_type": aggregate_type,
            "key": key.encode(errors="surrogateescape") or None,
        }
        conditions.append(
            "(p.aggregate = %(aggregate)s"
            " OR p.aggregate = %(key)s::bytea AND split_part(p.topic, '.', -1) = %(aggregate_type)s)"
        )
    if selection.error is not None:
        conditions.append("strpos(lower(split_part(p.error, chr(10), 1)), lower(%(error)s)) > 0")
    if selection.has_error is not None:
        conditions.append(f"p.error IS {'NOT NULL' if selection.has_error else 'NULL'}")
    if selection.state is not None:
        conditions.append(_STATE_CONDITIONS[selection.state])
    tables = "tailbox.parked_events p" if selection.state is None else _WITH_SCHEDULE
    return f"FROM {tables} WHERE {' AND '.join(conditions) or 'true'}", parameters


def list_selected(
    connection: Connection, selection: ParkedSelection, limit: int, *, with_value: bool
) -> list[dict[str, Any]]:
    """Return the oldest `limit` events. `headers` is packed; `unpack_headers` reads it."""
    selected, parameters = _build_filter(selection)
    query = f"""
        SELECT p.seq, p.event_id, p.consumer, p.topic, p.partition, p.record_offset, p.key, p.headers, p.event_type,
               CASE WHEN %(with_value)s THEN p.value END AS value, p.created_at, p.parked_at, p.attempts, p.error,
               p.error_class, p.error_location, b.retry_at, b.circuit, {_STATE} AS state
        FROM {_WITH_SCHEDULE} WHERE p.seq = ANY (array(SELECT p.seq {selected} ORDER BY p.seq LIMIT %(limit)s))
        ORDER BY p.seq
    """
    parameters |= {"limit": limit, "with_value": with_value}
    return connection.cursor(row_factory=dict_row).execute(query.encode(), parameters).fetchall()


def summarize_selected(
    connection: Connection, selection: ParkedSelection, limit: int
) -> dict[int, tuple[int, datetime, datetime]]:
    """Group by consumer, event type and error. Maps each group's first `seq` to its count, first and last parked_at."""
    selected, parameters = _build_filter(selection)
    query = f"""
        SELECT min(p.seq), count(*), min(p.parked_at), max(p.parked_at) {selected}
        GROUP BY p.consumer, p.event_type, p.error_class, p.error_location, p.error IS NULL
        ORDER BY p.error IS NULL, count(*) DESC LIMIT %(limit)s
    """
    with connection.transaction():
        # Stale statistics would make the planner sort every row, and compiling takes longer than it saves.
        connection.execute("SET LOCAL enable_sort = off; SET LOCAL jit = off")
        rows = connection.execute(query.encode(), parameters | {"limit": limit}).fetchall()
    return {seq: (count, first, last) for seq, count, first, last in rows}


def list_event_types(connection: Connection) -> list[str]:
    query = "SELECT DISTINCT event_type FROM tailbox.parked_events WHERE event_type IS NOT NULL"
    return [event_type for (event_type,) in connection.execute(query)]


def find_selected(connection: Connection, selection: ParkedSelection) -> dict[str, list[int]]:
    """Return the `seq` of each selected event, by consumer: what `retry_events` and `discard_events` take."""
    selected, parameters = _build_filter(selection)
    query = f"SELECT p.consumer, array_agg(p.seq ORDER BY p.seq) {selected} GROUP BY 1 ORDER BY 1"
    return dict(psycopg.Cursor(connection).execute(query.encode(), parameters, binary=True).fetchall())
