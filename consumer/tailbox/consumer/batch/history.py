"""The steps of a batch for records that are not live first deliveries: resent, late, replayed and ignored ones."""

from collections import Counter
from collections.abc import Collection, Sequence
from operator import attrgetter

from tailbox.codec.records import LATE, MUTED, REPLAYED, RESET, WAS_IGNORED, Record
from tailbox.consumer.batch.plan import BatchPlan
from tailbox.consumer.batch.result import BatchResult
from tailbox.consumer.config import ConsumerConfig
from tailbox.errors import TailboxError
from tailbox.event import Event
from tailbox.storage import effects, ignored_types, parked_events, processed_events, processes, starts
from tailbox.storage.consumer_connection import ConsumerConnection
from tailbox.storage.effects import NewCall

_get_flags = attrgetter("flags")


class ResetFailedError(TailboxError):
    """The on_reset hook of a full replay failed, so none of its events may be applied."""


def has_flags(records: list[Record]) -> bool:
    return any(map(_get_flags, records))


def find_dropped_and_late(db: ConsumerConnection, records: list[Record]) -> tuple[set[int], set[int]]:
    """Return the indexes of the resent records that are repeats or before the start, and of the overtaken records."""
    late = {index for index, record in enumerate(records) if record.flags & LATE}
    resent = [(index, r, r.resend) for index, r in enumerate(records) if r.resend and isinstance(r.event, Event)]
    if not resent:
        return set(), late
    event_ids = {str(record.event.id) for _, record, _ in resent} | {
        str(resend.overtaken_by) for *_, resend in resent if resend.overtaken_by
    }
    by_outcome = processed_events.group_by_outcome(db, list(event_ids))
    known_ids = event_ids.difference(by_outcome.get(None, ()))
    consumer_starts, dropped = starts.read_starts(db), set()
    for index, record in enumerate(records):
        if not isinstance(record.event, Event):
            continue
        event_id = str(record.event.id)
        if record.resend:
            start = starts.find_start(consumer_starts, record.topic, record.key or b"")
            if event_id in known_ids or (start and record.resend.commit_time < start.time):
                dropped.add(index)
                continue
            if str(record.resend.overtaken_by) in known_ids:
                late.add(index)
        known_ids.add(event_id)
    return dropped, late


def find_types_handled_elsewhere(db: ConsumerConnection, plan: BatchPlan, config: ConsumerConfig) -> set[str]:
    """Return the types that `plan` would ignore although another process of the consumer has a handler for them."""
    event_types = {plan.events[index].type for index in plan.ignored if not plan.records[index].flags & RESET}
    if not (event_types := event_types.difference(config.ignore)):
        return set()
    handled_types = {name for process in processes.list_live_processes(db) for name in process.event_types}
    return event_types if processes.ANY_EVENT_TYPE in handled_types else event_types & handled_types


def select_effects(
    db: ConsumerConnection, records: list[Record], calls: Sequence[tuple[NewCall, int]]
) -> list[NewCall]:
    """Return the calls to record. Each of `calls` has the index of a record of the handler call that made it."""
    selected = [(call, records[index].flags) for call, index in calls if not records[index].flags & MUTED]
    if replayed_keys := [call.key for call, flags in selected if flags & REPLAYED]:
        unfinished_keys = effects.prepare_repeats(db.connection, replayed_keys)
        return [call for call, _ in selected if call.key not in unfinished_keys]
    return [call for call, _ in selected]


def store_outcomes(db: ConsumerConnection, result: BatchResult, ignored_on_purpose: Collection[str]) -> None:
    """Park the late records, and keep the counts of ignored events."""
    records = result.records
    if records[0].flags & RESET and result.parked:
        failure = result.parked[0].failure
        raise ResetFailedError(
            f"The on_reset hook of consumer {db.consumer!r} failed, so its replay cannot begin. "
            f"Fix the hook, and start the consumer again.\n{failure.error.text if failure else ''}"
        )
    parked_events.park_late_records(db, [records[index] for index in result.late])
    ignored = (records[index] for index in result.ignored)
    ignored_types.add_records(
        db, (r for r in ignored if not r.flags & (WAS_IGNORED | RESET) and r.event.type not in ignored_on_purpose)
    )
    finished = (records[index] for index in (*result.applied, *result.late, *result.stale))
    ignored_types.subtract_counts(db, Counter(record.event.type for record in finished if record.flags & WAS_IGNORED))
