"""Logging what batches did: each distinct failure once with its traceback, and then periodic counts."""

import logging
import time
from collections import Counter
from collections.abc import Callable

from tailbox.codec.records import RESET_EVENT_TYPE
from tailbox.consumer.batch.failures import Failure, FailureKind
from tailbox.consumer.batch.result import ParkedRecord
from tailbox.consumer.batch.transaction import CommittedBatch

log = logging.getLogger("tailbox")

# The event type, the exception's class or else the kind of failure, and the handler's line.
type FailureKey = tuple[str | None, str, str | None]

_COUNT_INTERVAL_SECONDS = 30.0
_MAX_REMEMBERED_KEYS = 1000
_EXPECTED_KINDS = (FailureKind.DEFERRED, FailureKind.VERSION_GAP, FailureKind.CIRCUIT_OPEN)


class BatchLog:
    def __init__(self, consumer: str, get_time: Callable[[], float] = time.monotonic) -> None:
        self._consumer = consumer
        self._get_time = get_time
        self._levels: dict[FailureKey, int] = {}
        self._repeat_counts: Counter[FailureKey] = Counter()
        self._counts_due_at = get_time() + _COUNT_INTERVAL_SECONDS
        self._ignored_types = {RESET_EVENT_TYPE}

    def log_commit(self, committed: CommittedBatch) -> None:
        result = committed.result
        if result.late:
            log.warning("Parked %d events as late; see `tailbox parked list --state late`", len(result.late))
        for event_type in {result.events[index].type for index in result.ignored} - self._ignored_types:
            self._ignored_types.add(event_type)
            log.info("No handler for event type %r; such events are recorded as ignored", event_type)
        for parked in result.parked:
            if parked.is_head and parked.failure:
                self._log_failure(parked, parked.failure)
        for event_type in committed.circuit_decision.closed_types:
            log.info("%r events succeed again; retrying those that were delayed", event_type)
        for update in committed.circuit_decision.updates:
            previous = committed.state.circuits.get(update.event_type)
            if previous is None or previous.is_open != update.is_open:
                action = "parking them without a call" if update.is_open else "not counting their attempts"
                log.warning("Every recent %r event failed; %s until one succeeds", update.event_type, action)

    def _log_failure(self, parked: ParkedRecord, failure: Failure) -> None:
        event_type = parked.event.type if parked.event else None
        key = event_type, failure.error.error_class or failure.kind.name.lower(), failure.error.location
        if key in self._levels:
            self._repeat_counts[key] += 1
            return
        if len(self._levels) >= _MAX_REMEMBERED_KEYS:
            self.log_counts(force=True)
            self._levels.clear()
        is_expected = failure.kind in _EXPECTED_KINDS
        self._levels[key] = level = logging.INFO if is_expected else logging.WARNING
        event_id = str(parked.event.id) if parked.event else None
        aggregate_id = parked.record.aggregate[1].decode(errors="replace")
        log.log(
            level,
            "Parked event %s of %s %r: %s",
            event_id,
            parked.record.topic,
            aggregate_id,
            failure.error.text.partition("\n")[0],
            exc_info=None if is_expected else failure.exception,
            extra={**self._get_fields(key), "event_id": event_id, "aggregate_id": aggregate_id},
        )

    def _get_fields(self, key: FailureKey) -> dict[str, str | None]:
        return dict(
            zip(("consumer", "event_type", "error_class", "error_location"), (self._consumer, *key), strict=True)
        )

    def log_counts(self, *, force: bool = False) -> None:
        if not force and self._get_time() < self._counts_due_at:
            return
        self._counts_due_at = self._get_time() + _COUNT_INTERVAL_SECONDS
        for key, count in self._repeat_counts.items():
            event_type, error_class, location = key
            log.log(
                self._levels[key],
                "%d more runs of %r events ended with %s%s; see `tailbox parked summary`",
                count,
                event_type,
                error_class,
                f" at {location}" if location else "",
                extra={**self._get_fields(key), "count": count},
            )
        self._repeat_counts.clear()
