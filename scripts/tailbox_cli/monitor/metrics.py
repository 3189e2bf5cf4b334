"""A health report as Prometheus metrics."""

from collections.abc import Callable, Iterable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from tailbox.storage.outbox import Outbox
from tailbox.storage.slots import Slot
from tailbox_cli.diagnostics.checks.slot import forecast_slot_loss
from tailbox_cli.diagnostics.findings import EXIT_CODES, Finding, Report, get_worst_level
from tailbox_cli.diagnostics.snapshot import ConsumerSnapshot

# Name without the prefix, help text, and value. A value of None is not exported.
type _Scalar = tuple[str, str, float | None]

_LEVELS_HELP = "0 fine, 1 warning, 2 critical, 3 could not tell"
_CONSUMER_GAUGES: tuple[tuple[str, str, Callable[[ConsumerSnapshot], float | None]], ...] = (
    ("lag", "Unread records", lambda consumer: consumer.lag),
    ("parked", "Parked events", lambda consumer: consumer.parked_count),
    ("backfill_remaining", "Events that a replay, repair or start has left", lambda c: c.backfill_remaining_count),
    ("stuck_effects", "Effects that wait for an operator", lambda consumer: consumer.stuck_effect_count),
    ("oldest_unapplied_seconds", "Age of the oldest unread or parked event", lambda c: c.oldest_unapplied_seconds),
    ("stalled_seconds", "Time that a partition with unread records has not moved", lambda c: c.stalled_seconds),
    ("open_circuits", "Event types whose handler fails for every event", lambda consumer: len(consumer.circuits)),
    ("oldest_effect_seconds", "Age of the oldest unconfirmed effect", lambda consumer: consumer.oldest_effect_seconds),
    ("processes", "Running processes", lambda consumer: len(consumer.processes)),
)


def _iter_slot_scalars(slot: Slot, seconds_to_loss: float | None) -> Iterator[_Scalar]:
    yield "slot_active", "1 while the connector reads the slot", slot.active
    yield "slot_retained_bytes", "WAL that the slot keeps on disk", slot.retained_bytes
    yield "slot_lag_bytes", "WAL that the connector has not confirmed", slot.lag_bytes
    yield "slot_room_bytes", "WAL that can be written before the slot is lost", slot.safe_wal_bytes
    yield "slot_seconds_to_loss", "Time until the slot is lost if it stalls", seconds_to_loss


def _iter_outbox_scalars(outbox: Outbox, seconds_to_loss: float | None) -> Iterator[_Scalar]:
    publisher = outbox.publisher
    yield "backlog_events", "Undelivered events, counted up to 100,000", outbox.backlog.event_count
    yield "oldest_undelivered_seconds", "Age of the oldest undelivered event", outbox.backlog.oldest_age_seconds
    if publisher.mode == "relay":
        yield (
            "relay_lease_seconds",
            "Time left on the lease; not positive if it is stuck",
            publisher.lease_seconds_left or 0,
        )
        yield "relay_attempts_total", "Pages that the relay tried to send", publisher.attempts
        yield "relay_failures_total", "Pages that failed", publisher.failures
    elif outbox.slot:
        yield from _iter_slot_scalars(outbox.slot, seconds_to_loss)
        yield "slot_still_seconds", "Time since the slot last moved", publisher.seconds_since_confirm


def build_metrics(
    report: Report, *, checked_at: float, restart_count: int, latency_quantiles: dict[str, float]
) -> Iterator[Metric]:
    snapshot = report.snapshot

    def build_family(
        metric: str, description: str, labels: list[str], samples: Iterable[tuple[Iterable[str], float]]
    ) -> Metric:
        family_class = CounterMetricFamily if metric.endswith("_total") else GaugeMetricFamily
        family = family_class(f"tailbox_{metric}", description, labels=["name", *labels])
        for label_values, value in samples:
            family.add_metric([snapshot.name, *label_values], value)
        return family

    scalars: list[_Scalar] = [
        ("health", _LEVELS_HELP, EXIT_CODES[report.status]),
        ("checked_timestamp_seconds", "When the last check ended", checked_at),
        ("task_restarts_total", "Restarts of a failed task by this monitor", restart_count),
        *(_iter_outbox_scalars(snapshot.outbox, forecast_slot_loss(snapshot)) if snapshot.outbox else ()),
    ]
    if scheduled := snapshot.scheduled:
        scalars.append(("scheduled_events", "Scheduled events, counted up to 100,000", scheduled.waiting_count))
        scalars.append(("scheduled_overdue_seconds", "Time since the earliest one was due", scheduled.overdue_seconds))
    for metric, description, value in scalars:
        yield build_family(metric, description, [], [] if value is None else [((), value)])

    findings_by_labels: dict[tuple[str, str, str], list[Finding]] = {}
    for finding in report.findings:
        findings_by_labels.setdefault((finding.stage, finding.check, finding.consumer or ""), []).append(finding)
    levels = [(labels, EXIT_CODES[get_worst_level(findings)]) for labels, findings in findings_by_labels.items()]
    yield build_family("finding", _LEVELS_HELP, ["stage", "check", "consumer"], levels)

    record_counts = [([topic], count) for topic, count in (snapshot.record_counts or {}).items()]
    yield build_family("topic_records_total", "Records written", ["topic"], record_counts)
    latencies = [([quantile], seconds) for quantile, seconds in latency_quantiles.items()]
    yield build_family("publication_latency_seconds", "From a row's creation to its record", ["quantile"], latencies)

    for metric, description, get_value in _CONSUMER_GAUGES:
        # One name can be in use in two databases. Its series shows the larger of the two.
        values: dict[tuple[str], float] = {}
        for consumer in snapshot.consumers:
            if (value := get_value(consumer)) is not None:
                values[consumer.name,] = max(value, values.get((consumer.name,), value))
        yield build_family(f"consumer_{metric}", description, ["consumer"], values.items())
