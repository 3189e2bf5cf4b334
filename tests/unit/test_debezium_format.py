import json
from uuid import UUID

import pytest

import tailbox
from tailbox import DebeziumFormat
from tailbox.codec.records import MalformedRecordError, Record, build_record, parse_records

EVENT_ID = UUID(int=7)
PAYLOAD = '{"total": 0.10000000000000000001, "note": "é"}'
HEADERS = {"id": str(EVENT_ID), "type": "Placed"}
CLOUDEVENT = f'{{"specversion": "1.0", "id": "{EVENT_ID}", "source": "/shop", "type": "Placed", "data": {PAYLOAD}}}'


def add_schema(text):
    return f'{{"schema": {{"type": "string", "optional": false}}, "payload": {text}}}'


def parse_record(options=None, key="7", value=PAYLOAD, headers=HEADERS, topic="outbox.event.order"):
    def encode(text):
        return text.encode() if isinstance(text, str) else text

    record = Record(topic, encode(key), encode(value), [(name, encode(text)) for name, text in headers.items()])
    return parse_records([record], DebeziumFormat(**options or {}))[0]


READABLE_CASES = {
    "string converter": {},
    "json converter": {"key": '"7"', "value": json.dumps(PAYLOAD)},
    "json converter, expanded": {"key": '"7"'},
    "json converter with schemas": {"key": add_schema('"7"'), "value": add_schema(json.dumps(PAYLOAD))},
    "json converter with schemas, expanded": {"key": add_schema("7"), "value": add_schema(PAYLOAD)},
    "json header converter": {"headers": {"id": f'"{EVENT_ID}"', "type": add_schema('"Placed"')}},
    "named header": {"options": {"type_header": "eventType"}, "headers": {"id": EVENT_ID.hex, "eventType": "Placed"}},
    "type in the envelope": {
        "options": {"type_field": "kind"},
        "value": f'{{"payload": {json.dumps(PAYLOAD)}, "kind": "Placed"}}',
        "headers": {"id": str(EVENT_ID)},
    },
    "fixed type": {"options": {"event_type": "Placed"}, "headers": {"id": str(EVENT_ID)}},
    "type by topic": {"options": {"event_type": {"outbox.event.order": "Placed"}}, "headers": {"id": str(EVENT_ID)}},
    "suffixed topic": {"topic": "order.events"},
    "topic pattern": {"options": {"topic_pattern": "shop.${routedByValue}.v1"}, "topic": "shop.order.v1"},
    "cloudevent": {"options": {"cloudevents": True}, "value": CLOUDEVENT, "headers": {}},
}


@pytest.mark.parametrize("case", READABLE_CASES.values(), ids=READABLE_CASES)
def test_every_encoding_gives_the_same_event_and_the_exact_payload(case):
    record = parse_record(**case)
    event = record.event
    assert (event.id, event.aggregate_type, event.aggregate_id, event.type) == (EVENT_ID, "order", "7", "Placed")
    assert (record.value, record.raw_value) == (PAYLOAD.encode(), case.get("value", PAYLOAD).encode())


@pytest.mark.parametrize(
    ("case", "advice", "options"),
    [
        ({"headers": {"id": "1", "eventType": "T"}}, "type_header='eventType'", {"type_header": "eventType"}),
        ({"headers": {"uid": "1", "type": "T"}}, "id_header", {"id_header": "uid"}),
        ({"value": '{"payload": "{}", "tenant": "a"}'}, "envelope=True or False", {"envelope": True}),
        ({"value": '{"payload": "{}", "tenant": "a"}'}, "envelope=True or False", {"envelope": False}),
        ({"value": CLOUDEVENT}, "cloudevents=True", {"cloudevents": True}),
        ({"value": '"5"'}, "value_converter='string' or 'json'", {"value_converter": "json"}),
        ({"value": b"\x00\x00\x00\x00\x01avro"}, "decode_value", {"decode_value": lambda data, topic: {}}),
        ({"value": "Struct{a=1}"}, "decode_value", {"decode_value": lambda data, topic: {}}),
        ({"key": b"\x00\x00\x00\x00\x01\x027"}, "decode_key", {"decode_key": lambda data, topic: 7}),
        ({"key": '{"id": 7}'}, "key_converter='string'", {"key_converter": "string"}),
    ],
)
def test_an_ambiguous_record_is_malformed_and_names_the_option_that_reads_it(case, advice, options):
    error = parse_record(**case).event
    assert isinstance(error, MalformedRecordError) and advice in str(error)
    assert isinstance(parse_record(options, **case).event, tailbox.Event)


@pytest.mark.parametrize(
    "case",
    [
        {"key": None},
        {"key": "null"},
        {"options": {"envelope": True}},
        {"options": {"cloudevents": True}},
        {"options": {"topic_pattern": "shop.${routedByValue}"}},
        {"options": {"decode_value": lambda data, topic: 1 / 0}},
        {"headers": {"id": "1", "type": b"\xff"}},
        {"value": "[" * 100_000},
    ],
    ids=lambda case: str(case)[:40],
)
def test_a_record_that_does_not_fit_is_malformed(case):
    assert isinstance(parse_record(**case).event, MalformedRecordError)


@pytest.mark.parametrize(("converter", "expected_payload"), [("string", b'"5"'), ("json", b"5")])
def test_the_value_converter_decides_whether_a_string_is_quoted_json(converter, expected_payload):
    assert parse_record({"value_converter": converter}, value='"5"').value == expected_payload


def test_an_id_that_is_not_a_uuid_is_mapped_to_one_that_is_stable_and_unique_per_topic():
    headers = {"id": "42", "type": "Placed"}
    event, other_topics_event = (parse_record(headers=headers, topic=topic).event for topic in ("a", "b"))
    assert event.id == UUID("47e1a757-1a96-5ad1-8e26-b85f449bfe41") != other_topics_event.id
    assert event.metadata == {"original_id": "42"}


def test_other_headers_and_envelope_fields_become_metadata():
    headers = HEADERS | {"tenant": "acme", "empty": None, "traceparent": "00-ab", "__debezium.context.taskId": "0"}
    event = parse_record({"envelope": True}, value='{"payload": "{}", "region": "eu"}', headers=headers).event
    assert (event.metadata, event.traceparent) == ({"tenant": "acme", "region": "eu"}, "00-ab")


def test_a_tombstone_has_a_null_payload():
    assert parse_record(value=None).value == b"null"


def test_a_native_record_on_the_same_topic_is_read_as_usual():
    row = ["order", "7", '"{}"', str(EVENT_ID), "Placed", "2027-01-02T03:04:05Z", "3", "2", None, '{"a": "b"}']
    (record,) = parse_records([build_record("shop.event", row)], DebeziumFormat(type_header="eventType"))
    assert (record.event, record.value) == (parse_records([build_record("shop.event", row)])[0].event, b'"{}"')


@pytest.mark.parametrize(
    "options", [{"key_converter": "avro"}, {"topic_pattern": "orders"}, {"decode_value": "avro"}], ids=str
)
def test_an_invalid_option_is_named_with_its_value(options):
    ((name, value),) = options.items()
    with pytest.raises(tailbox.SetupError, match=f"{name} .*got '{value}'"):
        DebeziumFormat(**options)
