"""DebeziumFormat: reading the topics of an outbox connector that tailbox did not configure.

Connect's encodings are recognized where they are unambiguous. Where they are not, the record is malformed, and its
error names the option that decides.
"""

import copy
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal
from uuid import UUID, uuid5

import msgspec

from tailbox.codec import connect_json
from tailbox.codec.records import (
    MAX_KEY_BYTES,
    DecodeHookError,
    MalformedRecordError,
    Record,
    build_events,
    find_type_header,
    is_native,
)
from tailbox.errors import SetupError, format_one_line
from tailbox.event import Event

type Converter = Literal["string", "json"]
type DecodeHook = Callable[[bytes, str], Any]
type HeaderMap = dict[str, bytes | None]

# Never change it: claims are stored under the ids that it derives.
_ID_NAMESPACE = UUID("6b1f0c1e-8a55-4c0b-9d53-2f6f3e0a7d41")
_TOPIC_PLACEHOLDER = re.compile(r"\$\{routedByValue\}|\{aggregate_type\}")
_COMMON_TOPIC_PATTERN = re.compile(r".*\.event\.(.+)|(.+)\.events|(.+)")
_CLOUDEVENT_ATTRIBUTES = frozenset({"specversion", "id", "source", "type"})
_CLOUDEVENT_NON_METADATA = frozenset({"specversion", "id", "type", "data", "datacontenttype", "dataschema"})
_DEBEZIUM_CONTEXT_PREFIXES = ("__debezium.", "iodebezium")
# What StringConverter makes of a value that is not a string.
_STRUCT_TEXT_PREFIX = b"Struct{"


def _build_error(problem: str, option: str) -> MalformedRecordError:
    return MalformedRecordError(f"{problem}; set {option} in DebeziumFormat")


def _decode_scalar(data: bytes | None) -> bytes | None:
    """Return the text of a scalar that JsonConverter may have quoted or wrapped with its schema."""
    if data is None:
        return None
    if (unwrapped := connect_json.strip_schema(data)) is not None:
        data = unwrapped
    unquoted = connect_json.unquote(data)
    return unquoted if unquoted is not None else None if data == b"null" else data


def _decode_text(data: bytes, description: str) -> str:
    try:
        text = data.decode()
    except UnicodeDecodeError:
        text = "\x00"
    if "\x00" in text:
        raise MalformedRecordError(f"{description} is not UTF-8 text: {data[:40]!r}")
    return text


def _call_hook(option: str, hook: DecodeHook, data: bytes, topic: str) -> bytes:
    try:
        return msgspec.json.encode(hook(data, topic))
    except Exception as error:
        raise DecodeHookError(f"{option} raised {type(error).__name__}: {format_one_line(error)}") from None


class DebeziumFormat(msgspec.Struct, frozen=True, kw_only=True, dict=True):
    """How a stock Outbox Event Router's records are read. docs/debezium-topics.md describes the options."""

    type_header: str = "type"
    type_field: str | None = None
    event_type: str | Mapping[str, str] | None = None
    id_header: str = "id"
    topic_pattern: str | None = None
    key_converter: Converter | None = None
    value_converter: Converter | None = None
    envelope: bool | None = None
    cloudevents: bool | None = None
    decode_key: DecodeHook | None = None
    decode_value: DecodeHook | None = None

    def __post_init__(self) -> None:
        for option in ("key_converter", "value_converter"):
            if (converter := getattr(self, option)) not in (None, "string", "json"):
                raise SetupError(f"{option} must be 'string', 'json' or None, got {converter!r}.")
        for option in ("decode_key", "decode_value"):
            if (hook := getattr(self, option)) is not None and not callable(hook):
                raise SetupError(f"{option} must be a function of (data, topic), got {hook!r}.")
        if self.topic_pattern is not None and len(_TOPIC_PLACEHOLDER.findall(self.topic_pattern)) != 1:
            raise SetupError(f"topic_pattern must contain ${{routedByValue}} once, got {self.topic_pattern!r}.")
        if self.type_field is not None and self.envelope is False:
            raise SetupError(f"type_field={self.type_field!r} is a field of the envelope, but envelope is False.")

    @functools.cached_property
    def _topic_regex(self) -> re.Pattern[str]:
        if self.topic_pattern is None:
            return _COMMON_TOPIC_PATTERN
        return re.compile("(.+)".join(map(re.escape, _TOPIC_PLACEHOLDER.split(self.topic_pattern))))

    def format_topic_name(self, aggregate_type: str) -> str | None:
        """Return the topic of `aggregate_type`, or None if there is no `topic_pattern`."""
        return self.topic_pattern and _TOPIC_PLACEHOLDER.sub(lambda _: aggregate_type, self.topic_pattern)

    def parse_record(self, record: Record) -> tuple[Event, bytes]:
        """Return the record's event, and its payload as JSON. Raises MalformedRecordError."""
        headers = dict(record.headers or ())
        if is_native(headers) and not connect_json.is_converted_key(record.key or b""):
            return self._parse_native_record(record)
        aggregate_id = self._parse_key(record)
        payload, fields = self._parse_value(record)
        # Headers override the envelope's fields and a CloudEvent's attributes.
        pairs = {name: _decode_scalar(value) for name, value in (fields | headers).items()}
        source_id = pairs.pop(self.id_header, None) or pairs.pop("id", None)
        if not source_id:
            raise _build_error(f"the {self.id_header} header is missing", "id_header")
        event_type = self._pop_type(record.topic, pairs, fields)
        traceparent = pairs.pop("traceparent", None)
        metadata = {
            name: value.decode(errors="backslashreplace").replace("\x00", "\\x00")
            for name, value in pairs.items()
            if value is not None and not name.startswith(_DEBEZIUM_CONTEXT_PREFIXES)
            if not (self.cloudevents and name in _CLOUDEVENT_NON_METADATA)
        }
        try:
            event_id = msgspec.convert(source_id_text := _decode_text(source_id, "the id"), UUID)
        except msgspec.ValidationError:
            # Such an id is unique only within its outbox, so the topic is part of the name.
            event_id = uuid5(_ID_NAMESPACE, f"{record.topic}/{source_id_text}")
            metadata["original_id"] = source_id_text
        event = Event(
            id=event_id,
            aggregate_type=self._parse_aggregate_type(record.topic),
            aggregate_id=aggregate_id,
            type=event_type,
            payload=None,
            version=None,
            schema_version=1,
            created_at=record.timestamp,
            traceparent=_decode_text(traceparent, "the traceparent") if traceparent else None,
            metadata=frozendict(metadata),
        )
        return event, payload

    def _parse_native_record(self, record: Record) -> tuple[Event, bytes]:
        """After `tailbox adopt`, the topic continues with tailbox's own records."""
        (event,) = build_events([record])
        if self.topic_pattern or record.topic.endswith(".events"):
            event = copy.replace(event, aggregate_type=self._parse_aggregate_type(record.topic))
        return event, record.value or b"null"

    def _parse_aggregate_type(self, topic: str) -> str:
        if not (match := self._topic_regex.fullmatch(topic)):
            raise _build_error(f"the topic {topic!r} does not match {self.topic_pattern!r}", "topic_pattern")
        return match[match.lastindex or 0]

    def _parse_key(self, record: Record) -> str:
        key = record.key
        if key and self.decode_key:
            key = _decode_scalar(_call_hook("decode_key", self.decode_key, key, record.topic))
        elif key and self.key_converter != "string":
            key = _decode_scalar(key)
        if not key or len(key) > MAX_KEY_BYTES:
            raise MalformedRecordError(f"the key must have 1 to {MAX_KEY_BYTES} bytes, got {len(key or b'')}")
        is_structured = connect_json.is_document(key) or key.startswith(_STRUCT_TEXT_PREFIX)
        if is_structured and self.key_converter != "string":
            raise _build_error(f"the key {key[:40]!r} is a structure", "decode_key, or key_converter='string',")
        try:
            return _decode_text(key, "the key")
        except MalformedRecordError as error:
            raise _build_error(str(error), "decode_key") from None

    def _parse_value(self, record: Record) -> tuple[bytes, HeaderMap]:
        """Return the payload as JSON, and the other fields of its envelope or CloudEvent."""
        value = record.value
        if not value:
            return b"null", {}
        is_converted = self.value_converter == "json"
        if self.decode_value:
            value, is_converted = _call_hook("decode_value", self.decode_value, value, record.topic), True
        elif value.startswith(_STRUCT_TEXT_PREFIX):
            raise MalformedRecordError(
                "StringConverter wrote the value as Struct{...}, which is not JSON; set the connector's "
                "value.converter to JsonConverter, or decode_value in DebeziumFormat"
            )
        elif not connect_json.is_json(value):
            raise _build_error(f"the value {value[:40]!r} is not JSON", "decode_value")
        elif self.value_converter != "string" and (unwrapped := connect_json.strip_schema(value)) is not None:
            value, is_converted = unwrapped, True
        value, fields = self._split_envelope(value)
        return self._unquote_payload(value, is_converted or bool(fields)), fields

    def _split_envelope(self, value: bytes) -> tuple[bytes, HeaderMap]:
        has_envelope = self.envelope or self.type_field is not None
        if not (has_envelope or self.cloudevents or b'"payload"' in value or b'"specversion"' in value):
            return value, {}
        members = connect_json.parse_object(value) or {}
        is_cloudevent = members.keys() >= _CLOUDEVENT_ATTRIBUTES
        if self.cloudevents:
            if not is_cloudevent or "data_base64" in members:
                raise _build_error("the value is not a CloudEvent with JSON data", "cloudevents=False or decode_value")
            data = members.pop("data", b"null")
            return connect_json.strip_schema(data) or data, dict(members)
        if has_envelope:
            if "payload" not in members:
                raise _build_error("the value is not an envelope with a payload field", "envelope=False")
            return members.pop("payload"), dict(members) or {"payload": None}
        if is_cloudevent and self.cloudevents is None:
            raise _build_error("the value is a CloudEvent", "cloudevents=True to read its data, or False to keep it,")
        # The router adds an envelope only for additional fields, and StringConverter cannot write one.
        if "payload" in members and len(members) > 1 and self.envelope is None and self.value_converter != "string":
            names = ", ".join(sorted(members)[:10])
            raise _build_error(f"the value may be an envelope (its fields: {names})", "envelope=True or False")
        return value, {}

    def _unquote_payload(self, value: bytes, is_converted: bool) -> bytes:
        """Without table.expand.json.payload, JsonConverter writes the payload's JSON text as a JSON string."""
        content = connect_json.unquote(value)
        if content is None or self.value_converter == "string" or not connect_json.is_json(content):
            return value
        if is_converted or connect_json.is_document(content):
            return content
        raise _build_error(
            f"the value {value[:40]!r} may be a string or quoted JSON", "value_converter='string' or 'json'"
        )

    def _pop_type(self, topic: str, pairs: HeaderMap, fields: HeaderMap) -> str:
        fixed_type = self.event_type.get(topic) if isinstance(self.event_type, Mapping) else self.event_type
        if fixed_type:
            return fixed_type
        name = self.type_field or self.type_header
        if event_type := pairs.pop(name, None) or (self.cloudevents and pairs.pop("type", None)):
            return _decode_text(event_type, "the event type")
        option = "type_header, type_field or event_type"
        if candidate := find_type_header(pairs):
            option = f"{'type_field' if candidate in fields else 'type_header'}={candidate!r}"
        raise _build_error(f"the {name} {'field' if self.type_field else 'header'} is missing", option)
