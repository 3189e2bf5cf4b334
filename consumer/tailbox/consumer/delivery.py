"""Running a list of records through the engine, with PostgreSQL but without Kafka. `tailbox.testing` is built on it."""

import asyncio
from collections import Counter
from contextlib import ExitStack, closing, suppress
from uuid import UUID

import msgspec
from psycopg.pq import TransactionStatus

from tailbox.clients import postgres
from tailbox.codec.records import Aggregate, Record
from tailbox.consumer.batch.failures import Failure, FailureKind
from tailbox.consumer.batch.processor import ConnectionLostError
from tailbox.consumer.batch.transaction import CommittedBatch
from tailbox.consumer.batch_log import BatchLog
from tailbox.consumer.config import ConsumerConfig
from tailbox.consumer.effect_dispatcher import EffectDispatcher
from tailbox.consumer.engine import Engine
from tailbox.consumer.orm import create_session
from tailbox.consumer.registry import Registry
from tailbox.consumer.sources.parked import ParkedSource
from tailbox.consumer.sources.source import Source
from tailbox.consumer.stats import Stats
from tailbox.settings import Settings
from tailbox.storage import consumers, parked_events, parked_selection
from tailbox.storage.consumer_connection import ConsumerConnection
from tailbox.storage.migrations import require_schema

_MAX_CONNECTION_FAILURE_COUNT = 100
# With this backoff, nothing that fails is run again unless the caller asks for it.
_RETRY_SECONDS = (3600.0, 3600.0)


class DeliveryResult(msgspec.Struct):
    outcomes: Counter[str]
    parked_errors: list[str]  # of all the consumer's parked events
    failures: list[tuple[Record, Failure]]  # of this delivery; waiting for a version is not one
    effect_errors: list[str]


class _Progress:
    """What one delivery has committed so far."""

    def __init__(self, consumer: str, records: list[Record]) -> None:
        self.stats = Stats()
        self.event_ids: set[UUID] = set()
        self.failures: list[tuple[Record, Failure]] = []
        # The aggregates whose parked events may still run in this delivery.
        self.delivered_aggregates = {record.aggregate for record in records}
        self.retried_aggregates: set[Aggregate] = set()
        self._batch_log = BatchLog(consumer)

    def record_commit(self, committed: CommittedBatch) -> None:
        self.stats.record_commit(committed.result)
        self._batch_log.log_commit(committed)
        self.event_ids.update(event.id for event in committed.result.events if event)
        for parked in committed.result.parked:
            if parked.failure and parked.failure.kind is not FailureKind.VERSION_GAP:
                self.failures.append((parked.record, parked.failure))
            if parked.failure and parked.failure.call_seconds is not None:
                self.retried_aggregates.discard(parked.record.aggregate)  # even after Later(0)
                self.delivered_aggregates.discard(parked.record.aggregate)


class DeliveryRunner:
    """Keeps its connections open between deliveries.

    If Django's connection is inside the caller's `atomic()`, everything runs on that connection, and commits nothing.
    """

    def __init__(self, config: ConsumerConfig, registry: Registry, settings: Settings) -> None:
        self._config = config = msgspec.structs.replace(config, retry_seconds=_RETRY_SECONDS)
        self._registry = registry
        self._settings = settings
        with ExitStack() as cleanup:
            self._session = cleanup.enter_context(closing(create_session(config, settings)))
            connection = self._session.connect()
            self._is_nested = connection.pgconn.transaction_status != TransactionStatus.IDLE or (
                config.orm == "django" and not connection.autocommit
            )
            if self._is_nested:
                self._config = msgspec.structs.replace(config, concurrency=1)  # there is only this connection
            else:
                connection = cleanup.enter_context(postgres.connect(self._session.database))
            self._db = ConsumerConnection(connection, config.name)
            require_schema(connection, "consumer")
            consumers.register_consumer(self._db, orders_by_version=config.versions == "in_order")
            self._cleanup = cleanup.pop_all()

    def close(self) -> None:
        self._cleanup.close()

    def deliver(
        self, records: list[Record], *, retry: bool, loop: asyncio.AbstractEventLoop | None = None
    ) -> DeliveryResult:
        """Apply parsed `records`, then make their calls. With `retry`, parked events get another attempt first."""
        config, db, progress = self._config, self._db, _Progress(self._config.name, records)
        source = Source(config.batch_size)
        source.queue.records = records
        with Engine(
            config, self._registry, self._settings, self._session, progress.record_commit, host_loop=loop
        ) as engine:
            if retry:
                selection = parked_selection.ParkedSelection(consumer=config.name)
                seqs = parked_selection.find_selected(db.connection, selection).get(config.name, [])
                progress.retried_aggregates |= parked_events.wake_aggregates_of(db, seqs)
                self._retry_parked(engine, progress.retried_aggregates)
            while source.queue.records:
                _process_batch(engine, source)
            if config.versions == "in_order":
                self._retry_parked(engine, progress.delivered_aggregates)
            effect_errors = []
            if self._registry.effects and progress.event_ids:
                dispatcher = EffectDispatcher(
                    config,
                    self._registry,
                    self._session.database,
                    loop=engine.event_loop.get_loop(),
                    event_ids=progress.event_ids,
                    runs_inline=self._is_nested,  # another thread's Django connection would not see the caller's rows
                )
                effect_errors = dispatcher.run_until_idle(db.connection)
        if self._is_nested:
            db.execute("SET LOCAL idle_in_transaction_session_timeout TO DEFAULT")  # the batch's value outlives it
        return DeliveryResult(progress.stats.outcomes, parked_events.list_errors(db), progress.failures, effect_errors)

    def _retry_parked(self, engine: Engine, aggregates: set[Aggregate]) -> None:
        source = ParkedSource(self._config.batch_size)
        while (aggregates or source.queue.is_in_use) and source.load(self._db, aggregates):
            _process_batch(engine, source)
        source.release(self._db)


def _process_batch(engine: Engine, source: Source) -> None:
    for _ in range(_MAX_CONNECTION_FAILURE_COUNT):
        with suppress(ConnectionLostError):
            engine.process(source)
            return
    engine.process(source)
