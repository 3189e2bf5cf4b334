"""Deciding what becomes of each record of a batch before any handler runs. No I/O."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

import msgspec

from tailbox.codec.records import (
    MUTED,
    RESET,
    SKIPS_PRUNED_CHECK,
    SKIPS_VERSION_CHECK,
    Aggregate,
    DecodeHookError,
    Record,
)
from tailbox.consumer.batch.failures import Failure, FailureKind, build_failure
from tailbox.consumer.config import ConsumerConfig
from tailbox.consumer.handlers import Handler
from tailbox.consumer.registry import Registry
from tailbox.event import Event
from tailbox.storage.circuits import Circuit
from tailbox.storage.parked_events import PRUNED_ERROR_PREFIX, ErrorDetails

# How soon another process may take an event for which only that one has a handler.
_HANDOVER_DELAY_SECONDS = 0.5

# A batch handler with the indexes of its events, or None with events that each have a call of their own.
type Step = tuple[Handler | None, Sequence[int]]


class StoredState(msgspec.Struct, frozen=True):
    """What the database says about the records of a batch."""

    duplicates: Collection[int] = ()
    blocked: Collection[Aggregate] = ()
    versions: Mapping[Aggregate, int] = frozendict()
    pruned_before: datetime | None = None
    circuits: Mapping[str, Circuit] = frozendict()
    has_partial_history: bool = False
    has_flags: bool = False  # some record has
    late: Collection[int] = ()
    types_handled_elsewhere: Collection[str] = ()  # by another process of the consumer


class BatchPlan(msgspec.Struct, frozen=True):
    """Collections hold indexes into `records`. A usual record is only in `runnable`."""

    records: list[Record]
    events: list[Any]  # an Event, or None for a malformed record
    handlers: list[Any]  # a Handler, or None
    runnable: Sequence[int]
    duplicates: Collection[int]
    ignored: Collection[int]
    stale: Collection[int]
    failures: Mapping[int, Failure]
    held_from: Mapping[Aggregate, int]  # an aggregate's records are parked from this index on; -1 if it is blocked
    late: Collection[int] = ()
    has_flags: bool = False

    def group_claims(self) -> dict[str, list[Event]]:
        """Return the events to claim, by the outcome that each will have if nothing fails."""
        is_all_runnable = len(self.runnable) == len(self.events)
        return {
            "applied": self.events if is_all_runnable else [self.events[index] for index in self.runnable],
            "ignored": [self.events[index] for index in self.ignored],
            "stale": [self.events[index] for index in self.stale],
            "late": [self.events[index] for index in self.late],
        }


def find_first_occurrences(records: list[Record]) -> list[int]:
    """Return the index of the first record with each event id."""
    first_indexes: dict[int, int] = {}
    for index, record in enumerate(records):
        if type(record.event) is Event:
            first_indexes.setdefault(record.event.id.int, index)
    return list(first_indexes.values())


def plan_batch(
    records: list[Record],
    known_failures: Mapping[int, Failure],
    stored: StoredState,
    config: ConsumerConfig,
    registry: Registry,
) -> BatchPlan:
    events: list[Any] = [record.event for record in records]
    if set(map(type, events)) == {Event}:
        handlers = registry.find_handlers(events)
    else:
        events = [event if type(event) is Event else None for event in events]
        handlers = [event and registry.find_handler(event) for event in events]
    if config.ignore:
        handlers = [None if e and e.type in config.ignore else h for e, h in zip(events, handlers, strict=True)]
    if records and records[0].flags & RESET:
        handlers[0] = registry.reset_handler
    has_stored_state = stored.duplicates or stored.blocked or stored.pruned_before or stored.circuits or stored.late
    if all(handlers) and not (known_failures or has_stored_state or config.versions):
        return BatchPlan(records, events, handlers, range(len(records)), (), (), (), {}, {}, (), stored.has_flags)
    return _Planner(records, events, handlers, stored, config, registry).plan(known_failures)


class _Planner:
    def __init__(
        self,
        records: list[Record],
        events: list[Any],
        handlers: list[Any],
        stored: StoredState,
        config: ConsumerConfig,
        registry: Registry,
    ) -> None:
        self._records = records
        self._events = events
        self._handlers = handlers
        self._stored = stored
        self._config = config
        self._registry = registry
        self._latest_versions = dict(stored.versions)
        self._probed_types: set[str] = set()

    def plan(self, known_failures: Mapping[int, Failure]) -> BatchPlan:
        stored, records = self._stored, self._records
        held_from = dict.fromkeys(stored.blocked, -1)
        runnable, ignored, stale, late, failures = [], [], [], [], {}
        for index, event in enumerate(self._events):
            if index in stored.duplicates:
                continue
            if index in stored.late and self._handlers[index] and not self._is_ordered_by_version(index):
                late.append(index)
                continue
            failure = known_failures.get(index) or self._find_record_failure(index)
            if held_from and records[index].aggregate in held_from:
                if failure:
                    failures[index] = failure
                continue
            if failure is None and self._config.versions and self._is_ordered_by_version(index):
                latest_version = self._latest_versions.get(records[index].aggregate)
                if latest_version is not None and event.version <= latest_version:
                    stale.append(index)
                    continue
                failure = self._find_version_gap(event.version, latest_version)
                self._latest_versions[records[index].aggregate] = event.version
            if failure is None and event.type in stored.circuits and self._handlers[index]:
                failure = self._check_circuit(event.type)
            if failure:
                failures[index] = failure
                held_from[records[index].aggregate] = index
            elif self._handlers[index]:
                runnable.append(index)
            else:
                ignored.append(index)
        outcomes = runnable, stored.duplicates, ignored, stale, failures, held_from, late
        return BatchPlan(records, self._events, self._handlers, *outcomes, stored.has_flags)

    def _is_ordered_by_version(self, index: int) -> bool:
        has_version = self._config.versions is not None and self._events[index].version is not None
        return has_version and not self._records[index].flags & SKIPS_VERSION_CHECK

    def _find_record_failure(self, index: int) -> Failure | None:
        event, pruned_before = self._events[index], self._stored.pruned_before
        if event is None:
            error = self._records[index].event
            kind = FailureKind.UNPROCESSABLE if isinstance(error, DecodeHookError) else FailureKind.PERMANENT
            return build_failure(kind, f"the record is not an event: {error}")
        if pruned_before and event.created_at < pruned_before and not self._records[index].flags & SKIPS_PRUNED_CHECK:
            message = (
                f"{PRUNED_ERROR_PREFIX} {pruned_before:%Y-%m-%d %H:%M:%S} UTC, up to which processed ids were pruned, "
                "so it may have been applied already; `tailbox parked retry` applies it"
            )
            return build_failure(FailureKind.PERMANENT, message)
        if self._handlers[index] or event.type in self._config.ignore or self._records[index].flags & RESET:
            return None
        if event.type in self._stored.types_handled_elsewhere:
            message = f"only another process of this consumer has a handler for {event.type!r}"
            return Failure(FailureKind.DEFERRED, ErrorDetails(message), _HANDOVER_DELAY_SECONDS)
        if self._config.unhandled == "park" or self._registry.has_type(event.type):
            message = f"no handler for {event.type!r} in schema version {event.schema_version}"
            return build_failure(FailureKind.UNPROCESSABLE, message)
        return None

    def _find_version_gap(self, version: int, latest_version: int | None) -> Failure | None:
        if latest_version is None:
            latest_version = version - 1 if self._stored.has_partial_history else 0
        if self._config.versions == "in_order" and version > latest_version + 1:
            return build_failure(FailureKind.VERSION_GAP, f"version {version} waits for version {latest_version + 1}")
        return None

    def _check_circuit(self, event_type: str) -> Failure | None:
        """An open circuit lets one event through when its probe is due."""
        circuit = self._stored.circuits[event_type]
        if not circuit.is_open:
            return None
        if circuit.is_probe_due and event_type not in self._probed_types:
            self._probed_types.add(event_type)
            return None
        return build_failure(
            FailureKind.CIRCUIT_OPEN, f"the circuit for {event_type!r} is open, after: {circuit.error}"
        )


def build_steps(plan: BatchPlan, indexes: Sequence[int]) -> Iterable[Step]:
    """Group the events of batch handlers, as far as the order within each aggregate allows."""
    handlers = set(map(plan.handlers.__getitem__, indexes))
    if not any(handler.takes_batch for handler in handlers):
        return [(None, indexes)]
    # A call's effects and emitted events are dropped or kept as a whole.
    has_mixed_muting = plan.has_flags and len({plan.records[index].flags & MUTED for index in indexes}) > 1
    if len(handlers) == 1 and not has_mixed_muting:
        return [(handlers.pop(), indexes)]
    # An aggregate's event goes in a later round than its previous event, unless both have the same group.
    rounds: list[dict[tuple[Handler | None, int], list[int]]] = []
    previous: dict[Aggregate, tuple[int, tuple[Handler | None, int]]] = {}
    for index in indexes:
        handler = plan.handlers[index]
        group = (handler, plan.records[index].flags & MUTED) if handler.takes_batch else (None, 0)
        aggregate = plan.records[index].aggregate
        round_number, previous_group = previous.get(aggregate, (0, group))
        if previous_group != group:
            round_number += 1
        previous[aggregate] = round_number, group
        if round_number == len(rounds):
            rounds.append({})
        rounds[round_number].setdefault(group, []).append(index)
    return [(handler, group_indexes) for steps in rounds for (handler, _), group_indexes in steps.items()]
