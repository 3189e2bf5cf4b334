"""`health` and `doctor` for a Debezium connector that tailbox did not register."""

from collections.abc import Iterator, Mapping

from tailbox.settings import DATABASE
from tailbox.storage.slots import Slot
from tailbox_cli.connector.rest_client import Connector
from tailbox_cli.diagnostics.checks.database import check_replication_settings, check_wal_retention
from tailbox_cli.diagnostics.checks.doctor import check_debezium_version
from tailbox_cli.diagnostics.checks.publisher import check_connector_state, is_suspended
from tailbox_cli.diagnostics.checks.slot import check_other_slots, check_room, estimate_seconds_to_loss
from tailbox_cli.diagnostics.findings import Finding, Level, Report, build_finding, build_report
from tailbox_cli.diagnostics.snapshot import ExternalSlot, PipelineSnapshot, ServerConfig
from tailbox_cli.formatting import format_bytes, format_duration

# Key, its unsafe values, the level, the consequence, and the safe value.
_UNSAFE_SETTINGS: tuple[tuple[str, tuple[str, ...], Level, str, str], ...] = (
    ("slot.drop.on.stop", ("true",), "critical", "changes made while it is stopped are lost", "false"),
    ("errors.tolerance", ("all",), "critical", "a record that fails is skipped", "none"),
    ("event.processing.failure.handling.mode", ("warn", "skip"), "critical", "a change that fails is skipped", "fail"),
    ("producer.override.acks", ("0", "1"), "critical", "a broker's failure can lose records", "all"),
    (
        "offset.mismatch.strategy",
        ("trust_slot", "trust_greater_lsn"),
        "warning",
        "a recreated slot skips events with no error",
        "no_validation",
    ),
    ("lsn.flush.mode", ("manual",), "warning", "the connector never advances the slot", "connector"),
    ("flush.lsn.source", ("false",), "warning", "the connector never advances the slot", "true"),
)


def _check_heartbeat(config: Mapping[str, str]) -> Finding:
    query_fix = "set heartbeat.action.query=SELECT pg_logical_emit_message(false, 'heartbeat', '')"
    if (interval := config.get("heartbeat.interval.ms", "").strip()) in ("", "0"):
        found = "heartbeats are off, so the slot retains WAL for as long as its tables are quiet"
        return Finding("connector", "heartbeat", "warning", found, f"set heartbeat.interval.ms=10000; {query_fix}")
    if not config.get("heartbeat.action.query") and config.get("lsn.flush.mode") != "connector_and_driver":
        found = "heartbeats write nothing, so the slot may not advance while its tables are quiet"
        return Finding("connector", "heartbeat", "warning", found, query_fix)
    return Finding("connector", "heartbeat", "ok", f"every {interval} ms")


def _check_connector(connector: Connector, debezium_version: str | None) -> Iterator[Finding]:
    fix = "resume the connector" if is_suspended(connector) else "fix the cause, then restart the connector's task"
    yield check_connector_state(connector, fix)
    yield check_debezium_version(debezium_version)
    yield _check_heartbeat(connector.config)
    for key, unsafe_values, level, consequence, safe_value in _UNSAFE_SETTINGS:
        if (value := connector.config.get(key, "").strip().lower()) in unsafe_values:
            yield Finding("connector", "config", level, f"{key} is {value}: {consequence}", f"set {key}={safe_value}")


def _describe_forecast(slot: Slot, wal_bytes_per_second: float | None) -> str:
    if not wal_bytes_per_second:
        return "no WAL was written during this check"
    found = f"while it does not advance, the slot retains {format_bytes(wal_bytes_per_second * 3600)} more each hour"
    seconds_to_loss = estimate_seconds_to_loss(slot, wal_bytes_per_second)
    return found + ("" if seconds_to_loss is None else f", and is lost after {format_duration(seconds_to_loss)}")


def _check_slot(external: ExternalSlot, server: ServerConfig, connector: Connector | None) -> Iterator[Finding]:
    slot, wal_rate = external.slot, external.wal_bytes_per_second
    database = connector and connector.config.get("database.dbname")
    if database and not database.startswith("${") and database != (slot.database if slot else server.database):
        found = f"the connector reads database {database}, and this server has no slot {external.name} for it"
        yield Finding("slot", "reachable", "unknown", found, f"point {DATABASE} at the connector's database")
        return
    yield from check_wal_retention(server)
    yield from check_other_slots(external.slots, slot)
    if slot is None:
        yield from check_replication_settings(server, external.slots, None)
        fix = f"check that {DATABASE} is the connector's server; if the slot was dropped, events since then are lost"
        yield Finding("slot", "gap", "critical", f"slot {external.name} does not exist", fix)
    elif slot.wal_status == "lost" or slot.invalidation_reason:
        found = f"slot {slot.name} is lost ({slot.invalidation_reason or 'wal_removed'})"
        yield Finding("slot", "gap", "critical", found, "drop the slot, and have the connector take a new snapshot")
    else:
        yield check_room(slot, None if slot.active else estimate_seconds_to_loss(slot, wal_rate))
        yield Finding("slot", "forecast", "ok", _describe_forecast(slot, wal_rate))
        found = f"{'a client' if slot.active else 'nothing'} is reading slot {slot.name}"
        level: Level = "warning" if is_suspended(connector) else "critical"
        yield build_finding("connector", "progress", found, is_ok=slot.active, level=level, fix="start the connector")


def check_external(snapshot: PipelineSnapshot) -> Report:
    findings: list[Finding] = []
    if snapshot.connector:
        findings += _check_connector(snapshot.connector, snapshot.debezium_version)
    if snapshot.external_slot and snapshot.server:
        findings += _check_slot(snapshot.external_slot, snapshot.server, snapshot.connector)
    return build_report(snapshot, findings)
