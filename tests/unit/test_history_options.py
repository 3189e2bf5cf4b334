from datetime import UTC, datetime, timedelta

import pytest

import tailbox
from tailbox.clients.kafka import get_partition
from tailbox.codec.records import build_record, parse_records
from tailbox.consumer.subscribing import has_moved_keys
from tailbox.errors import SetupError
from tailbox_cli.commands.replay import parse_time


@pytest.mark.parametrize("pattern", ["*", "Order*"])
def test_a_pattern_is_refused_as_an_event_type(pattern):
    with pytest.raises(SetupError, match=r"\*"):
        tailbox.Consumer("steps", aggregates=["order"]).on(pattern)


@pytest.mark.parametrize("options", [{"start": "beginning"}, {"ignore": ["*"]}, {"ignore": [1]}])
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises(SetupError, match=next(iter(options))):
        tailbox.Consumer("steps", aggregates=["order"], **options)


def test_a_type_cannot_be_both_handled_and_ignored():
    with pytest.raises(SetupError, match="Note"):
        tailbox.Consumer("steps", aggregates=["order"], ignore="Note").on("Note")(lambda event, tx: None)


@pytest.mark.parametrize(
    ("partitioner", "expected"),
    [(lambda key: get_partition(key, 12), False), (lambda key: get_partition(key, 6), True), (lambda _: 11, False)],
    ids=["never grown", "grown from 6", "another partitioner"],
)
def test_the_keys_show_whether_a_topic_has_grown(partitioner, expected):
    headers = ["0b2f6d0e-5c0e-4c58-9f1b-6f0c3a1d2e4f", "Step", "2027-01-01T00:00:00Z", None, "1", None, None]
    records = parse_records([build_record("p", ["order", str(n), "{}", *headers]) for n in range(50)])
    for record in records:
        record.partition = partitioner(record.key)
    assert has_moved_keys(records, 12) is expected


@pytest.mark.parametrize("text", ["2027-01-31", " 2027-01-31 00:00", "2027-01-31T00:00Z", "2027-01-31T02:00+02:00"])
def test_since_takes_a_time(text):
    assert parse_time(text) == datetime(2027, 1, 31, tzinfo=UTC)


def test_since_takes_a_duration():
    before = datetime.now(UTC)
    assert before <= parse_time("36h") + timedelta(hours=36) <= datetime.now(UTC)


@pytest.mark.parametrize("text", ["", "14", "yesterday", "31/01/2027"])
def test_since_refuses_other_text(text):
    with pytest.raises(SetupError, match="--since"):
        parse_time(text)
