"""An operator's operations on parked events, across the consumers' databases. Safe while consumers run."""

import hashlib
from array import array
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from functools import partial
from typing import Any
from uuid import UUID

import msgspec

from tailbox.codec.records import unpack_headers
from tailbox.errors import SetupError
from tailbox.storage import consumers, ignored_types, operator_actions, parked_events, parked_selection, processes
from tailbox.storage.consumer_connection import ConsumerConnection
from tailbox.storage.parked_selection import ParkedSelection, ParkedState
from tailbox_cli.consumer_databases import ConsumerDatabase, require_aggregate_type, require_consumer
from tailbox_cli.formatting import format_unknown_name

_MAX_SEQ_DIGITS = 18


class ParkedEvent(msgspec.Struct):
    id: str  # #SEQ for a record that has no event id
    consumer: str
    state: ParkedState
    topic: str
    partition: int | None
    offset: int | None
    aggregate_id: str | None
    type: str | None
    created_at: datetime
    parked_at: datetime
    retry_at: datetime | None
    attempts: int
    error: str | None  # a summary on the first line, then any traceback
    error_class: str | None
    error_location: str | None
    headers: dict[str, str | None]
    payload: str | None

    @property
    def aggregate(self) -> str:
        return f"{self.topic.rpartition('.')[2]}/{self.aggregate_id or ''}"


class FailureGroup(msgspec.Struct):
    """The parked events of one consumer and event type that failed in one way, or that have not run yet."""

    count: int
    first_parked_at: datetime
    last_parked_at: datetime
    example: ParkedEvent

    @property
    def selection(self) -> ParkedSelection:
        """Selects this group and no other."""
        return ParkedSelection(
            consumer=self.example.consumer,
            event_type=self.example.type or "",
            error_class=self.example.error_class or "",
            error_location=self.example.error_location or "",
            has_error=self.example.error is not None,
        )


def parse_event_names(names: Iterable[str]) -> tuple[list[UUID], list[int]]:
    """Split the ids that `parked list` shows into event ids and #SEQ numbers."""
    event_ids, seqs = [], []
    for name in map(str.strip, names):
        if (digits := name.removeprefix("#")).isdecimal() and len(digits) <= _MAX_SEQ_DIGITS:
            seqs.append(int(digits))
            continue
        try:
            event_ids.append(UUID(name))
        except ValueError:
            raise SetupError(f"{name!r} is not an event id. For an aggregate, pass --aggregate.") from None
    return event_ids, seqs


def describe_selection(selection: ParkedSelection) -> str:
    names = [*map(str, selection.event_ids), *(f"#{seq}" for seq in selection.seqs)]
    fields = ("aggregate", "event_type", "error", "error_class", "error_location", "state")
    parts = [f"{field.replace('_', ' ')} {value}" for field in fields if (value := getattr(selection, field))]
    parts += ["not run yet"] * (selection.has_error is False)
    return ", ".join([*names, *parts]) or "all"


def _decode(raw: bytes | None) -> str | None:
    return None if raw is None else raw.decode(errors="backslashreplace")


def _build_event(row: dict[str, Any]) -> ParkedEvent:
    return ParkedEvent(
        id=str(row["event_id"] or f"#{row['seq']}"),
        offset=row["record_offset"],
        aggregate_id=_decode(row["key"]),
        type=row["event_type"],
        headers={name: _decode(value) for name, value in unpack_headers(row["headers"])},
        payload=_decode(row["value"]),
        **{field: row[field] for field in ParkedEvent.__struct_fields__ if field in row.keys() - {"headers"}},
    )


def _require_known_names(databases: list[ConsumerDatabase], selection: ParkedSelection) -> None:
    """For a selection that matched nothing: raise if the reason is a name that does not exist."""
    require_consumer(databases, selection.consumer)
    if selection.aggregate is not None:
        topics = [topic for database in databases for topics in database.subscriptions.values() for topic in topics]
        require_aggregate_type(selection.aggregate, topics)
    if selection.event_type:
        known_types: set[str] = set()
        for database in databases:
            known_types.update(parked_selection.list_event_types(database.connection))
            for name in database.consumer_names:
                db = database.bind(name)
                known_types.update(consumers.read_event_types(db))
                known_types.update(ignored.event_type for ignored in ignored_types.list_ignored_types(db))
        if selection.event_type not in known_types:
            known_types.discard(processes.ANY_EVENT_TYPE)
            raise SetupError(format_unknown_name("event type", selection.event_type, known_types))


def list_parked_events(
    databases: list[ConsumerDatabase], selection: ParkedSelection, limit: int, *, with_payload: bool = False
) -> list[ParkedEvent]:
    """The oldest `limit` of each database, cut to `limit` in all."""
    events = [
        _build_event(row)
        for database in databases
        for row in parked_selection.list_selected(database.connection, selection, limit, with_value=with_payload)
    ]
    if not events:
        _require_known_names(databases, selection)
    return events[:limit]


def summarize_parked_events(
    databases: list[ConsumerDatabase], selection: ParkedSelection, limit: int
) -> list[FailureGroup]:
    """The `limit` largest groups, failures before events that have not run."""
    groups = []
    for database in databases:
        totals = parked_selection.summarize_selected(database.connection, selection, limit)
        if totals:
            examples = ParkedSelection(seqs=list(totals))
            for row in parked_selection.list_selected(database.connection, examples, limit, with_value=False):
                groups.append(FailureGroup(*totals[row["seq"]], example=_build_event(row)))
    if not groups:
        _require_known_names(databases, selection)
    return sorted(groups, key=lambda group: (group.example.error is None, -group.count))[:limit]


def count_late_events_to_retry(databases: list[ConsumerDatabase], selection: ParkedSelection) -> int:
    """How many events a retry of `selection` would apply out of order."""
    if not selection.names_late_events or selection.state not in (None, "late"):
        return 0
    return SelectedEvents(databases, msgspec.structs.replace(selection, state="late")).count


class Confirmation(msgspec.Struct):
    """Identifies a set of parked events in a few bytes, so that a web form can carry it."""

    last_seqs: dict[str, int]
    digest: str


class SelectedEvents:
    """The events that matched a selection at one moment. Any that is parked later is not among them."""

    def __init__(
        self, databases: list[ConsumerDatabase], selection: ParkedSelection, up_to: Confirmation | None = None
    ) -> None:
        """With `up_to`, events after those of that confirmation are left out."""
        self._description = describe_selection(selection)
        self._names_late_events = selection.names_late_events
        self._parts: dict[str, tuple[ConsumerConnection, list[int]]] = {}
        for index, database in enumerate(databases):
            for consumer, seqs in parked_selection.find_selected(database.connection, selection).items():
                key = f"{index}/{consumer}"
                if seqs := [seq for seq in seqs if up_to is None or seq <= up_to.last_seqs.get(key, 0)]:
                    self._parts[key] = database.bind(consumer), seqs
        if not self._parts:
            _require_known_names(databases, selection)

    @property
    def count(self) -> int:
        return sum(len(seqs) for _, seqs in self._parts.values())

    @property
    def confirmation(self) -> Confirmation:
        digest = hashlib.sha256()
        for _, seqs in self._parts.values():
            digest.update(array("q", seqs))
        return Confirmation({key: seqs[-1] for key, (_, seqs) in self._parts.items()}, digest.hexdigest())

    def retry(self, actor: str) -> int:
        return self._change(partial(parked_events.retry_events, includes_late=self._names_late_events), "retry", actor)

    def discard(self, actor: str) -> int:
        return self._change(parked_events.discard_events, "discard", actor)

    def _change(self, change: Callable[[ConsumerConnection, Sequence[int]], int], action: str, actor: str) -> int:
        total = 0
        for db, seqs in self._parts.values():
            with db.connection.transaction():
                count = change(db, seqs)
                operator_actions.record_action(db, actor, f"parked {action}", self._description, count)
            total += count
        return total
