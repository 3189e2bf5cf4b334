"""Replication slots and the WAL. These queries need no tailbox schema and no privilege."""

import msgspec

from tailbox.clients.postgres import Connection, fetch_value
from tailbox.errors import SetupError


class Slot(msgspec.Struct):
    """LSNs are byte counts. `retained_bytes` and `lag_bytes` are None unless wal_level is logical."""

    name: str
    database: str | None  # None for a physical slot
    is_in_current_database: bool
    active: bool
    wal_status: str | None
    invalidation_reason: str | None
    failover: bool
    restart_lsn: int | None
    confirmed_lsn: int | None
    retained_bytes: int | None
    lag_bytes: int | None
    safe_wal_bytes: int | None


def get_wal_lsn(connection: Connection) -> int | None:
    """The current LSN, or None on a standby and where wal_level is not logical: Aurora refuses the call there."""
    if not fetch_value(connection, "SELECT current_setting('wal_level') = 'logical' AND NOT pg_is_in_recovery()"):
        return None
    return int(fetch_value(connection, "SELECT pg_current_wal_insert_lsn() - '0/0'"))


def read_slots(connection: Connection) -> list[Slot]:
    if fetch_value(connection, "SELECT pg_is_in_recovery()"):
        raise SetupError("This server is a standby. Point TAILBOX_DATABASE_URL at the primary.")
    # to_jsonb, because the view's columns differ between versions.
    query = """
        SELECT slot_name, database, database IS NOT DISTINCT FROM current_database(), active, wal_status,
               to_jsonb(s) ->> 'invalidation_reason', coalesce((to_jsonb(s) ->> 'failover')::boolean, false),
               (restart_lsn - '0/0')::bigint, (confirmed_flush_lsn - '0/0')::bigint,
               (wal_lsn - restart_lsn)::bigint, (wal_lsn - confirmed_flush_lsn)::bigint, safe_wal_size
        FROM pg_replication_slots s, (SELECT '0/0'::pg_lsn + %s::numeric) w(wal_lsn) ORDER BY slot_name
    """
    return [Slot(*row) for row in connection.execute(query, (get_wal_lsn(connection),))]


def read_slot(connection: Connection, name: str | None) -> Slot | None:
    return next((slot for slot in read_slots(connection) if slot.name == name), None)


def has_slot_confirmed(connection: Connection, name: str | None, lsn: int | None) -> bool:
    slot = read_slot(connection, name)
    return slot is not None and lsn is not None and (slot.confirmed_lsn or 0) >= lsn
