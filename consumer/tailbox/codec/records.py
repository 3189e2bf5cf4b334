"""The record format: how an outbox row looks in Kafka, and how it becomes an Event."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from itertools import chain, repeat
from operator import attrgetter
from typing import Annotated, Any, Protocol
from uuid import UUID

import msgspec

from tailbox.codec import connect_json
from tailbox.event import Event

AGGREGATE_TYPE = re.compile(r"[A-Za-z0-9_-]{1,200}")
CAUSATION_KEY = "causation_id"  # in metadata: the id of the event whose handler emitted this one
MAX_PAYLOAD_BYTES = 1_000_000
MAX_METADATA_BYTES = 8192
# The largest payload and metadata, with the largest key, the other headers and Kafka's own framing.
MAX_RECORD_BYTES = MAX_PAYLOAD_BYTES + MAX_METADATA_BYTES + 8192
MAX_KEY_BYTES = 1024

# Header name: the outbox column, and SQL that formats its value as Debezium does.
_HEADERS = frozendict(
    id=("id", "o.id::text"),
    type=("type", "o.type"),
    created_at=(
        "created_at",
        """to_char(o.created_at AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"')""",
    ),
    version=("aggregate_version", "o.aggregate_version::text"),
    schema_version=("schema_version", "o.schema_version::text"),
    traceparent=("traceparent", "o.traceparent"),
    metadata=("metadata", "o.metadata::text"),
)
HEADER_NAMES = tuple(_HEADERS)
# The Event Router adds `id` by itself.
ROUTER_PLACEMENT = ",".join(f"{column}:header:{name}" for name, (column, _) in _HEADERS.items() if name != "id")
# A row of `tailbox.outbox o` as: aggregate type, key, value, then the headers in order.
ROW_AS_RECORD = "o.aggregatetype, o.aggregateid, o.payload::text, " + ", ".join(s for _, s in _HEADERS.values())

# Record.flags. tailbox.parked_events stores them, so their values must not change.
REPLAYED = 1  # it has been applied before
MUTED = 2  # its handler's effects and emitted events are dropped
SKIPS_VERSION_CHECK = 4
SKIPS_PRUNED_CHECK = 8  # it runs even if it is older than the pruned ids
WAS_IGNORED = 16  # it is counted in tailbox.ignored_types
LATE = 32  # a later event of its aggregate has been applied
RESENT = 64  # it has `resend`
RESET = 128  # it stands for the call of the on_reset hook
STORED_FLAGS = REPLAYED | MUTED | SKIPS_VERSION_CHECK | SKIPS_PRUNED_CHECK | WAS_IGNORED
RESET_EVENT_TYPE = "tailbox.reset"
RESEND_HEADER = "tailbox_resend"

type Headers = Sequence[tuple[str, bytes | None]]
type Aggregate = tuple[str, bytes]


class Resend(msgspec.Struct, array_like=True, frozen=True):
    """The value of RESEND_HEADER, as JSON. `tailbox recover` adds it to each record that it resends."""

    commit_time: float  # a Unix time
    overtaken_by: UUID | None  # the last event of its aggregate that was in Kafka, if that one was committed later


class Record(msgspec.Struct, gc=False):
    """A Kafka record's raw parts, wherever it came from."""

    topic: str
    key: bytes | None
    value: bytes | None
    headers: Headers | None
    partition: int | None = None
    offset: int | None = None
    timestamp_ms: int = 0  # stands in for a missing created_at header
    parked_seq: int = 0
    attempts: int = 0
    # Set by `parse_records`, which also empties `headers`.
    event: Any = None  # an Event with no payload yet, or a MalformedRecordError
    packed_headers: bytes = b""
    has_failed: bool = False  # it was parked after an exception
    raw_value: bytes | None = None  # as it was in Kafka, if a record format has replaced `value` with the payload
    flags: int = 0
    backfill_index: int = 0
    resend: Resend | None = None

    @property
    def aggregate(self) -> Aggregate:
        return self.topic, (self.key or b"")[:MAX_KEY_BYTES]

    @property
    def timestamp(self) -> datetime:
        return datetime.fromtimestamp(min(max(self.timestamp_ms / 1000, 0), 2**37), UTC)


def format_topic_name(prefix: str, aggregate_type: str) -> str:
    return f"{prefix}.{aggregate_type}"


def build_record(prefix: str, row: Sequence[str | None]) -> Record:
    """The record for a row that was selected with ROW_AS_RECORD."""
    key, value, *headers = (None if text is None else text.encode() for text in row[1:])
    return Record(format_topic_name(prefix, row[0] or ""), key, value, list(zip(HEADER_NAMES, headers, strict=True)))


class MalformedRecordError(ValueError):
    """A record that does not fit the consumer's record format."""


class MissingTypeError(MalformedRecordError):
    """A record with no event type, such as a stock connector wrote before its table was adopted."""


class DecodeHookError(MalformedRecordError):
    """A record format's hook raised. Its schema registry may be down, so the record is retried."""


_IDS = msgspec.json.Decoder(list[UUID])
_TIMES = msgspec.json.Decoder(list[Annotated[datetime, msgspec.Meta(tz=True)]])
_METADATA = msgspec.json.Decoder(dict[str, str])
_NO_METADATA: Mapping[str, str] = frozendict()
_FORMAT_HINT = "to read a stock connector's topic, pass record_format=tailbox.DebeziumFormat({}) to the Consumer"


def _parse_column[T](decoder: msgspec.json.Decoder[list[T]], header_name: str, texts: list[Any]) -> list[T]:
    """Parse one header of a whole batch in one call, ten times faster than UUID() or fromisoformat()."""
    try:
        values = decoder.decode(b'["' + b'","'.join(texts) + b'"]')
    except TypeError, ValueError:
        values = []
    if len(values) != len(texts):
        raise MalformedRecordError(f"the {header_name} header is missing or malformed")
    return values


def _parse_version(text: bytes) -> int:
    if not -(2**63) <= (number := int(text)) < 2**63:
        raise ValueError(f"the version {number} is out of range")
    return number


def _parse_metadata(text: bytes) -> Mapping[str, str]:
    try:
        return frozendict(_METADATA.decode(text))
    except ValueError as error:
        raise ValueError(f"the metadata header is not a JSON object of strings: {error}") from None


def _convert_to_utc(time: datetime) -> datetime:
    """PostgreSQL refuses some zone offsets that a foreign producer could write."""
    try:
        return time.astimezone(UTC)
    except OverflowError:
        raise MalformedRecordError("the created_at header is out of range") from None


def is_native(headers: Mapping[str, bytes | None]) -> bool:
    """Whether one of tailbox's publishers wrote these headers."""
    return "schema_version" in headers and "created_at" in headers and "type" in headers


def find_type_header(headers: Mapping[str, bytes | None]) -> str | None:
    """Return the name of a header that probably holds the event type."""
    names = [name for name in headers if name.lower().endswith("type") and not re.search("(?i)content|aggregate", name)]
    return names[0] if names else None


def _check_foreign_record(record: Record, headers: Mapping[str, bytes | None]) -> None:
    """Raise for another producer's record that would be misread, and name the format that reads it."""
    if not headers.get("id"):
        raise MalformedRecordError(f"the id header is missing; {_FORMAT_HINT.format('id_header=...')}")
    if not headers.get("type"):
        type_header = find_type_header(headers)
        option = f"type_header={type_header!r}" if type_header else "type_field=... or event_type=..."
        raise MissingTypeError(f"the type header is missing; {_FORMAT_HINT.format(option)}")
    if connect_json.is_converted_key(record.key or b"") or connect_json.is_converted_value(record.value or b""):
        raise MalformedRecordError(f"Connect's JsonConverter wrote this record; {_FORMAT_HINT.format('')}")


def _get_header_columns(records: list[Record]) -> list[list[Any]]:
    """For each of HEADER_NAMES, return its value in each record."""
    headers, full_width = [record.headers or () for record in records], len(HEADER_NAMES)
    widths = set(map(len, headers))
    # The usual case, with no interpreter work per record: just these headers, in this order. Records of version 0.1
    # lack the last one.
    if widths in ({full_width}, {full_width - 1}):
        width, flat = widths.pop(), list(chain.from_iterable(chain.from_iterable(headers)))
        if flat[::2] == list(HEADER_NAMES[:width]) * len(records):
            columns: list[list[Any]] = [flat[2 * index + 1 :: 2 * width] for index in range(width)]
            return columns + [[None] * len(records)] * (full_width - width)
    headers_by_name = list(map(dict, headers))
    for record, by_name in zip(records, headers_by_name, strict=True):
        if not is_native(by_name):
            _check_foreign_record(record, by_name)
            by_name.pop("metadata", None)  # another producer's header of that name means something else
    return [[by_name.get(name) for by_name in headers_by_name] for name in HEADER_NAMES]


def _convert_column[T](column: list[Any], convert: Callable[[Any], T], default: T) -> Iterable[T]:
    """Convert each distinct value once. None becomes `default`."""
    converted = {value: default if value is None else convert(value) for value in set(column)}
    if len(converted) == 1:
        return repeat(converted[column[0]], len(column))
    return map(converted.__getitem__, column)


def build_events(records: list[Record]) -> list[Event]:
    """Return the records' events, without payloads. Raises MalformedRecordError if any one record is not an event.

    It works on columns, since this is much of what an event costs.
    """
    ids, types, times, versions, schema_versions, traceparents, metadata = _get_header_columns(records)
    ids = _parse_column(_IDS, "id", ids)
    if not all(times):
        times = [time or record.timestamp.isoformat().encode() for time, record in zip(times, records, strict=True)]
    times = _parse_column(_TIMES, "created_at", times)
    if set(map(attrgetter("tzinfo"), times)) != {UTC}:
        times = list(map(_convert_to_utc, times))
    if not all(types):
        raise MalformedRecordError("the type header is missing")
    keys: list[Any] = [record.key for record in records]
    if not all(keys) or max(map(len, keys)) > MAX_KEY_BYTES or 0 in b"".join(keys):
        raise MalformedRecordError("the key is not an aggregate id")
    try:
        columns = (
            _convert_column([record.topic for record in records], lambda topic: topic.rpartition(".")[2], ""),
            map(bytes.decode, keys),
            _convert_column(types, bytes.decode, ""),
            repeat(None, len(records)),
            _convert_column(versions, _parse_version, None),
            _convert_column(schema_versions, _parse_version, 1),
            times,
            _convert_column(traceparents, bytes.decode, None),
            _convert_column(metadata, _parse_metadata, _NO_METADATA),
        )
        return list(map(Event, ids, *columns, strict=True))
    except ValueError as error:
        raise MalformedRecordError(str(error)) from None


def _build_events_or_errors(records: list[Record]) -> Sequence[Event | MalformedRecordError]:
    """Bisect to the malformed records."""
    try:
        return build_events(records) if records else []
    except MalformedRecordError as error:
        if len(records) == 1:
            return [type(error)(str(error))]  # without the traceback, which refers to the record
    middle = len(records) // 2
    return [*_build_events_or_errors(records[:middle]), *_build_events_or_errors(records[middle:])]


class RecordFormat(Protocol):
    def parse_record(self, record: Record) -> tuple[Event, bytes]:
        """Return the record's event, and its payload as JSON. Raises MalformedRecordError."""


def _convert_record(record: Record, record_format: RecordFormat) -> Event | MalformedRecordError:
    try:
        event, payload = record_format.parse_record(record)
    except MalformedRecordError as error:
        return type(error)(str(error))
    record.raw_value, record.value = record.value, payload
    return event


def parse_records(records: list[Record], record_format: RecordFormat | None = None) -> list[Record]:
    """Give each record its event, and pack its headers, which are needed again only if it is parked."""
    if record_format is None:
        events = _build_events_or_errors(records)
    else:
        events = [_convert_record(record, record_format) for record in records]
    pack = msgspec.msgpack.Encoder().encode
    for record, event in zip(records, events, strict=True):
        record.event, record.packed_headers, record.headers = event, pack(record.headers or ()), None
    return records


def mark_resends(records: list[Record]) -> None:
    """Call this before `parse_records`. A header that cannot be decoded is another producer's."""
    for record in records:
        if value := dict(record.headers or ()).get(RESEND_HEADER):
            with suppress(ValueError):
                record.resend, record.flags = msgspec.json.decode(value, type=Resend), RESENT


def mark_replays(records: list[Record]) -> list[Record]:
    """Set `is_replay` on the events of parsed records."""
    for record in records:
        if record.flags & REPLAYED and type(record.event) is Event:
            msgspec.structs.force_setattr(record.event, "is_replay", True)
    return records


def unpack_headers(packed: bytes) -> Headers:
    return msgspec.msgpack.decode(packed, type=list[tuple[str, bytes | None]])
