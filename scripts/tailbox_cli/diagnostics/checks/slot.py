"""Health of the replication slots: gaps, retained WAL, standbys and orphans."""

import math
from collections.abc import Iterator

from tailbox.storage.outbox import Outbox
from tailbox.storage.publisher_state import Publisher
from tailbox.storage.slots import Slot
from tailbox_cli.connector.gaps import find_publisher_gap
from tailbox_cli.connector.rest_client import Connector
from tailbox_cli.diagnostics.findings import Finding, build_finding
from tailbox_cli.diagnostics.snapshot import PipelineSnapshot
from tailbox_cli.formatting import format_bytes, format_duration

_HEARTBEAT_TIMEOUT_SECONDS = 15.0
_LARGE_WAL_BYTES = 10 * 10**9
_FORECAST_HORIZON_SECONDS = 30 * 86400


def get_stall_timeout(publisher: Publisher) -> float:
    """The slot moves once per offset flush, which is a minute unless the workers were tuned."""
    return max(_HEARTBEAT_TIMEOUT_SECONDS, 3 * min(publisher.confirm_interval_seconds or 60, 60))


def is_slot_moving(publisher: Publisher) -> bool:
    has_heartbeat = (publisher.heartbeat_age_seconds or 0) <= _HEARTBEAT_TIMEOUT_SECONDS
    return has_heartbeat and (publisher.seconds_since_confirm or 0) <= get_stall_timeout(publisher)


def estimate_seconds_to_loss(slot: Slot | None, wal_bytes_per_second: float | None) -> float | None:
    """The time until `slot` is invalidated if it stays where it is."""
    if slot is None or slot.safe_wal_bytes is None or not wal_bytes_per_second or wal_bytes_per_second < 0:
        return None
    return max(0, slot.safe_wal_bytes) / wal_bytes_per_second


def forecast_slot_loss(snapshot: PipelineSnapshot) -> float | None:
    """The seconds until the publisher's slot is invalidated, if it stalls and WAL is written at the recent rate."""
    wal_rate = snapshot.external_slot.wal_bytes_per_second if snapshot.external_slot else None
    if snapshot.outbox and (publisher := snapshot.outbox.publisher).seconds_since_confirm:
        wal_rate = (publisher.wal_bytes_since_confirm or 0) / publisher.seconds_since_confirm
    return estimate_seconds_to_loss(snapshot.slot, wal_rate)


def check_room(slot: Slot, seconds_to_loss: float | None) -> Finding:
    """`seconds_to_loss` is None for a slot that is moving."""
    retained_bytes = slot.retained_bytes or 0
    found = f"retains {format_bytes(retained_bytes)} of WAL, lag {format_bytes(slot.lag_bytes or 0)}"
    found += f", wal_status {slot.wal_status}; "
    fix = (
        "get the connector reading; for more room, ALTER SYSTEM SET max_slot_wal_keep_size and SELECT pg_reload_conf()"
    )
    if slot.safe_wal_bytes is None:
        found += "no limit but the disk"
        return build_finding("slot", "room", found, is_ok=retained_bytes < _LARGE_WAL_BYTES, level="warning", fix=fix)
    found += f"{format_bytes(max(0, slot.safe_wal_bytes))} of room left"
    seconds = math.inf if seconds_to_loss is None else seconds_to_loss
    if seconds < _FORECAST_HORIZON_SECONDS:
        found += f", lost in about {format_duration(seconds)} at the current WAL rate"
    free_share = slot.safe_wal_bytes / max(1, slot.safe_wal_bytes + retained_bytes)
    return build_finding(
        "slot",
        "room",
        found,
        is_ok=free_share >= 0.5 and seconds > 86400,
        level="critical" if free_share < 0.1 or seconds < 3600 else "warning",
        fix=fix,
    )


def check_awaited_standbys(outbox: Outbox, slot: Slot) -> Iterator[Finding]:
    physical_slots = {other.name: other for other in outbox.slots if other.database is None}
    for name in outbox.synchronized_standby_slots if slot.failover else ():
        standby = physical_slots.get(name)
        if standby is None:
            state = "does not exist"
        elif not standby.active:
            state = "has no standby on it"
        elif standby.retained_bytes and not is_slot_moving(outbox.publisher):
            state = "is behind"
        else:
            continue
        remaining = ",".join(other for other in outbox.synchronized_standby_slots if other != name)
        fix = (
            f"start that standby, or remove {name}: "
            f"ALTER SYSTEM SET synchronized_standby_slots = '{remaining}'; SELECT pg_reload_conf();"
        )
        found = f"the stream waits for the physical slot {name}, which {state}"
        yield Finding("slot", "standby", "critical", found, fix)


def _describe_orphan(slot: Slot) -> str:
    return f"slot {slot.name} is orphaned, and retains {format_bytes(slot.retained_bytes or 0)} of WAL"


def check_other_slots(slots: list[Slot], own_slot: Slot | None) -> Iterator[Finding]:
    for slot in slots:
        # Other databases' slots are reported only once they threaten the shared disk.
        is_relevant = slot.is_in_current_database or (slot.retained_bytes or 0) > _LARGE_WAL_BYTES / 10
        if slot != own_slot and not slot.active and is_relevant:
            fix = f"if nothing will read it again: SELECT pg_drop_replication_slot('{slot.name}');"
            yield Finding("slot", "orphan", "warning", _describe_orphan(slot), fix)


def check_orphans(snapshot: PipelineSnapshot, outbox: Outbox) -> Iterator[Finding]:
    slot = outbox.slot
    own_slot = slot if slot and slot.is_in_current_database and outbox.publisher.mode == "connector" else None
    if own_slot and snapshot.is_connector_known and not snapshot.connector:
        fix = "`tailbox register` to resume, or `tailbox unregister` to remove it"
        yield Finding("slot", "orphan", "critical", _describe_orphan(own_slot), fix)
    yield from check_other_slots(outbox.slots, own_slot)


def check_gap(outbox: Outbox, connector: Connector | None) -> Iterator[Finding]:
    if gap := find_publisher_gap(outbox, connector):
        reason = outbox.slot and outbox.slot.invalidation_reason
        yield Finding("slot", "gap", "critical", gap + (f" ({reason})" if reason else ""), "tailbox recover")
    elif outbox.publisher.pending_step:
        found = "a register or recover is in progress, or was interrupted"
        yield Finding("slot", "gap", "critical", found, "tailbox recover")
