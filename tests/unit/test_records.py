import random
from datetime import UTC, datetime
from uuid import UUID

import pytest

from tailbox import Event
from tailbox.codec.records import MalformedRecordError, Record, build_record, parse_records, unpack_headers

EVENT_ID = UUID(int=7)
CREATED_AT = datetime(2027, 1, 2, 3, 4, 5, 6, UTC)
ROW = ["order", "17", "{}", str(EVENT_ID), "Placed", "2027-01-02T03:04:05.000006Z", "3", "2", None, '{"tenant": "é"}']


def create_record(key=b"17", value=b"{}", omit=(), **headers):
    record = build_record("outbox.event", ROW)
    record.key, record.value = key, value
    record.headers = [(name, text) for name, text in (dict(record.headers) | headers).items() if name not in omit]
    return record


def parse_event(record):
    return parse_records([record])[0].event


def test_a_row_becomes_its_event():
    expected = Event(EVENT_ID, "order", "17", "Placed", None, 3, 2, CREATED_AT, None, {"tenant": "é"})
    assert parse_event(create_record()) == expected


def test_a_record_with_the_six_headers_of_version_0_1_has_no_metadata():
    assert parse_event(create_record(omit=["metadata"])) == Event(
        EVENT_ID, "order", "17", "Placed", None, 3, 2, CREATED_AT
    )


def test_a_record_needs_only_an_id_and_a_type():
    headers = [("id", str(EVENT_ID).encode()), ("type", b"Placed"), ("metadata", b"another producer's")]
    event = parse_event(Record("a.order", b"17", b"{}", headers, timestamp_ms=1000))
    assert event == Event(EVENT_ID, "order", "17", "Placed", None, None, 1, datetime.fromtimestamp(1, UTC))


def test_headers_survive_packing():
    record = create_record(other=b"\xff")
    headers = record.headers
    assert unpack_headers(parse_records([record])[0].packed_headers) == headers


MALFORMED_CASES = [
    ({"id": b"7"}, "id header"),
    ({"id": f'{EVENT_ID}","{EVENT_ID}'.encode()}, "id header"),
    ({"type": None}, "type header"),
    ({"type": b"\xff"}, "utf-8"),
    ({"created_at": b"2027-01-02T03:04:05"}, "created_at header"),
    ({"version": b"9" * 19}, "out of range"),
    ({"metadata": b'{"a": 1}'}, "metadata header"),
    ({"key": None}, "key"),
    ({"key": b"a\x00"}, "key"),
    ({"omit": ["type"], "eventType": b"Placed"}, "DebeziumFormat(type_header='eventType')"),
    ({"omit": ["schema_version"], "key": b'"17"'}, "DebeziumFormat()"),
    ({"omit": ["schema_version"], "value": b'"{}"'}, "DebeziumFormat()"),
    (
        {"omit": ["schema_version"], "key": b'{"schema":{"type":"string","optional":false},"payload":"17"}'},
        "DebeziumFormat()",
    ),
]


@pytest.mark.parametrize(("changes", "message"), MALFORMED_CASES)
def test_a_malformed_record_gets_an_error_that_names_the_cause(changes, message):
    error = parse_event(create_record(**changes))
    assert isinstance(error, MalformedRecordError) and message in str(error)


def test_a_native_record_may_have_a_quoted_aggregate_id():
    assert parse_event(create_record(key=b'"17"', other=b"header")).aggregate_id == '"17"'


@pytest.mark.parametrize("seed", range(20))
def test_a_batch_parses_as_its_records_do_alone(seed):
    rng = random.Random(seed)
    valid_cases = [{}, {"metadata": None}, {"omit": ["metadata"]}, {"version": None}, {"other": b"header"}]
    cases = rng.sample(valid_cases, 2) * 8 + [changes for changes, _ in rng.sample(MALFORMED_CASES, seed % 3)]
    rng.shuffle(cases)
    batch = parse_records([create_record(**changes) for changes in cases])
    assert [repr(record.event) for record in batch] == [
        repr(parse_event(create_record(**changes))) for changes in cases
    ]
