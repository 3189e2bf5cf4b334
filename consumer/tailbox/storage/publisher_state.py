"""tailbox.publisher: one row, and the state machine of the process that publishes the outbox.

    unassigned --assign_relay--> relay
    any state --begin_connector_setup--> slot
    slot --record_slot_created--> resend --record_resend_finished--> start --record_connector_started--> connector
    resend, start --begin_slot_creation--> slot
    connector, resend, start --begin_unassign--> slot
    slot, relay --unassign--> unassigned

The other functions keep the state. Besides them, only the SQL function tailbox.heartbeat() writes to the row.
docs/publisher-internals.md has the diagram and the columns.
"""

from collections.abc import Mapping
from datetime import datetime
from typing import Any, Literal, get_args

import msgspec
from psycopg.rows import TupleRow
from psycopg.types.json import Jsonb

from tailbox.clients.postgres import Connection, fetch_value
from tailbox.errors import TailboxError
from tailbox.storage.slots import get_wal_lsn

type Mode = Literal["connector", "relay"]
type PendingStep = Literal["slot", "resend", "start"]
type State = Literal["unassigned", "relay", "slot", "resend", "start", "connector"]

_ALL_STATES: tuple[State, ...] = get_args(State.__value__)
_SETUP_STATES: tuple[State, ...] = ("slot", "resend", "start")
_NO_LEASE = "lease_holder = NULL, lease_until = NULL"
_LEASE_IS_FREE = "(lease_holder IS NULL OR lease_until < now())"
_RENEW_LEASE = "lease_until = now() + %(lease_seconds)s * interval '1 second'"
_RAISE_WATERMARK = "published_stamp = greatest(published_stamp, %(watermark)s)"
# What was published under another prefix is not in this prefix's topics.
_WATERMARK_FOR_PREFIX = "CASE WHEN topic_prefix = %(topic_prefix)s THEN published_stamp ELSE 0 END"


class Cursor(msgspec.Struct):
    """How far publishing from the table has come."""

    cluster_id: str = ""
    published_snapshot: str | None = None  # every commit that is visible in it is published
    batch_snapshot: str | None = None  # the snapshot being published
    stamp: int = 0  # with `seq`, the last acknowledged row
    seq: int = 0
    last_stamp: int = 0
    # `next_watermark` becomes the watermark once every transaction below this id has ended and is published.
    next_watermark: int = 0
    next_watermark_txid: int = 0


class Publisher(msgspec.Struct, kw_only=True):
    """The row, with LSNs as byte counts and times as ages."""

    mode: Mode | None = None
    pending_step: PendingStep | None = None
    name: str | None = None
    topic_prefix: str | None = None
    published_stamp: int = 0  # the watermark: every commit up to this stamp is in Kafka
    pruned_before: datetime | None = None

    config: dict[str, str] | None = None
    config_overrides: dict[str, str] | None = None
    operator_owned: bool = False
    drops_metadata: bool = False  # the connector still has the config of release 0.1.0
    slot_start_lsn: int | None = None
    confirmed_lsn: int | None = None  # the slot's, at the last heartbeat
    heartbeat_age_seconds: float | None = None
    seconds_since_confirm: float | None = None  # since confirmed_lsn last advanced
    wal_bytes_since_confirm: int | None = None
    confirm_interval_seconds: float | None = None

    cursor: Cursor | None = None
    lease_holder: str | None = None
    lease_seconds_left: float | None = None
    attempts: int = 0
    failures: int = 0
    last_error: str | None = None

    adopted_slot: str | None = None
    adopted_lsn: int | None = None

    @property
    def has_live_lease(self) -> bool:
        return (self.lease_seconds_left or 0) > 0


def read_publisher(connection: Connection) -> Publisher:
    query = """
        SELECT to_jsonb(p) || jsonb_build_object(
            'adopted_lsn', adopted_lsn - '0/0', 'slot_start_lsn', slot_start_lsn - '0/0',
            'confirmed_lsn', confirmed_lsn - '0/0',
            'heartbeat_age_seconds', extract(epoch FROM now() - heartbeat_at),
            'seconds_since_confirm', extract(epoch FROM now() - confirmed_at),
            'wal_bytes_since_confirm', %s::bigint - (wal_lsn_at_confirm - '0/0'),
            'confirm_interval_seconds', extract(epoch FROM confirm_interval),
            'lease_seconds_left', extract(epoch FROM lease_until - now()))
        FROM tailbox.publisher p
    """
    return msgspec.convert(fetch_value(connection, query, (get_wal_lsn(connection),)), Publisher)


def _try_update(
    connection: Connection,
    source_states: tuple[State, ...],
    assignments: str,
    *,
    condition: str = "true",
    returning: str = "true",
    **parameters: Any,
) -> TupleRow | None:
    """Update the row if it is in one of `source_states` and `condition` holds. Otherwise return None."""
    states = ", ".join(f"'{state}'" for state in source_states)
    query = f"""
        UPDATE tailbox.publisher SET {assignments}
        WHERE coalesce(pending_step, mode, 'unassigned') IN ({states}) AND {condition} RETURNING {returning}
    """
    return connection.execute(query.encode(), parameters).fetchone()


def _update(connection: Connection, source_states: tuple[State, ...], assignments: str, **parameters: Any) -> None:
    if _try_update(connection, source_states, assignments, **parameters) is None:
        raise TailboxError(
            f"Another process changed tailbox.publisher: expected state {' or '.join(source_states)}. "
            "Run `tailbox health`, then this command again."
        )


# Transitions that change the state.


def assign_relay(connection: Connection, name: str, topic_prefix: str) -> None:
    """Does nothing if the outbox has a publisher."""
    assignments = f"""
        mode = 'relay', name = %(name)s, topic_prefix = %(topic_prefix)s, cursor = NULL,
        published_stamp = {_WATERMARK_FOR_PREFIX}
    """
    _try_update(connection, ("unassigned",), assignments, name=name, topic_prefix=topic_prefix)


def begin_connector_setup(connection: Connection, name: str, topic_prefix: str, *, resend_all: bool) -> bool:
    """Return False, and change nothing, while a relay holds the lease."""
    assignments = f"""
        mode = 'connector', pending_step = 'slot', name = %(name)s, topic_prefix = %(topic_prefix)s, {_NO_LEASE},
        last_error = NULL, published_stamp = {0 if resend_all else _WATERMARK_FOR_PREFIX}
    """
    condition = f"(mode IS DISTINCT FROM 'relay' OR {_LEASE_IS_FREE})"
    row = _try_update(connection, _ALL_STATES, assignments, condition=condition, name=name, topic_prefix=topic_prefix)
    return row is not None


def begin_slot_creation(connection: Connection, last_stamp: int) -> None:
    """A new slot waits for open writers, so every commit up to `last_stamp` precedes it and will be resent."""
    _update(connection, _SETUP_STATES, "pending_step = 'slot', resend_stamp = %(stamp)s", stamp=last_stamp)


def record_slot_created(connection: Connection, start_lsn: int, last_stamp: int) -> None:
    assignments = """
        pending_step = 'resend', cursor = NULL, heartbeat_at = now(), heartbeat_stamp = %(stamp)s,
        slot_start_lsn = '0/0'::pg_lsn + %(lsn)s::numeric, confirmed_lsn = '0/0'::pg_lsn + %(lsn)s::numeric,
        publication_rel_oid = (SELECT r.oid FROM pg_publication_rel r JOIN pg_publication p ON p.oid = r.prpubid
                               WHERE p.pubname = name)
    """
    _update(connection, ("slot",), assignments, lsn=start_lsn, stamp=last_stamp)


def record_resend_finished(connection: Connection) -> None:
    _update(
        connection, ("resend",), "pending_step = 'start', published_stamp = greatest(published_stamp, resend_stamp)"
    )


def record_connector_started(connection: Connection, config: Mapping[str, str] | None) -> None:
    assignments = """
        pending_step = NULL, cursor = NULL, config = %(config)s,
        confirmed_at = now(), confirm_interval = NULL, wal_lsn_at_confirm = pg_current_wal_lsn()
    """
    _update(connection, ("start",), assignments, config=None if config is None else Jsonb(config))


def begin_unassign(connection: Connection, watermark: int) -> None:
    """Store the watermark for the next publisher. With a step pending, tailbox.heartbeat() reports no slot gap."""
    assignments = f"{_RAISE_WATERMARK}, pending_step = CASE mode WHEN 'connector' THEN 'slot' END"
    _update(connection, _ALL_STATES, assignments, watermark=watermark)


def unassign(connection: Connection) -> None:
    assignments = f"""
        mode = NULL, pending_step = NULL, config = NULL, config_overrides = NULL, cursor = NULL,
        operator_owned = false, last_error = NULL, {_NO_LEASE}
    """
    _update(connection, ("slot", "relay", "unassigned"), assignments)


# Transitions that keep the state.


def record_registration(connection: Connection, overrides: Mapping[str, str], *, operator_owned: bool) -> None:
    """An operator's config is unknown here, so none is stored for it."""
    assignments = """
        config_overrides = %(overrides)s, operator_owned = %(operator_owned)s,
        config = CASE WHEN NOT %(operator_owned)s THEN config END
    """
    states: tuple[State, ...] = (*_SETUP_STATES, "connector")
    _update(connection, states, assignments, overrides=Jsonb(dict(overrides)), operator_owned=operator_owned)


def record_config(connection: Connection, config: Mapping[str, str]) -> None:
    """Call it only once the connector runs with `config`."""
    _update(connection, ("connector",), "config = %(config)s", config=Jsonb(config))


def record_adoption(connection: Connection, old_slot: str) -> None:
    """No publisher may start until `old_slot` has confirmed the current LSN."""
    assignments = "adopted_slot = %(slot)s, adopted_lsn = pg_current_wal_insert_lsn()"
    _update(connection, ("unassigned",), assignments, slot=old_slot)


def record_prune(connection: Connection, watermark: int, pruned_before: datetime | None) -> None:
    """Call it before deleting: the tables refuse to delete commits above the stored watermark."""
    assignments = f"{_RAISE_WATERMARK}, pruned_before = greatest(pruned_before, %(pruned_before)s)"
    _update(connection, _ALL_STATES, assignments, watermark=watermark, pruned_before=pruned_before)


def record_sequence_gap(connection: Connection) -> None:
    """The evidence disappears as the sequence advances, so the gap is stored until it is repaired."""
    _update(connection, _ALL_STATES, "has_sequence_gap = true")


def record_sequence_repair(connection: Connection) -> None:
    _update(connection, _ALL_STATES, f"has_sequence_gap = false, cursor = NULL, {_NO_LEASE}")


def acquire_lease(
    connection: Connection, mode: Mode, holder: str, lease_seconds: float, *, force: bool = False
) -> tuple[Cursor, int] | None:
    """Return the cursor and the watermark, or None if the lease is held or `mode` does not publish from the table."""
    row = _try_update(
        connection,
        ("relay",) if mode == "relay" else ("resend",),
        f"lease_holder = %(holder)s, {_RENEW_LEASE}",
        condition="true" if force else f"(lease_holder = %(holder)s OR {_LEASE_IS_FREE})",
        returning="cursor, published_stamp",
        holder=holder,
        lease_seconds=lease_seconds,
    )
    return None if row is None else (msgspec.convert(row[0] or {}, Cursor), row[1])


def renew_lease(connection: Connection, holder: str, lease_seconds: float) -> bool:
    """Return False if `holder` lost the lease."""
    condition = "lease_holder = %(holder)s"
    row = _try_update(
        connection, _ALL_STATES, _RENEW_LEASE, condition=condition, holder=holder, lease_seconds=lease_seconds
    )
    return row is not None


def save_cursor(
    connection: Connection,
    holder: str,
    lease_seconds: float,
    cursor: Cursor,
    watermark: int,
    *,
    attempt_count: int,
    error: str | None,
) -> int | None:
    """Store the cursor and renew the lease. Return this transaction's id, or None if `holder` lost the lease."""
    assignments = f"""
        cursor = %(cursor)s, {_RAISE_WATERMARK}, {_RENEW_LEASE}, attempts = attempts + %(attempt_count)s,
        failures = failures + (%(error)s::text IS NOT NULL)::integer,
        last_error = CASE WHEN %(attempt_count)s > 0 THEN %(error)s ELSE last_error END
    """
    row = _try_update(
        connection,
        ("relay", "resend"),
        assignments,
        condition="lease_holder = %(holder)s",
        returning="pg_current_xact_id()::text::bigint",
        holder=holder,
        lease_seconds=lease_seconds,
        cursor=msgspec.json.encode(cursor).decode(),
        watermark=watermark,
        attempt_count=attempt_count,
        error=error,
    )
    return None if row is None else int(row[0])


def release_lease(connection: Connection, holder: str) -> None:
    _try_update(connection, _ALL_STATES, _NO_LEASE, condition="lease_holder = %(holder)s", holder=holder)


def try_lock_publisher(connection: Connection) -> bool:
    """Take the advisory lock of the commands that change the state, until the end of this transaction."""
    return bool(fetch_value(connection, "SELECT pg_try_advisory_xact_lock(hashtext('tailbox'), hashtext('publisher'))"))
