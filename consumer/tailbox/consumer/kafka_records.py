"""Turning the Kafka client's messages into parsed records."""

from operator import itemgetter
from typing import Any

from confluent_kafka import Message

from tailbox.codec.records import HEADER_NAMES, Record, RecordFormat, mark_resends, parse_records

_GETTERS: tuple[Any, ...] = (Message.topic, Message.key, Message.value, Message.partition, Message.offset)


def build_records(messages: list[Any], record_format: RecordFormat | None) -> list[Record]:
    headers = _read_headers(messages)
    topics, keys, values, partitions, offsets = (map(getter, messages) for getter in _GETTERS)
    timestamps = map(itemgetter(1), map(Message.timestamp, messages))
    records = list(map(Record, topics, keys, values, headers, partitions, offsets, timestamps, strict=True))
    if max(map(len, filter(None, headers)), default=0) > len(HEADER_NAMES):
        mark_resends(records)
    return parse_records(records, record_format)


def _read_headers(messages: list[Any]) -> list[Any]:
    """The client fails on a header name that is not UTF-8. Such a record is parked without its headers."""
    headers: list[Any] = []
    remaining_headers = map(Message.headers, messages)
    while len(headers) < len(messages):
        try:
            headers.extend(remaining_headers)
        except UnicodeError, SystemError:
            messages[len(headers)].set_headers([])
            headers.append(None)
    return headers
