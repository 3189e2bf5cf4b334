"""The `--json` formats of docs/json.md. Keys may be added, but none is renamed or removed."""

from datetime import UTC, datetime
from typing import Any

lazy from tailbox.storage.scheduled_events import ScheduledEvent
lazy from tailbox.storage.slots import Slot
lazy from tailbox_cli.connector.rest_client import Connector
lazy from tailbox_cli.diagnostics.checks.slot import forecast_slot_loss
lazy from tailbox_cli.diagnostics.findings import Finding, Report
lazy from tailbox_cli.diagnostics.snapshot import ConsumerSnapshot, PipelineSnapshot
lazy from tailbox_cli.maintenance.audit import OUTCOMES, AuditResult
lazy from tailbox_cli.maintenance.effects import UnconfirmedEffect
lazy from tailbox_cli.maintenance.parked import FailureGroup, ParkedEvent
lazy from tailbox_cli.maintenance.prune import TABLES, PruneResult
lazy from tailbox_cli.maintenance.trace import EventTrace

type JsonObject = dict[str, Any]


def _format_value(value: object) -> object:
    return value.astimezone(UTC) if isinstance(value, datetime) else value


def _select_fields(source: object, *names: str) -> JsonObject:
    return {name: _format_value(getattr(source, name)) for name in names}


def format_failure(message: str) -> JsonObject:
    return {"status": "unknown", "error": message}


def _format_finding(finding: Finding) -> JsonObject:
    return {
        "stage": finding.stage,
        "check": finding.check,
        "consumer": finding.consumer,
        "level": finding.level,
        "found": finding.found,
        "expected": finding.expected,
        "fix": finding.fix,
    }


def format_doctor(report: Report) -> JsonObject:
    return {
        "status": report.status,
        "first_broken_stage": report.first_broken_stage,
        "findings": [_format_finding(finding) for finding in report.findings],
    }


def _format_slot(slot: Slot, seconds_to_loss: float | None) -> JsonObject:
    return {
        "name": slot.name,
        "active": slot.active,
        "wal_status": slot.wal_status,
        "retained_bytes": slot.retained_bytes,
        "lag_bytes": slot.lag_bytes,
        "room_bytes": slot.safe_wal_bytes,
        "seconds_to_loss": seconds_to_loss,
    }


def _format_connector(connector: Connector) -> JsonObject:
    return {"state": connector.state, "task_state": connector.task_state, "error": connector.cause}


def _format_publisher(snapshot: PipelineSnapshot) -> JsonObject:
    outbox, scheduled = snapshot.outbox, snapshot.scheduled
    return {
        "name": snapshot.name,
        "mode": "external" if snapshot.external_slot else outbox and outbox.publisher.mode,
        "backlog": outbox
        and {"events": outbox.backlog.event_count, "oldest_seconds": outbox.backlog.oldest_age_seconds},
        "scheduled": scheduled and {"events": scheduled.waiting_count, "overdue_seconds": scheduled.overdue_seconds},
        "slot": snapshot.slot and _format_slot(snapshot.slot, forecast_slot_loss(snapshot)),
        "connector": snapshot.connector and _format_connector(snapshot.connector),
    }


def _format_consumer(consumer: ConsumerSnapshot) -> JsonObject:
    backfill = consumer.backfill
    return {
        "name": consumer.name,
        "database": consumer.database,
        "topics": consumer.topics,
        "lag": consumer.lag,
        "parked": consumer.parked_count,
        "late": consumer.late_count,
        "ignored": {ignored.event_type: ignored.event_count for ignored in consumer.ignored_types},
        "backfill": backfill and {"kind": backfill.kind, "done": backfill.next_index, "total": backfill.record_count},
        "oldest_unapplied_seconds": consumer.oldest_unapplied_seconds,
        "stalled_seconds": consumer.stalled_seconds,
        "open_circuits": sorted(consumer.circuits),
        "stuck_effects": consumer.stuck_effect_count,
        "oldest_effect_seconds": consumer.oldest_effect_seconds,
        "processes": [process.process_id for process in consumer.processes],
    }


def format_health(report: Report) -> JsonObject:
    snapshot = report.snapshot
    counts = snapshot.record_counts
    return format_doctor(report) | {
        "publisher": _format_publisher(snapshot),
        "topics": None if counts is None else [{"name": name, "records": count} for name, count in counts.items()],
        "consumers": [_format_consumer(consumer) for consumer in snapshot.consumers],
    }


def _format_trace(trace: EventTrace) -> JsonObject:
    return _select_fields(trace.row, "id", "aggregate_type", "aggregate_id", "type", "created_at", "committed_at") | {
        "topic": trace.topic,
        "records": [{"partition": record.partition, "offset": record.offset} for record in trace.records],
        "outcomes": trace.outcomes,
    }


def _format_scheduled_event(event: ScheduledEvent) -> JsonObject:
    return _select_fields(event, "id", "aggregate_type", "aggregate_id", "type", "created_at", "deliver_at")


def format_audit(result: AuditResult, traces: list[EventTrace]) -> JsonObject:
    consumers = [
        {
            "consumer": consumer.name,
            "database": consumer.database,
            "counts": {outcome: consumer.counts[outcome] for outcome in OUTCOMES},
            "missing_examples": consumer.missing_examples,
        }
        for consumer in result.consumers
    ]
    return {
        "status": result.status,
        "events": result.event_count,
        "unsubscribed": result.unsubscribed_count,
        "checked": result.checked,
        "not_checked": result.not_checked,
        "consumers": consumers,
        "followed": [_format_trace(trace) for trace in traces],
        "scheduled": [_format_scheduled_event(event) for event in result.scheduled],
    }


def format_prune(result: PruneResult) -> JsonObject:
    return {"deleted": {table: result.deleted[table] for table in TABLES}, "held_back": result.held_back}


def format_parked_event(event: ParkedEvent) -> JsonObject:
    return (
        _select_fields(event, "id", "consumer", "state", "type", "aggregate_id", "topic", "partition", "offset")
        | _select_fields(event, "created_at", "parked_at", "retry_at", "attempts")
        | _select_fields(event, "error", "error_class", "error_location")
    )


def format_parked_record(event: ParkedEvent) -> JsonObject:
    return format_parked_event(event) | {"headers": event.headers, "value": event.payload}


def format_failure_group(group: FailureGroup) -> JsonObject:
    return (
        _select_fields(group.example, "consumer", "type", "error_class", "error_location")
        | _select_fields(group, "count", "first_parked_at", "last_parked_at")
        | {"example": format_parked_event(group.example)}
    )


def format_effect(effect: UnconfirmedEffect) -> JsonObject:
    names = ("key", "consumer", "name", "event_id", "aggregate_type", "aggregate_id", "state", "stuck", "attempts")
    return _select_fields(effect, *names, "error", "payload")
