"""`health`: whether events are being delivered and applied, and whether the slot is safe."""

import copy

from tailbox.settings import DATABASE
from tailbox_cli.diagnostics.checks.consumer import check_consumer
from tailbox_cli.diagnostics.checks.publisher import check_publisher
from tailbox_cli.diagnostics.findings import Finding, Report, build_report
from tailbox_cli.diagnostics.snapshot import PipelineSnapshot
from tailbox_cli.formatting import format_count


def check_health(snapshot: PipelineSnapshot) -> Report:
    findings = list(check_publisher(snapshot, snapshot.outbox)) if snapshot.outbox else []
    if (counts := snapshot.record_counts) is not None:
        topics, records = format_count(len(counts), "topic"), format_count(sum(counts.values()), "record")
        findings.append(Finding("topic", "records", "ok", f"{topics} under {snapshot.topic_prefix}, {records} so far"))
    for consumer in snapshot.consumers:
        findings += [copy.replace(f, consumer=consumer.name) for f in check_consumer(consumer, snapshot)]
    for address in snapshot.unpublished_outboxes:
        found = f"the outbox in the consumers' database {address} holds events, and nothing publishes it"
        fix = f"run `tailbox relay` or `tailbox register` with {DATABASE} set to that database"
        findings.append(Finding("consumer", "registered", "critical", found, fix))
    return build_report(snapshot, findings)
