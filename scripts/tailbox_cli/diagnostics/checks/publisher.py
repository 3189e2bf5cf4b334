"""Health of the connector or the relay."""

from collections.abc import Iterator

from tailbox.storage.outbox import Outbox
from tailbox.storage.publisher_state import Publisher
from tailbox.storage.scheduled_events import ScheduledBacklog
from tailbox.storage.slots import Slot
from tailbox_cli.connector.rest_client import Connector
from tailbox_cli.diagnostics.checks import slot as slot_checks
from tailbox_cli.diagnostics.findings import Finding, Level, build_finding
from tailbox_cli.diagnostics.fixes import format_fix
from tailbox_cli.diagnostics.snapshot import PipelineSnapshot
from tailbox_cli.formatting import format_capped_count, format_count, format_duration

_MAX_BACKLOG_SECONDS = 60.0
_MAX_OVERDUE_SECONDS = 10.0


def is_suspended(connector: Connector | None) -> bool:
    return connector is not None and connector.state in ("PAUSED", "STOPPED")


def check_connector_state(connector: Connector, fix: str) -> Finding:
    found = f"connector {connector.state}, task {connector.task_state or 'absent'}"
    found += f": {connector.cause}" if connector.cause else ""
    is_running = connector.state == connector.task_state == "RUNNING"
    level: Level = "critical" if connector.has_failed else "warning"
    return build_finding("connector", "state", found, is_ok=is_running, level=level, fix=fix)


def _check_progress(snapshot: PipelineSnapshot, publisher: Publisher, slot: Slot, fix: str) -> Finding:
    is_moving = slot_checks.is_slot_moving(publisher)
    if not slot.active:
        level: Level = "warning" if is_suspended(snapshot.connector) and is_moving else "critical"
        return Finding("connector", "progress", level, "nothing is reading the slot", fix)
    moved = f"the slot last moved {format_duration(publisher.seconds_since_confirm or 0)} ago"
    if is_moving:
        return Finding("connector", "progress", "ok", f"the slot is active; {moved}")
    found = f"stalled: {moved}; last heartbeat {format_duration(publisher.heartbeat_age_seconds or 0)} ago"
    if is_suspended(snapshot.connector):
        return Finding("connector", "progress", "warning", found, fix)
    # Without Kafka, the connector is waiting and has no fault of its own.
    if snapshot.has_error("topic"):
        return Finding("topic", "progress", "critical", found, "start the Kafka brokers")
    return Finding("connector", "progress", "critical", found, fix)


def _check_backlog(stage: str, outbox: Outbox, max_age_seconds: float = _MAX_BACKLOG_SECONDS) -> Finding:
    backlog = outbox.backlog
    found = "no undelivered events"
    if backlog.event_count:
        age = format_duration(backlog.oldest_age_seconds)
        found = f"{format_capped_count(backlog.event_count, 'undelivered event')}, the oldest {age} old"
    fix = "fix the other findings first; if there are none, see Sizing in docs/production.md"
    is_ok = backlog.oldest_age_seconds < max_age_seconds
    return build_finding(stage, "backlog", found, is_ok=is_ok, level="warning", fix=fix)


def _check_connector(snapshot: PipelineSnapshot, outbox: Outbox) -> Iterator[Finding]:
    publisher, slot, connector = outbox.publisher, outbox.slot, snapshot.connector
    gaps = list(slot_checks.check_gap(outbox, connector))
    yield from gaps
    command = "resume" if is_suspended(connector) else "restart"
    if snapshot.is_connector_known:
        fix = "tailbox recover" if gaps else format_fix(publisher, command if connector else "register")
        if connector:
            yield check_connector_state(connector, fix)
        else:
            yield Finding("connector", "state", "critical", "the connector does not exist", fix)
    if publisher.drops_metadata:
        found = "the connector's config is from release 0.1.0, so events with metadata are refused"
        yield Finding("connector", "metadata", "warning", found, format_fix(publisher, "register"))
    if slot and not gaps:
        is_moving = slot.active and slot_checks.is_slot_moving(publisher)
        yield slot_checks.check_room(slot, None if is_moving else slot_checks.forecast_slot_loss(snapshot))
        yield from slot_checks.check_awaited_standbys(outbox, slot)
        yield _check_progress(snapshot, publisher, slot, format_fix(publisher, command))
    yield _check_backlog("connector", outbox, max(_MAX_BACKLOG_SECONDS, slot_checks.get_stall_timeout(publisher)))


def _check_relay(outbox: Outbox) -> Iterator[Finding]:
    publisher = outbox.publisher
    if outbox.gap:
        yield Finding("relay", "gap", "critical", f"gap: {outbox.gap}", "tailbox recover")
    if publisher.lease_holder is None or publisher.lease_seconds_left is None:
        yield Finding("relay", "lease", "critical", "no worker holds the lease", "tailbox relay")
    elif publisher.lease_seconds_left <= 0:
        age = format_duration(-publisher.lease_seconds_left)
        found = f"the lease of {publisher.lease_holder} is stuck: it expired {age} ago"
        yield Finding("relay", "lease", "critical", found, "tailbox relay")
    else:
        yield Finding("relay", "lease", "ok", f"{publisher.lease_holder} holds the lease")
    found = f"{format_count(publisher.attempts, 'attempt')}, {publisher.failures:,} failed"
    found += f"; failing now: {publisher.last_error}" if publisher.last_error else ""
    fix = "fix the cause; the relay retries by itself"
    yield build_finding("relay", "sending", found, is_ok=not publisher.last_error, level="critical", fix=fix)
    yield _check_backlog("relay", outbox)


def _check_scheduled(stage: str, backlog: ScheduledBacklog) -> Finding:
    found = format_capped_count(backlog.waiting_count, "scheduled event")
    if backlog.overdue_seconds <= _MAX_OVERDUE_SECONDS:
        return Finding(stage, "scheduled", "ok", f"{found}, none overdue")
    found += f", {backlog.overdue_count:,} overdue by up to {format_duration(backlog.overdue_seconds)}"
    fix = "get the publisher running; if it is, look for 'cannot release scheduled events' in PostgreSQL's log"
    level: Level = "critical" if backlog.overdue_seconds > _MAX_BACKLOG_SECONDS else "warning"
    return Finding(stage, "scheduled", level, found, fix)


def check_publisher(snapshot: PipelineSnapshot, outbox: Outbox) -> Iterator[Finding]:
    yield from slot_checks.check_orphans(snapshot, outbox)
    match outbox.publisher.mode:
        case "connector":
            yield from _check_connector(snapshot, outbox)
        case "relay":
            yield from _check_relay(outbox)
        case None:
            fix = "`tailbox register`, or `tailbox relay`"
            yield Finding("slot", "registered", "critical", "nothing publishes this outbox", fix)
            yield _check_backlog("slot", outbox)
    if snapshot.scheduled and snapshot.scheduled.waiting_count:
        yield _check_scheduled(outbox.publisher.mode or "slot", snapshot.scheduled)
