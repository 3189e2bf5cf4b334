"""For testing your own producers and handlers, with PostgreSQL but without Kafka. See docs/testing.md."""

import asyncio
import copy
import os
from collections.abc import Iterable, Mapping
from contextlib import closing
from datetime import UTC, datetime, timedelta
from typing import Any
from uuid import UUID, uuid7

import msgspec

from tailbox.codec import payloads
from tailbox.codec.records import Record, build_record, parse_records
from tailbox.consumer.app import Consumer
from tailbox.consumer.config import ConsumerConfig
from tailbox.consumer.delivery import DeliveryResult, DeliveryRunner
from tailbox.errors import SetupError
from tailbox.event import Event
from tailbox.producer import drivers
from tailbox.producer.drivers.base import Rows
from tailbox.settings import CONSUMER_DATABASE, Settings
from tailbox.storage import scheduled_events
from tailbox.storage.outbox_samples import SELECT_ALL_RECORDS

__all__ = ["Delivery", "Harness", "advance_time", "aemitted", "assert_emitted", "deliver", "emitted", "event"]

_ANY: Any = sentinel("ANY")
_MAX_LISTED_EVENTS = 20


class Delivery(msgspec.Struct):
    """What became of the events. `errors` has the cause of each of the consumer's parked events that failed."""

    applied: int
    ignored: int
    stale: int
    duplicate: int
    parked: int
    errors: list[str]
    effect_errors: list[str] = []


def _build_events(rows: Rows, event_type: str | None) -> list[Event]:
    records = parse_records([build_record("", row) for row in rows])
    events = [copy.replace(record.event, payload=msgspec.json.decode(record.value or b"")) for record in records]
    return [event for event in events if event_type in (None, event.type)]


def emitted(connection: Any, type: str | None = None) -> list[Event]:
    """Return the outbox's events as the connection's transaction sees them, oldest first. Takes what `emit` takes."""
    return _build_events(drivers.execute(connection, SELECT_ALL_RECORDS, {}, fetch=True, writes=False), type)


async def aemitted(connection: Any, type: str | None = None) -> list[Event]:
    """`emitted` for an asynchronous connection."""
    return _build_events(await drivers.aexecute(connection, SELECT_ALL_RECORDS, {}, fetch=True, writes=False), type)


def assert_emitted(connection: Any, type: str, *, aggregate_id: object = _ANY, payload: Any = _ANY) -> Event:
    """Assert that exactly one such event was emitted, and return it."""
    __tracebackhide__ = True
    events = emitted(connection)
    matches = [
        event
        for event in events
        if event.type == type
        and (aggregate_id is _ANY or event.aggregate_id == str(aggregate_id))
        and (payload is _ANY or event.payload == msgspec.json.decode(payloads.encode(payload)))
    ]
    if len(matches) != 1:
        listing = "".join(f"\n  {e.type} {e.aggregate_id} {e.payload!r}" for e in events[-_MAX_LISTED_EVENTS:])
        raise AssertionError(f"Expected one matching {type}, found {len(matches)}. Emitted:{listing or ' nothing'}")
    return matches[0]


def advance_time(connection: Any, duration: timedelta) -> list[Event]:
    """Bring every scheduled event forward by `duration`, release those that are then due, and return them."""
    if not isinstance(duration, timedelta) or duration < timedelta(0):
        raise SetupError(f"duration must be a timedelta that is not negative, got {duration!r}.")
    earlier_ids = {event.id for event in emitted(connection)}
    parameters = {"interval": f"{duration.total_seconds():f} seconds"}
    drivers.execute(connection, scheduled_events.ADVANCE_TIME, parameters, writes=False)
    while drivers.execute(connection, scheduled_events.RELEASE_DUE, {}, fetch=True, writes=False) != [(0,)]:
        pass
    return [event for event in emitted(connection) if event.id not in earlier_ids]


def event(
    aggregate_type: str,
    aggregate_id: object,
    type: str,
    payload: Any,
    *,
    id: UUID | None = None,
    version: int | None = None,
    schema_version: int = 1,
    metadata: Mapping[str, str] = frozendict(),
) -> Event:
    """Return an event to deliver, made without a producer."""
    now = datetime.now(UTC)
    identity = (id or uuid7(), aggregate_type, str(aggregate_id), type)
    return Event(*identity, payload, version, schema_version, now, metadata=frozendict(metadata))


def _build_records(prefix: str, events: Iterable[Event]) -> list[Record]:
    records = []
    for e in events:
        metadata = msgspec.json.encode(dict(e.metadata)).decode() if e.metadata else None
        headers = (e.id, e.type, e.created_at.isoformat(), e.version, e.schema_version, e.traceparent, metadata)
        texts = [None if value is None else str(value) for value in headers]
        records.append(build_record(prefix, [e.aggregate_type, e.aggregate_id, payloads.encode(e.payload), *texts]))
    return parse_records(records)


def _load_settings(database_url: str | None) -> Settings:
    """Never from ./.env, which names the database of a running application."""
    return Settings({**os.environ, **({CONSUMER_DATABASE: database_url} if database_url else {})})


def _summarize(result: DeliveryResult) -> Delivery:
    return Delivery(**result.outcomes, errors=result.parked_errors, effect_errors=result.effect_errors)


def deliver(
    consumer: Consumer, events: Iterable[Event] = (), *, database_url: str | None = None, retry: bool = False
) -> Delivery:
    """Run events through the real engine, then make the calls that their handlers recorded.

    With `retry`, everything parked earlier gets another attempt first, without waiting for its backoff.
    """
    settings = _load_settings(database_url)
    records = _build_records(settings.topic_prefix, events)
    with closing(DeliveryRunner(consumer.config, consumer.registry, settings)) as runner:
        return _summarize(runner.deliver(records, retry=retry))


def _is_subscribed(config: ConsumerConfig, aggregate_type: str) -> bool:
    """A topic that is given by its whole name matches if the aggregate type is a part of that name."""
    return aggregate_type in config.aggregates or any(f".{aggregate_type}." in f".{topic}." for topic in config.topics)


def _raise_first_failure(result: DeliveryResult) -> None:
    __tracebackhide__ = True
    advice = "If the test expects this, pass expect_errors=True."
    for record, failure in result.failures:
        error = failure.exception or AssertionError(failure.error.text)
        subject = f"{record.event.type} of {record.event.aggregate_id}" if isinstance(record.event, Event) else "it"
        error.add_note(f"tailbox parked {subject}. {advice}")
        raise error
    for error_text in result.effect_errors:
        raise AssertionError(f"An effect failed: {error_text}\n{advice}")


class Harness:
    """One test's outbox and consumers, in one database. The `tailbox_harness` fixture provides it.

    `connection` is what `emit` takes. Without a `database_url`, it is Django's, and every consumer runs on it.
    """

    def __init__(self, connection: Any, database_url: str | None) -> None:
        self.connection = connection
        self.database_url = database_url
        self._settings = _load_settings(database_url)
        self._runners: dict[Consumer, DeliveryRunner] = {}
        self._delivered: set[tuple[str, UUID]] = set()

    def close(self) -> None:
        while self._runners:
            self._runners.popitem()[1].close()

    def emitted(self, type: str | None = None) -> list[Event]:
        return emitted(self.connection, type)

    def assert_emitted(self, type: str, *, aggregate_id: object = _ANY, payload: Any = _ANY) -> Event:
        __tracebackhide__ = True
        return assert_emitted(self.connection, type, aggregate_id=aggregate_id, payload=payload)

    def advance_time(self, duration: timedelta) -> list[Event]:
        return advance_time(self.connection, duration)

    def deliver(
        self,
        consumer: Consumer,
        events: Iterable[Event] | None = None,
        *,
        retry: bool = False,
        expect_errors: bool = False,
    ) -> Delivery:
        """Deliver `events`, or else those in the outbox that the consumer subscribes to and has not been given yet.

        Raises the first exception of a handler or an effect, unless `expect_errors`.
        """
        __tracebackhide__ = True
        return self._deliver(consumer, events, retry, expect_errors, None)

    async def adeliver(
        self,
        consumer: Consumer,
        events: Iterable[Event] | None = None,
        *,
        retry: bool = False,
        expect_errors: bool = False,
    ) -> Delivery:
        """`deliver` for an async test. What is async in the consumer runs on the test's event loop."""
        __tracebackhide__ = True
        if self.database_url is None:
            raise SetupError("Django's test transaction belongs to one thread. Call deliver from a synchronous test.")
        loop = asyncio.get_running_loop()
        return await asyncio.to_thread(self._deliver, consumer, events, retry, expect_errors, loop)

    def _deliver(
        self,
        consumer: Consumer,
        events: Iterable[Event] | None,
        retry: bool,
        expect_errors: bool,
        loop: asyncio.AbstractEventLoop | None,
    ) -> Delivery:
        __tracebackhide__ = True
        selected = self._select_events(consumer.config, events)
        self._delivered.update((consumer.name, event.id) for event in selected)
        records = _build_records(self._settings.topic_prefix, selected)
        result = self._get_runner(consumer).deliver(records, retry=retry, loop=loop)
        if not expect_errors:
            _raise_first_failure(result)
        return _summarize(result)

    def _select_events(self, config: ConsumerConfig, events: Iterable[Event] | None) -> list[Event]:
        if events is None:
            new_events = [event for event in self.emitted() if (config.name, event.id) not in self._delivered]
            selected = [event for event in new_events if _is_subscribed(config, event.aggregate_type)]
            # Other aggregates' events are expected in an outbox, but not as all that this consumer was ever offered.
            if selected or any(name == config.name for name, _ in self._delivered):
                return selected
            events = new_events
        selected = list(events)
        for event in selected:
            if not _is_subscribed(config, event.aggregate_type):
                raise SetupError(
                    f"Consumer {config.name!r} would never receive {event.type} of aggregate type "
                    f"{event.aggregate_type!r}. It subscribes to {[*config.aggregates, *config.topics]}."
                )
        return selected

    def _get_runner(self, consumer: Consumer) -> DeliveryRunner:
        if consumer not in self._runners:
            config = consumer.config
            if self.database_url is None and config.orm == "sqlalchemy":
                raise SetupError("A consumer with orm='sqlalchemy' cannot run in Django's test transaction.")
            if self.database_url is None:
                config = msgspec.structs.replace(config, orm="django")
            elif config.orm == "django":
                raise SetupError(f"Consumer {config.name!r} uses Django. Mark the test with @pytest.mark.django_db.")
            self._runners[consumer] = DeliveryRunner(config, consumer.registry, self._settings)
        return self._runners[consumer]
