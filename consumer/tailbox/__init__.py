"""The transactional outbox: emit events with your rows, apply them exactly once and in order."""

from tailbox.errors import GapError, InvalidEvent, Later, Reject, RequestConflict, SetupError, TailboxError, Unreachable

# Lazy, so that a program that only emits never loads Kafka, and `tailbox --help` loads no driver.
lazy from tailbox.codec.debezium import DebeziumFormat
lazy from tailbox.consumer.app import Consumer
lazy from tailbox.consumer.async_tx import AsyncTx
lazy from tailbox.consumer.handlers import Call
lazy from tailbox.consumer.router import Router
lazy from tailbox.consumer.tx import Tx
lazy from tailbox.event import Event
lazy from tailbox.producer.emit import NewEvent, aemit, aemit_many, emit, emit_many
lazy from tailbox.producer.metadata import bind_metadata
lazy from tailbox.producer.request_keys import aonce, once
lazy from tailbox.producer.scheduling import acancel_event, cancel_event
lazy from tailbox.relay.app import Relay
lazy from tailbox.storage.migrations import schema_sql

__all__ = [
    "AsyncTx",
    "Call",
    "Consumer",
    "DebeziumFormat",
    "Event",
    "GapError",
    "InvalidEvent",
    "Later",
    "NewEvent",
    "Reject",
    "Relay",
    "RequestConflict",
    "Router",
    "SetupError",
    "TailboxError",
    "Tx",
    "Unreachable",
    "acancel_event",
    "aemit",
    "aemit_many",
    "aonce",
    "bind_metadata",
    "cancel_event",
    "emit",
    "emit_many",
    "once",
    "schema_sql",
]
