"""tailbox.effects, the calls that handlers recorded, and the names that dispatchers have registered.

An aggregate's head is its oldest unconfirmed call, and only a head is ever claimed. `due_at` is when a row may be
claimed: for a running call the end of its lease, and NULL for a call that waits for an operator.
"""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, Literal
from uuid import UUID

import msgspec
import psycopg
from psycopg.rows import dict_row, tuple_row

from tailbox.clients.postgres import COUNT_LIMIT, Connection, fetch_value
from tailbox.storage.pruning import delete_by_page

type State = Literal["pending", "sent", "confirmed"]

TIMEOUT_ERROR = "TimeoutError: the call exceeded its timeout"
STILL_RUNNING_ERROR = TIMEOUT_ERROR + " and is still running"
REGISTRATION_INTERVAL_SECONDS = 10
_REGISTRATION_TTL_SECONDS = 3 * REGISTRATION_INTERVAL_SECONDS

# Whoever changes a consumer's calls takes this lock first, so that deferring a call cannot race with confirming its
# predecessor. Statistics lag behind a backlog, so the planner must be kept to the indexes.
_BEGIN = """
    SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; SET LOCAL enable_sort = off;
    SET LOCAL enable_hashjoin = off; SET LOCAL enable_mergejoin = off; SET LOCAL jit = off;
    SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off';
    SELECT pg_advisory_xact_lock(hashtext('tailbox.effects'), hashtext(%(consumer)s))
"""

_HEAD_SEQ = """(
    SELECT h.seq FROM tailbox.effects h
    WHERE (h.consumer, h.aggregate_type, h.aggregate_id) = (e.consumer, e.aggregate_type, e.aggregate_id)
      AND h.state <> 'confirmed'
    ORDER BY h.consumer, h.aggregate_type, h.aggregate_id, h.seq LIMIT 1)
"""

_IN_SCOPE = """
    e.consumer = %(consumer)s AND e.state <> 'confirmed' AND e.name = ANY (%(names)s::text[])
    AND (%(event_ids)s::uuid[] IS NULL OR e.event_id = ANY (%(event_ids)s::uuid[]))
"""

# A confirmation counts even after the lease was lost, since the call did happen.
_STORE_OUTCOMES = """
    UPDATE tailbox.effects e
    SET state = o.state, due_at = now() + o.delay_seconds * interval '1 second', error = o.error,
        lease = CASE WHEN o.is_running THEN e.lease END, attempts = e.attempts - o.refunded_attempts,
        confirmed_at = CASE WHEN o.state = 'confirmed' THEN now() END
    FROM json_to_recordset(%(outcomes)s::json) o(seq bigint, lease uuid, state text, delay_seconds float8, error text,
                                                 refunded_attempts integer, is_running boolean)
    WHERE e.seq = o.seq AND (e.lease = o.lease OR (o.state = 'confirmed' AND e.confirmed_at IS NULL))
"""

_WAKE_SUCCESSORS = f"""
    UPDATE tailbox.effects SET due_at = created_at
    WHERE seq = ANY (array(SELECT {_HEAD_SEQ} FROM tailbox.effects e WHERE e.seq = ANY (%(confirmed_seqs)s::bigint[])))
      AND due_at > now() AND attempts = 0 AND error IS NULL
"""

# Due calls that are not heads are deferred, or each round would scan them again. _WAKE_SUCCESSORS brings them back;
# the delay matters only if the predecessor is deleted or confirmed by hand.
_CLAIM = f"""
    WITH due AS MATERIALIZED (
        SELECT e.seq, e.name, e.state, e.seq = {_HEAD_SEQ} AS is_head
        FROM (SELECT * FROM tailbox.effects e
              WHERE {_IN_SCOPE} AND e.due_at <= now() AND e.seq <> ALL (%(active_seqs)s::bigint[])
              ORDER BY e.due_at, e.seq LIMIT %(scan_rows)s) e
    ), heads AS (
        SELECT seq, state, row_number() OVER () AS rank,
               bool_and(name = ANY (%(prefetch_names)s::text[])) OVER (ROWS UNBOUNDED PRECEDING) AS can_prefetch
        FROM due WHERE is_head
    ), deferred AS (
        UPDATE tailbox.effects SET due_at = now() + interval '5 minutes'
        WHERE seq = ANY (array(SELECT seq FROM due WHERE NOT is_head)) RETURNING seq
    ), claimed AS (
        UPDATE tailbox.effects e
        SET state = 'sent', lease = %(lease)s, attempts = e.attempts + 1,
            due_at = clock_timestamp() + (%(lease_seconds)s::jsonb ->> e.name)::float8 * interval '1 second'
        FROM heads
        WHERE e.seq = heads.seq AND (rank <= %(claim_limit)s OR rank <= %(prefetch_limit)s AND can_prefetch)
        RETURNING e.seq, e.lease, e.name, heads.state = 'sent' AS is_in_doubt, e.key, e.payload, e.event_id,
                  e.aggregate_type, e.aggregate_id, e.attempts AS attempt
    )
    SELECT (SELECT coalesce(json_agg(claimed), '[]')::text FROM claimed), (SELECT count(*) FROM deferred)
"""


class Scope(msgspec.Struct, frozen=True):
    """The calls that one dispatcher may claim."""

    consumer: str
    lease_seconds: Mapping[str, float]  # by effect name
    prefetch_names: Sequence[str] = ()  # effects that may be claimed before a worker is free
    event_ids: Sequence[UUID] | None = None


class NewCall(msgspec.Struct, gc=False):
    key: UUID
    name: str
    event_id: UUID
    aggregate_type: str
    aggregate_id: str
    payload: str


class ClaimedCall(msgspec.Struct, gc=False):
    seq: int
    lease: str
    name: str
    is_in_doubt: bool  # an earlier attempt has an unknown outcome
    key: str
    payload: str
    event_id: UUID
    aggregate_type: str
    aggregate_id: str
    attempt: int


class Outcome(msgspec.Struct, gc=False):
    seq: int
    lease: str
    state: State
    delay_seconds: float | None = None  # None: waits for an operator, unless it is confirmed
    error: str | None = None
    refunded_attempts: int = 0
    is_running: bool = False  # keeps the lease, for `delay_seconds` more


class EffectBacklog(msgspec.Struct):
    """The unconfirmed calls of one effect. Counts stop at COUNT_LIMIT."""

    name: str
    unconfirmed_count: int
    stuck_count: int  # wait for an operator
    timed_out_count: int  # their last attempt exceeded its timeout
    oldest_seconds: float
    is_registered: bool  # a running process has this effect


_CLAIMED_CALLS = msgspec.json.Decoder(list[ClaimedCall])


def _format_array(values: Sequence[object]) -> str:
    """An array literal of integers or UUIDs. psycopg's own list adaptation costs more than the statement."""
    return "{" + ",".join(map(str, values)) + "}"


def _get_scope_parameters(scope: Scope) -> dict[str, Any]:
    event_ids = None if scope.event_ids is None else _format_array(scope.event_ids)
    return {"consumer": scope.consumer, "names": list(scope.lease_seconds), "event_ids": event_ids}


def insert_calls(connection: Connection, consumer: str, calls: Sequence[NewCall]) -> None:
    """Record calls in a batch's transaction, in the order given."""
    columns = "consumer, key, name, event_id, aggregate_type, aggregate_id, payload"
    with psycopg.Cursor(connection).copy(f"COPY tailbox.effects ({columns}) FROM STDIN") as copy:
        for call in calls:
            copy.write_row((consumer, *msgspec.structs.astuple(call)))


def prepare_repeats(connection: Connection, keys: Sequence[UUID]) -> set[UUID]:
    """Delete the confirmed calls with these keys, so that a replay can record them again. Returns the other ones."""
    query = """
        WITH deleted AS (DELETE FROM tailbox.effects WHERE key = ANY (%(keys)s) AND state = 'confirmed')
        SELECT key FROM tailbox.effects WHERE key = ANY (%(keys)s) AND state <> 'confirmed'
    """
    return {key for (key,) in psycopg.Cursor(connection, row_factory=tuple_row).execute(query, {"keys": list(keys)})}


def store_outcomes_and_claim(
    connection: Connection,
    scope: Scope,
    outcomes: Sequence[Outcome],
    *,
    lease: UUID,
    claim_limit: int,
    prefetch_limit: int,
    scan_rows: int,
    active_seqs: Sequence[int],
) -> tuple[list[ClaimedCall], int]:
    """Store `outcomes`, then mark due heads as `sent`. Returns the claimed calls, and how many calls were deferred.

    It examines at least `scan_rows` due calls, and claims the first `claim_limit` heads, or up to `prefetch_limit` as
    long as all are of `scope.prefetch_names`.

    The statements travel as one query, so they commit durably together, and a frozen client never holds the lock.
    """
    statements = [_BEGIN, *([_STORE_OUTCOMES, _WAKE_SUCCESSORS] if outcomes else []), _CLAIM]
    limit = max(claim_limit, prefetch_limit)
    parameters = _get_scope_parameters(scope) | {
        "outcomes": msgspec.json.encode(outcomes).decode(),
        "confirmed_seqs": _format_array([outcome.seq for outcome in outcomes if outcome.state == "confirmed"]),
        "active_seqs": _format_array(active_seqs),
        "scan_rows": limit and max(limit, scan_rows),
        "claim_limit": claim_limit,
        "prefetch_limit": prefetch_limit,
        "prefetch_names": list(scope.prefetch_names),
        "lease": lease,
        "lease_seconds": msgspec.json.encode(dict(scope.lease_seconds)).decode(),
    }
    cursor = psycopg.ClientCursor(connection).execute(";".join(statements), parameters)
    ((claimed_json, deferred_count),) = cursor.set_result(-1).fetchall()
    return _CLAIMED_CALLS.decode(claimed_json), deferred_count


def release_first_attempts(connection: Connection, consumer: str, lease: UUID) -> None:
    """Undo a claim whose reply was lost. Only after a first attempt is the earlier state known to be `pending`."""
    query = """
        UPDATE tailbox.effects SET state = 'pending', due_at = created_at, lease = NULL, attempts = 0
        WHERE consumer = %(consumer)s AND state <> 'confirmed' AND lease = %(lease)s AND attempts = 1
    """
    psycopg.ClientCursor(connection).execute(f"{_BEGIN}; {query}", {"consumer": consumer, "lease": lease})


def has_runnable_calls(connection: Connection, scope: Scope) -> bool:
    """Whether a call is due, or is running within its timeout."""
    query = f"""
        SELECT EXISTS (
            SELECT FROM tailbox.effects e
            WHERE {_IN_SCOPE} AND e.seq = {_HEAD_SEQ}
              AND (e.due_at <= now() OR e.lease IS NOT NULL AND e.error IS DISTINCT FROM %(still_running)s))
    """
    return bool(fetch_value(connection, query, _get_scope_parameters(scope) | {"still_running": STILL_RUNNING_ERROR}))


def register_names(connection: Connection, consumer: str, names: Sequence[str]) -> None:
    """Record that a running process has these effects. Call it every REGISTRATION_INTERVAL_SECONDS."""
    query = """
        INSERT INTO tailbox.effect_registrations (consumer, name) SELECT %s, unnest(%s::text[])
        ON CONFLICT (consumer, name) DO UPDATE SET heartbeat_at = now()
    """
    connection.execute(query, (consumer, sorted(names)))


def read_backlog(connection: Connection, consumer: str) -> list[EffectBacklog]:
    """Summarize the consumer's unconfirmed calls by effect name."""
    # Read from the end of the due-time index, where stuck, running and delayed calls are, and from its start.
    query = """
        WITH unconfirmed AS NOT MATERIALIZED (
            SELECT seq, name, due_at, created_at, starts_with(error, %(timeout_error)s) AS has_timed_out
            FROM tailbox.effects WHERE consumer = %(consumer)s AND state <> 'confirmed')
        SELECT name, count(*), count(*) FILTER (WHERE due_at IS NULL), count(*) FILTER (WHERE has_timed_out),
            extract(epoch FROM now() - min(created_at))::float8,
            EXISTS (SELECT FROM tailbox.effect_registrations r
                    WHERE r.consumer = %(consumer)s AND r.name = sample.name
                      AND r.heartbeat_at > now() - %(ttl_seconds)s * interval '1 second')
        FROM ((SELECT * FROM unconfirmed ORDER BY due_at, seq LIMIT %(limit)s)
              UNION (SELECT * FROM unconfirmed ORDER BY due_at DESC, seq DESC LIMIT %(limit)s)) sample
        GROUP BY name ORDER BY name
    """
    parameters = {
        "consumer": consumer,
        "timeout_error": TIMEOUT_ERROR,
        "ttl_seconds": _REGISTRATION_TTL_SECONDS,
        "limit": COUNT_LIMIT // 2,
    }
    return [EffectBacklog(*row) for row in connection.execute(query, parameters)]


def list_unconfirmed(connection: Connection, consumer: str | None, limit: int) -> list[dict[str, Any]]:
    """List unconfirmed calls, those that wait for an operator first. `consumer=None` selects every consumer."""
    query = """
        SELECT key, consumer, name, aggregate_type, aggregate_id, event_id, state, due_at IS NULL AS stuck, attempts,
            error, payload
        FROM tailbox.effects WHERE state <> 'confirmed' AND (%(consumer)s::text IS NULL OR consumer = %(consumer)s)
        ORDER BY due_at NULLS FIRST, seq LIMIT %(limit)s
    """
    return connection.cursor(row_factory=dict_row).execute(query, {"consumer": consumer, "limit": limit}).fetchall()


def retry_effects(connection: Connection, keys: Sequence[UUID]) -> int:
    """Record that these calls did not happen, so that they are made again. Running calls are skipped."""
    return _resolve_effects(connection, keys, "state = 'pending', due_at = now(), attempts = 0")


def confirm_effects(connection: Connection, keys: Sequence[UUID]) -> int:
    """Record that these calls happened. Running calls are skipped."""
    return _resolve_effects(connection, keys, "state = 'confirmed', confirmed_at = now()")


def _resolve_effects(connection: Connection, keys: Sequence[UUID], assignments: str) -> int:
    lock = """
        SELECT pg_advisory_xact_lock(hashtext('tailbox.effects'), hashtext(consumer))
        FROM (SELECT DISTINCT consumer FROM tailbox.effects WHERE key = ANY (%s) ORDER BY consumer) consumers
    """
    update = f"""
        UPDATE tailbox.effects SET {assignments}, lease = NULL
        WHERE key = ANY (%s) AND state <> 'confirmed' AND (lease IS NULL OR due_at < now() OR error = %s)
        RETURNING seq
    """
    with connection.transaction():
        connection.execute(lock, (list(keys),))
        seqs = [seq for (seq,) in connection.execute(update, (list(keys), STILL_RUNNING_ERROR))]
        connection.execute(_WAKE_SUCCESSORS, {"confirmed_seqs": _format_array(seqs)})
    return len(seqs)


def delete_confirmed(connection: Connection, consumer: str, before: datetime) -> int:
    """Delete the calls that were confirmed before `before`, and return how many."""
    condition = "consumer = %(consumer)s AND confirmed_at < %(before)s"
    return delete_by_page(connection, "effects", condition, {"consumer": consumer, "before": before})


def delete_consumer_effects(connection: Connection, consumer: str) -> int:
    """Delete all calls of a retired consumer, payloads included, and return how many."""
    connection.execute("DELETE FROM tailbox.effect_registrations WHERE consumer = %s", (consumer,))
    return connection.execute("DELETE FROM tailbox.effects WHERE consumer = %s", (consumer,)).rowcount


def group_keys_by_consumer(connection: Connection, keys: Sequence[UUID]) -> dict[str, list[UUID]]:
    query = "SELECT consumer, array_agg(key) FROM tailbox.effects WHERE key = ANY (%s) GROUP BY 1 ORDER BY 1"
    return dict(connection.execute(query, (list(keys),)).fetchall())
