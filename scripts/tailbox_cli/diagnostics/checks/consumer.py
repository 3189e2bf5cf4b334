"""Health of a consumer, judged by its progress."""

from collections.abc import Collection, Iterator

from tailbox.storage.backfills import Backfill
from tailbox_cli.diagnostics.findings import Finding, Level, build_finding
from tailbox_cli.diagnostics.snapshot import ConsumerSnapshot, PartitionProgress, PipelineSnapshot
from tailbox_cli.formatting import find_closest_name, format_capped_count, format_count, format_duration, get_first_line

_HEARTBEAT_TIMEOUT_SECONDS = 15.0
_STALL_SECONDS = 60.0
_MAX_LISTED_TYPES = 10
_MAX_UNREAD_SECONDS = 300.0
_MAX_UNCONFIRMED_SECONDS = 300.0
# "odrer" is this similar to "order", and "order_line" is not.
_MIN_AGGREGATE_TYPE_SIMILARITY = 0.75
# "OrderPlcaed" is this similar to "OrderPlaced", and "OrderPaid" is not.
_MIN_EVENT_TYPE_SIMILARITY = 0.85


def _describe_stall(consumer: ConsumerSnapshot, partition: PartitionProgress) -> tuple[str, str]:
    """The cause, and its fix."""
    owner = next((process for process in consumer.processes if partition.name in process.partitions), None)
    if partition.crash_count > 1:
        return f"its process died {partition.crash_count} times at this offset", "read the consumer's log"
    if not consumer.processes:
        return "no process is running", f"start the consumer; if it is gone for good: tailbox retire {consumer.name}"
    if owner is None:
        return "no running process is assigned this partition", "look for Kafka errors in the consumer's log"
    if owner.seconds_since_heartbeat > _HEARTBEAT_TIMEOUT_SECONDS:
        cause = f"process {owner.process_id} has sent no heartbeat for {format_duration(owner.seconds_since_heartbeat)}"
        return f"{cause}: it is blocked in a handler, or dead", "read its log, and restart it if it is gone"
    if consumer.circuits:
        return f"the handler of {', '.join(consumer.circuits)} fails for every event", "see the circuit finding"
    cause = f"process {owner.process_id} is running but commits nothing"
    return cause, "read its log, and look for lock waits in pg_stat_activity"


def _check_lag(consumer: ConsumerSnapshot) -> Finding:
    if not (lagging := [partition for partition in consumer.partitions or () if partition.lag]):
        return Finding("consumer", "lag", "ok", "no unread records")
    age = max(partition.oldest_unread_seconds for partition in lagging)
    found = f"{format_count(consumer.lag or 0, 'unread record')}, the oldest {format_duration(age)} old"
    if consumer.backfill:
        return Finding("consumer", "lag", "ok", f"{found}, waiting for the backfill")
    slowest = max(lagging, key=lambda partition: partition.stalled_seconds)
    is_unattended = slowest.seconds_since_heartbeat > _HEARTBEAT_TIMEOUT_SECONDS
    if slowest.stalled_seconds > _STALL_SECONDS or is_unattended:
        cause, fix = _describe_stall(consumer, slowest)
        level: Level = "critical" if slowest.stalled_seconds > _STALL_SECONDS else "warning"
        found += f"; {slowest.name} has not moved for {format_duration(slowest.stalled_seconds)}: {cause}"
        return Finding("consumer", "lag", level, found, fix)
    fix = "wait while it catches up; if the lag grows, add processes or raise concurrency"
    return build_finding("consumer", "lag", found, is_ok=age < _MAX_UNREAD_SECONDS, level="warning", fix=fix)


def _check_backfill(consumer: ConsumerSnapshot, backfill: Backfill) -> Finding:
    found = f"{backfill.description}: {backfill.next_index:,} of {format_count(backfill.record_count, 'event')} done"
    if backfill.seconds_since_moved <= _STALL_SECONDS:
        return Finding("consumer", "backfill", "ok", found)
    found += f", and none for {format_duration(backfill.seconds_since_moved)}"
    if consumer.processes:
        return Finding("consumer", "backfill", "critical", found, "read the consumer's log")
    return Finding("consumer", "backfill", "critical", f"{found}: no process is running", "start the consumer")


def _check_late(consumer: ConsumerSnapshot) -> Iterator[Finding]:
    if consumer.late_count:
        found = f"{format_capped_count(consumer.late_count, 'late event')}, which can no longer be applied in order"
        selection = f"--consumer {consumer.name} --state late"
        fix = f"see `tailbox parked list {selection}`, then retry (out of order) or discard them"
        yield Finding("consumer", "late", "warning", found, fix)


def _check_ignored(consumer: ConsumerSnapshot, recent_event_types: Collection[str]) -> Iterator[Finding]:
    # A handler whose type does occur is no typo, however similar: OrderPaid and OrderUnpaid.
    ignored_names = {ignored.event_type for ignored in consumer.ignored_types}
    idle_handlers = set(consumer.event_types).difference(recent_event_types, ignored_names)
    unhandled_types = []
    for ignored in consumer.ignored_types:
        events = format_count(ignored.event_count, f"{ignored.event_type} event")
        if ignored.has_handler:
            found = f"ignored {events} before that type had a handler"
            fix = f"`tailbox replay {consumer.name} --ignored` applies them; add --dismiss to skip them"
            # A running backfill may be applying them.
            yield build_finding("consumer", "ignored", found, is_ok=consumer.backfill, level="warning", fix=fix)
        elif handler := find_closest_name(ignored.event_type, idle_handlers, _MIN_EVENT_TYPE_SIMILARITY):
            found = f"the handler of {handler} matches no recent event; the closest real type is {ignored.event_type}"
            fix = f"if that is a typo, write {ignored.event_type}; if not, add {ignored.event_type} to ignore="
            yield Finding("consumer", "handler", "warning", f"{found}, and it ignored {events}", fix)
        else:
            unhandled_types.append(f"{ignored.event_type} ({ignored.event_count:,})")
    if unhandled_types:
        listed = unhandled_types[:_MAX_LISTED_TYPES] + ["..."] * (len(unhandled_types) > _MAX_LISTED_TYPES)
        yield Finding("consumer", "ignored", "ok", f"types with no handler: {', '.join(listed)}")


def _check_circuits(consumer: ConsumerSnapshot) -> Iterator[Finding]:
    for event_type, circuit in consumer.circuits.items():
        consequence = "its events are parked without a call" if circuit.is_open else "its retries are delayed"
        found = (
            f"the handler of {event_type} has failed for every event for {format_duration(circuit.age_seconds)}, "
            f"so {consequence}: {get_first_line(circuit.error)}"
        )
        fix = "restore what the handler depends on, or deploy a fix; the consumer then catches up by itself"
        yield Finding("consumer", "circuit", "critical" if circuit.is_open else "warning", found, fix)


def _check_parked(consumer: ConsumerSnapshot) -> Finding:
    if (queued_count := consumer.parked_count - consumer.late_count) <= 0 and not consumer.blocked_aggregate_count:
        return Finding("consumer", "parked", "ok", "no aggregate is blocked")
    found = (
        f"{format_capped_count(queued_count, 'parked event')} in "
        f"{format_capped_count(consumer.blocked_aggregate_count, 'aggregate')}, "
        f"{consumer.stuck_aggregate_count:,} of them waiting for an operator; "
        f"the oldest is {format_duration(consumer.oldest_parked_seconds)} old"
    )
    return Finding("consumer", "parked", "warning", found, f"tailbox parked summary --consumer {consumer.name}")


def _check_effects(consumer: ConsumerSnapshot) -> Iterator[Finding]:
    for effect in consumer.effects:
        found = (
            f"{format_count(effect.unconfirmed_count, 'unconfirmed call')} of {effect.name}, "
            f"{effect.stuck_count:,} of them waiting for an operator; "
            f"the oldest is {format_duration(effect.oldest_seconds)} old"
        )
        found += f"; {effect.timed_out_count:,} timed out" if effect.timed_out_count else ""
        is_ok = not (effect.stuck_count or effect.timed_out_count) and effect.oldest_seconds < _MAX_UNCONFIRMED_SECONDS
        fix = f"tailbox effects list --consumer {consumer.name}"
        yield build_finding("consumer", "effects", found, is_ok=is_ok, level="warning", fix=fix)
        if not effect.is_registered:
            found = f"no running process has registered the effect {effect.name}, so its calls are not made"
            fix = f"run a consumer that registers {effect.name}, or give the calls up with `tailbox effects confirm`"
            yield Finding("consumer", "effect_handler", "critical" if consumer.processes else "warning", found, fix)


def _check_topic_names(consumer: ConsumerSnapshot, existing_topics: Collection[str]) -> Iterator[Finding]:
    for topic in consumer.absent_topics:
        prefix, _, aggregate_type = topic.rpartition(".")
        unread = [other.rpartition(".") for other in existing_topics if other not in consumer.topics]
        candidates = [name for other_prefix, _, name in unread if other_prefix == prefix]
        found = f"no event of the aggregate type {aggregate_type} has been published"
        if closest := find_closest_name(aggregate_type, candidates, _MIN_AGGREGATE_TYPE_SIMILARITY):
            fix = f"if that is a typo, write {closest} in aggregates="
            yield Finding("consumer", "subscription", "warning", f"{found}; the closest that has is {closest}", fix)
        else:
            yield Finding("consumer", "subscription", "ok", f"topic {topic} does not exist yet")


def check_consumer(consumer: ConsumerSnapshot, snapshot: PipelineSnapshot) -> Iterator[Finding]:
    if consumer.gap:
        yield Finding("consumer", "gap", "critical", consumer.gap, f"tailbox recover --consumer {consumer.name}")
    elif consumer.partitions is not None:
        yield _check_lag(consumer)
    if consumer.backfill:
        yield _check_backfill(consumer, consumer.backfill)
    yield from _check_topic_names(consumer, snapshot.record_counts or ())
    yield from _check_ignored(consumer, snapshot.recent_event_types)
    yield from _check_circuits(consumer)
    yield _check_parked(consumer)
    yield from _check_late(consumer)
    yield from _check_effects(consumer)
