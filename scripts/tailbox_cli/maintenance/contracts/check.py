"""Comparing real events with what a consumer accepts. Pure: the events come from `sources`."""

import re
from collections.abc import Iterator
from typing import Literal

import msgspec

from tailbox.codec.records import Record
from tailbox.consumer.contract import Contract
from tailbox.errors import format_one_line
from tailbox.event import Event
from tailbox_cli.diagnostics.findings import EXIT_CODES, Level
from tailbox_cli.formatting import find_closest_name

type Result = Literal["accepted", "failing", "ignored", "no_handler", "no_handler_for_version", "malformed"]
# Topic, event type and schema version. The last two are None for malformed records.
type GroupKey = tuple[str, str | None, int | None]

_MAX_ERRORS_PER_GROUP = 10


class FieldError(msgspec.Struct):
    field: str | None  # a path such as $.lines[*].price, or None if the error names no field
    message: str
    example: str  # an event id, or topic/partition@offset
    event_count: int = 0


class EventGroup(msgspec.Struct):
    """The retained events of one type and schema version in one topic."""

    topic: str
    event_type: str | None
    schema_version: int | None
    result: Result
    level: Level
    event_count: int = 0
    checked_count: int = 0
    failed_count: int = 0
    errors: list[FieldError] = []


class UnmatchedName(msgspec.Struct):
    name: str
    schema_version: int | None
    closest_name: str | None


class ContractReport(msgspec.Struct):
    status: Level
    consumer: str
    source: str
    groups: list[EventGroup]
    unmatched_handlers: list[UnmatchedName]
    empty_topics: list[UnmatchedName]


def _describe_error(error: Exception) -> Iterator[tuple[str | None, str]]:
    """Yield each failing field with its message. Array indexes are generalized, so that equal errors are grouped."""
    if callable(get_errors := getattr(error, "errors", None)):  # Pydantic's ValidationError
        for detail in get_errors():
            yield "$" + "".join("[*]" if isinstance(p, int) else f".{p}" for p in detail["loc"]), detail["msg"]
    elif isinstance(error, msgspec.ValidationError):
        message, _, location = str(error).partition(" - at ")
        path = re.sub(r"\[\d+\]", "[*]", location.strip("`")) or "$"
        named_field = re.search(r"(?:missing required|unknown) field `(.*)`", message)
        yield f"{path}.{named_field[1]}" if named_field else path, message
    else:
        yield None, f"{type(error).__name__}: {format_one_line(error)}"


class ContractChecker:
    """Accumulates the results for one consumer. It calls decoders, never handlers."""

    def __init__(self, contract: Contract) -> None:
        self._contract = contract
        self._groups: dict[GroupKey, EventGroup] = {}

    def get_group(self, topic: str, event_type: str | None, schema_version: int | None) -> EventGroup:
        key = (topic, event_type, schema_version)
        if key not in self._groups:
            self._groups[key] = EventGroup(*key, *self._classify(event_type, schema_version))
        return self._groups[key]

    def get_group_of(self, record: Record) -> EventGroup:
        if isinstance(record.event, Event):
            return self.get_group(record.topic, record.event.type, record.event.schema_version)
        return self.get_group(record.topic, None, None)

    def _classify(self, event_type: str | None, schema_version: int | None) -> tuple[Result, Level]:
        contract = self._contract
        if event_type is None or schema_version is None:
            return "malformed", "critical"
        if contract.find_decoders(event_type, schema_version):
            return "accepted", "ok"
        if event_type in contract.ignored_types:
            return "ignored", "ok"
        if event_type in contract.event_types:
            return "no_handler_for_version", "critical"
        return "no_handler", "critical" if contract.parks_unhandled else "warning"

    def check_record(self, group: EventGroup, record: Record) -> None:
        """Decode a parsed record with every payload type that a handler declares for it."""
        if isinstance(record.event, Event):
            example, problems = str(record.event.id), set[tuple[str | None, str]]()
            for decode in self._contract.find_decoders(record.event.type, record.event.schema_version):
                try:
                    decode(record.value or b"")
                except Exception as error:
                    problems.update(_describe_error(error))
                    group.result, group.level = "failing", "critical"
        else:
            example, problems = f"{record.topic}/{record.partition}@{record.offset}", {(None, str(record.event))}
        group.checked_count += 1
        group.failed_count += bool(problems)
        for field, message in sorted(problems, key=str):
            known = next((error for error in group.errors if (error.field, error.message) == (field, message)), None)
            if known:
                known.event_count += 1
            elif len(group.errors) < _MAX_ERRORS_PER_GROUP:
                group.errors.append(FieldError(field, message, example, 1))

    def build_report(self, source: str, existing_topics: list[str]) -> ContractReport:
        groups = sorted(self._groups.values(), key=lambda g: (g.topic, g.event_type or "", g.schema_version or 0))
        real_versions = {(group.event_type, group.schema_version) for group in groups}
        real_types = {group.event_type for group in groups if group.event_type}
        unmatched_handlers = [
            UnmatchedName(name, version, find_closest_name(name, real_types))
            for name, version in self._contract.payload_types
            if name not in real_types or (version is not None and (name, version) not in real_versions)
        ]
        other_topics = set(existing_topics) - set(self._contract.topics)
        empty_topics = [
            UnmatchedName(topic, None, _find_closest_topic(topic, other_topics))
            for topic in self._contract.topics
            if all(group.topic != topic for group in groups)
        ]
        levels: list[Level] = [group.level for group in groups]
        levels.append("warning" if unmatched_handlers or empty_topics else "ok")
        status = max(levels, key=list(EXIT_CODES).index)
        return ContractReport(status, self._contract.consumer_name, source, groups, unmatched_handlers, empty_topics)


def _find_closest_topic(topic: str, candidates: set[str]) -> str | None:
    """Compare without a shared prefix, which would make any two topics look similar."""
    prefix = "".join(topic.rpartition(".")[:2])
    by_suffix = {candidate.removeprefix(prefix): candidate for candidate in candidates}
    return by_suffix.get(find_closest_name(topic.removeprefix(prefix), by_suffix) or "")
