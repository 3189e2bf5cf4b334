"""Telling an outage from bad events, for each event type. No I/O.

A circuit is `failing` after several aggregates have failed in a row: attempts are not counted, and retries are limited
to probes. If the failing calls are also slow it is `open`, and new events are parked without a call.
"""

import threading
from collections.abc import Mapping

import msgspec

from tailbox.codec.records import Aggregate
from tailbox.consumer.batch.failures import Failure, FailureKind
from tailbox.consumer.batch.result import BatchResult, ParkedRecord
from tailbox.consumer.config import ConsumerConfig
from tailbox.storage.circuits import Circuit, CircuitUpdate

_FAILING_AGGREGATE_COUNT = 5
_SLOW_AGGREGATE_COUNT = 3
_SLOW_TOTAL_SECONDS = 2.0
_SLOW_CALL_SECONDS = 0.002
_MAX_PROBE_DELAY_SECONDS = 15.0
# After this, attempts are counted again, so that bad events with no other traffic are not retried for ever.
_MAX_UNCOUNTED_SECONDS = 86_400.0


class CircuitDecision(msgspec.Struct):
    closed_types: list[str] = []
    updates: list[CircuitUpdate] = []
    uncounted_types: set[str] = set()
    # For a circuit that has just tripped, the aggregates whose failures in earlier batches were counted.
    refunds: dict[str, list[Aggregate]] = {}


class _Streak(msgspec.Struct):
    """The failures of one event type since its last success."""

    call_count: int = 0
    call_seconds: float = 0.0
    error_count: int = 0
    counted_aggregates: list[Aggregate] = []

    def is_slow(self, concurrency: int) -> bool:
        """Calls that overlap delay other events only by their share of the time."""
        is_long = self.call_count >= _SLOW_AGGREGATE_COUNT and self.call_seconds >= _SLOW_TOTAL_SECONDS
        return is_long and self.call_seconds / self.call_count >= _SLOW_CALL_SECONDS * concurrency


class CircuitBreaker:
    def __init__(self, config: ConsumerConfig) -> None:
        self._first_delay_seconds, longest_delay_seconds = config.retry_seconds
        self._max_delay_seconds = min(longest_delay_seconds, _MAX_PROBE_DELAY_SECONDS)
        self._concurrency = config.concurrency
        self._streaks: dict[str, _Streak] = {}
        self._lock = threading.Lock()

    def evaluate(self, result: BatchResult, circuits: Mapping[str, Circuit]) -> CircuitDecision:
        """`circuits` are those that were stored when the batch began. Any thread may call this."""
        with self._lock:
            return self._evaluate_result(result, circuits)

    def _evaluate_result(self, result: BatchResult, circuits: Mapping[str, Circuit]) -> CircuitDecision:
        decision = CircuitDecision()
        if not (result.parked or circuits or self._streaks):
            return decision
        last_successes = {result.events[index].type: index for index in result.applied}
        failures: dict[str, list[tuple[ParkedRecord, Failure]]] = {}
        for parked in result.parked:
            event, failure = parked.event, parked.failure
            if parked.is_head and event and failure and parked.index > last_successes.get(event.type, -1):
                failures.setdefault(event.type, []).append((parked, failure))
        for event_type in sorted(last_successes):
            self._streaks.pop(event_type, None)
            if event_type in circuits and event_type not in failures:
                decision.closed_types.append(event_type)
                decision.uncounted_types.add(event_type)
        for event_type in sorted(failures):
            circuit = circuits.get(event_type)
            if circuit and event_type in last_successes:
                decision.closed_types.append(event_type)
                circuit = None
            self._evaluate_failures(event_type, failures[event_type], circuit, decision)
        return decision

    def _evaluate_failures(
        self,
        event_type: str,
        failures: list[tuple[ParkedRecord, Failure]],
        circuit: Circuit | None,
        decision: CircuitDecision,
    ) -> None:
        streak = self._streaks.setdefault(event_type, _Streak())
        calls = [(parked, failure) for parked, failure in failures if failure.call_seconds is not None]
        # A retry that fails again says nothing new, and would keep bad events from ever using up their attempts.
        first_calls = [(parked, failure) for parked, failure in calls if not parked.record.has_failed]
        new_errors = [parked.record.aggregate for parked, failure in first_calls if failure.kind is FailureKind.ERROR]
        streak.call_count += len(first_calls)
        streak.call_seconds += sum(failure.call_seconds or 0 for _, failure in first_calls)
        streak.error_count += len(new_errors)
        is_tripped = first_calls and (
            streak.is_slow(self._concurrency) or streak.error_count >= _FAILING_AGGREGATE_COUNT
        )
        if circuit is None and not is_tripped:
            streak.counted_aggregates += new_errors
            return
        error = calls[-1][1].error.text.partition("\n")[0] if calls else circuit.error if circuit else ""
        is_open = streak.is_slow(self._concurrency) or (circuit is not None and circuit.is_open)
        probe_count, probe_delay_seconds = 0, None
        if circuit is None:
            probe_delay_seconds = min(self._first_delay_seconds, self._max_delay_seconds)
            decision.refunds[event_type], streak.counted_aggregates = streak.counted_aggregates, []
        elif circuit.is_probe_due and calls:
            probe_count = circuit.probe_count + 1
            backoff_seconds = min(self._max_delay_seconds, self._first_delay_seconds * 2 ** min(probe_count, 40))
            # A probe holds up every other event for as long as it takes.
            probe_delay_seconds = max(backoff_seconds, 2 * (calls[-1][1].call_seconds or 0))
        else:
            probe_count = circuit.probe_count
        decision.updates.append(CircuitUpdate(event_type, is_open, probe_count, probe_delay_seconds, error))
        if circuit is None or circuit.age_seconds < _MAX_UNCOUNTED_SECONDS:
            decision.uncounted_types.add(event_type)
