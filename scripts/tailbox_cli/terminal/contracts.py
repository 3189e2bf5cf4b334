"""The report of `tailbox contracts check`."""

from tailbox_cli.formatting import format_count
from tailbox_cli.maintenance.contracts.check import ContractReport, EventGroup, UnmatchedName
from tailbox_cli.terminal import output

_RESULT_TEXTS = frozendict(
    accepted="accepted",
    failing="would fail",
    ignored="ignored on purpose",
    no_handler="no handler",
    no_handler_for_version="no handler for this version",
    malformed="malformed",
)


def _format_row(group: EventGroup) -> tuple[object, ...]:
    counts = (f"{count:,}" for count in (group.event_count, group.checked_count, group.failed_count))
    return (group.level, group.topic, group.event_type, group.schema_version, *counts, _RESULT_TEXTS[group.result])


def _format_suggestion(unmatched: UnmatchedName) -> str:
    return f" Did you mean {unmatched.closest_name}?" if unmatched.closest_name not in (None, unmatched.name) else ""


def print_contract_report(report: ContractReport) -> None:
    if report.groups:
        headings = ("level", "topic", "event type", "version", "events", "checked", "failed", "result")
        output.print_renderable(output.build_table(headings, map(_format_row, report.groups)))
    for group in report.groups:
        subject = f"{group.event_type} v{group.schema_version}" if group.event_type else group.topic
        for error in group.errors:
            location = f" at {error.field}" if error.field else ""
            examples = f"{format_count(error.event_count, 'event')}, such as {error.example}"
            output.print_line(f"{subject}{location}: {error.message} ({examples})")
    for handler in report.unmatched_handlers:
        version = "" if handler.schema_version is None else f" v{handler.schema_version}"
        output.print_line(f"The handler for {handler.name}{version} matches no event.{_format_suggestion(handler)}")
    for topic in report.empty_topics:
        output.print_line(f"The topic {topic.name} has no events.{_format_suggestion(topic)}")
    source = "the outbox" if report.source == "outbox" else "Kafka"
    output.print_line(f"{report.status.upper()}: consumer {report.consumer}, checked against {source}.")
