"""`tailbox audit`."""

import sys
from uuid import UUID

import click

from tailbox.settings import Settings
from tailbox_cli.commands import options
from tailbox_cli.formatting import format_count
from tailbox_cli.terminal import json_formats, output
from tailbox_cli.terminal.output import print_line
lazy from tailbox_cli.diagnostics.findings import EXIT_CODES
lazy from tailbox_cli.maintenance.audit import OUTCOMES, AuditResult, ConsumerAudit, audit_outbox
lazy from tailbox_cli.maintenance.trace import EventTrace, trace_events


def _print_trace(trace: EventTrace) -> None:
    row = trace.row
    print_line(f"{row.id}  {row.type}  {row.aggregate_type}/{row.aggregate_id}")
    print_line(f"  outbox: created {row.created_at:%F %T.%f %Z}")
    locations = ", ".join(f"partition {record.partition} offset {record.offset}" for record in trace.records)
    print_line(f"  {trace.topic}: {locations or 'no record found'}")
    for consumer, outcome in trace.outcomes.items():
        print_line(f"  {consumer}: {outcome.replace('_', ' ')}")


def _print_consumer(consumer: ConsumerAudit) -> None:
    counts = consumer.counts
    parts = [f"{counts[o]:,} {o.replace('_', ' ')}" for o in OUTCOMES if counts[o] or o in ("applied", "missing")]
    print_line(f"{consumer.name}: {', '.join(parts)}")
    if counts["missing"]:
        print_line(f"  missing, for example: {', '.join(consumer.missing_examples[:3])}")
        print_line(
            "  fix: `tailbox recover` if `tailbox health` shows a gap in the slot, "
            f"else `tailbox recover --consumer {consumer.name}`"
        )


def _print_result(result: AuditResult) -> None:
    print_line(f"Checked {format_count(result.event_count, 'event')}: {'; '.join(result.checked)}.")
    if result.unsubscribed_count:
        print_line(f"No known consumer reads {result.unsubscribed_count:,} of them.")
    for consumer in result.consumers:
        _print_consumer(consumer)
    for reason in result.not_checked:
        print_line(f"Not checked: {reason}")
    print_line(result.status.upper())


@click.command(short_help="Account for every event, for every consumer.")
@click.option("--event", "ids", type=click.UUID, multiple=True, metavar="ID", help="Follow this event.")
@click.option("--aggregate", metavar="[TYPE/]ID", help="Follow this aggregate's latest 200 events.")
@options.as_json
@options.with_pipeline_settings
def audit(settings: Settings, ids: tuple[UUID, ...], aggregate: str | None, as_json: bool) -> None:
    """Account for every outbox event, for every consumer.

    Exits 0 if fine, 1 if events are parked, 2 if any is missing, 3 if something could not be checked.
    """
    traces: list[EventTrace] = []
    if ids or aggregate is not None:
        result, traces = trace_events(settings, list(ids), aggregate)
    else:
        with output.show_progress_bar("Auditing") as update_progress:
            result = audit_outbox(settings, update_progress)
    if as_json:
        output.print_json(json_formats.format_audit(result, traces))
    else:
        for trace in traces:
            _print_trace(trace)
        for event in result.scheduled:
            print_line(f"{event.id}  {event.type}  {event.aggregate_type}/{event.aggregate_id}")
            print_line(f"  scheduled: due {event.deliver_at:%F %T %Z}")
        _print_result(result)
    sys.exit(EXIT_CODES[result.status])


COMMANDS = (audit,)
