"""A consumer's contract: the topics that it reads, and the payload types of its handlers."""

from collections.abc import Collection, Mapping
from typing import Any

import msgspec

from tailbox.codec.debezium import DebeziumFormat
from tailbox.codec.payload_types import Decoder, decoder_for
from tailbox.consumer.app import Consumer
from tailbox.consumer.kafka_records import build_records as build_records


class Contract(msgspec.Struct, frozen=True, kw_only=True):
    consumer_name: str
    topics: list[str]
    # By event type and schema version. A version of None stands for all that have no entry of their own.
    payload_types: dict[tuple[str, int | None], list[Any]]
    catch_all_payload_types: list[Any]  # of the handlers for every event type
    ignored_types: Collection[str]
    parks_unhandled: bool
    record_format: DebeziumFormat | None
    kafka_config: Mapping[str, Any]

    @property
    def event_types(self) -> set[str]:
        return {event_type for event_type, _ in self.payload_types}

    def find_decoders(self, event_type: str, schema_version: int) -> list[Decoder]:
        """Return a decoder for each handler that such an event would reach."""
        own_types = self.payload_types.get((event_type, schema_version)) or self.payload_types.get((event_type, None))
        if event_type in self.ignored_types or (not own_types and event_type in self.event_types):
            return []
        return list(map(decoder_for, [*(own_types or ()), *self.catch_all_payload_types]))


def build_contract(consumer: Consumer, topic_prefix: str) -> Contract:
    config = consumer.config
    payload_types: dict[tuple[str, int | None], list[Any]] = {}
    catch_all_payload_types = []
    for event_type, schema_version, handler in consumer.registry.list_handlers():
        if event_type is None:
            catch_all_payload_types.append(handler.payload_type)
        else:
            payload_types.setdefault((event_type, schema_version), []).append(handler.payload_type)
    return Contract(
        consumer_name=config.name,
        topics=config.get_topic_names(topic_prefix),
        payload_types=payload_types,
        catch_all_payload_types=catch_all_payload_types,
        ignored_types=config.ignore,
        parks_unhandled=config.unhandled == "park",
        record_format=config.record_format,
        kafka_config=config.kafka,
    )
