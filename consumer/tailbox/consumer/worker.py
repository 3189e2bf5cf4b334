"""The loop of a running consumer: read, apply, retry, and recover from transient errors."""

import gc
import logging
import os
import secrets
import socket
import threading
import time
from contextlib import ExitStack, closing, suppress
from functools import partial

import psycopg

from tailbox.clients import postgres, service, sqlstates
from tailbox.clients.kafka import Brokers
from tailbox.clients.watchdog import Watchdog, exit_process
from tailbox.consumer.backfill_runner import BackfillRunner
from tailbox.consumer.batch.transaction import CommittedBatch
from tailbox.consumer.batch_log import BatchLog
from tailbox.consumer.config import ConsumerConfig
from tailbox.consumer.effect_dispatcher import EffectDispatcher
from tailbox.consumer.embedding import Host
from tailbox.consumer.engine import Engine
from tailbox.consumer.kafka_reader import KafkaReader
from tailbox.consumer.new_handlers import IgnoredEventStager
from tailbox.consumer.orm import create_session
from tailbox.consumer.registry import Registry
from tailbox.consumer.sources.backfill import BackfillSource
from tailbox.consumer.sources.kafka import KafkaSource
from tailbox.consumer.sources.parked import ParkedSource, is_any_retry_due
from tailbox.consumer.stats import Stats
from tailbox.consumer.subscribing import Subscriber
from tailbox.errors import SetupError, format_one_line
from tailbox.settings import Settings
from tailbox.storage import backfills, circuits, consumers, offsets, parked_events, processes
from tailbox.storage.consumer_connection import ConsumerConnection
from tailbox.storage.consumers import LockTimeoutError, OffsetConflictError
from tailbox.storage.migrations import require_schema
lazy from tailbox.consumer.metrics import ConsumerMetrics

log = logging.getLogger("tailbox")

# While some event type only fails, reading pauses at this many parked events. Kafka then holds the rest.
MAX_PARKED_DURING_OUTAGE = 1_000_000

_POLL_SECONDS = 0.1
_IDLE_SECONDS = 0.5
_NEW_TOPIC_IDLE_SECONDS = 3.0
# At thousands of events a second, a consumer would spend most of its time, and of the database's, on opening and
# committing small batches. So a batch of this size is not followed by another until this interval has passed.
_THROTTLED_BATCH_SIZE = 50
_THROTTLED_BATCH_INTERVAL_SECONDS = 0.04
_MAX_THROTTLED_BATCH_BYTES = 2**19
# A batch creates tens of thousands of short-lived containers. Collecting among them takes a fifth of the time.
_GC_THRESHOLD = 200_000
_RETRY_INTERVAL_SECONDS = 0.25
_LIVE_TO_RETRY_TIME_RATIO = 3  # while both kinds of record are waiting
_LAYOUT_INTERVAL_SECONDS = 1.0
_HEARTBEAT_INTERVAL_SECONDS = 3.0
_BOOKKEEPING_TIMEOUT_SECONDS = 10.0
_MAX_RECONNECT_DELAY_SECONDS = 2.0


class Worker:
    """Has two connections: the processor's, for batches, and one in autocommit for the bookkeeping between them."""

    def __init__(
        self,
        config: ConsumerConfig,
        registry: Registry,
        settings: Settings,
        stop_requested: threading.Event,
        host: Host | None = None,
    ) -> None:
        self._host = host
        self._config = config
        self._registry = registry
        self._settings = settings
        self._stop_requested = stop_requested
        self._topics = config.get_topic_names(settings.topic_prefix)
        self._process_id = f"{socket.gethostname()}:{os.getpid()}:{secrets.token_hex(3)}"
        self._session = create_session(config, settings)
        self._bookkeeping_watchdog = Watchdog(_BOOKKEEPING_TIMEOUT_SECONDS)
        self._engine = Engine(
            config,
            registry,
            settings,
            self._session,
            self._record_commit,
            host_loop=host.loop if host else None,
            on_hang=host.on_hang if host else exit_process,
        )
        self._parked_source = ParkedSource(config.batch_size, config.record_format)
        self._stats = Stats()
        self._batch_log = BatchLog(config.name)
        self._dispatcher: EffectDispatcher | None = None
        self._task_due_times: dict[str, float] = {}
        self._error_count = 0
        self._is_reading_paused = False
        self._iteration_started_at = self._last_busy_at = time.monotonic()

    def run(self, *, until_idle: bool, listen: str | None) -> None:
        with ExitStack() as cleanup:
            cleanup.enter_context(service.stop_on_signals(self._stop_requested))
            self._start(cleanup, listen)
            log.info("Consumer %s reads %s", self._config.name, ", ".join(self._topics))
            if self._host:
                self._host.on_started()
            while not self._stop_requested.is_set():
                self._iteration_started_at = time.monotonic()
                try:
                    is_busy = self._run_iteration()
                    if until_idle and self._is_idle(is_busy):
                        break
                    self._error_count = 0
                except Exception as error:
                    self._handle_transient_error(error)
            try:
                self._engine.drain()
            except Exception as error:
                self._handle_transient_error(error)
            self._reader.store_group_offsets(self._kafka_source.get_offsets(self._reader.assigned))
        self._batch_log.log_counts(force=True)
        counts = ", ".join(f"{count} {outcome}" for outcome, count in self._stats.outcomes.items())
        log.info("Consumer %s stopped: %s", self._config.name, counts)

    def _start(self, cleanup: ExitStack, listen: str | None) -> None:
        """Errors are fatal here, since at start-up they most likely mean a wrong setting."""
        config = self._config
        self._db = ConsumerConnection(postgres.connect(self._session.database), config.name)
        cleanup.callback(lambda: self._db.connection.close())
        try:
            require_schema(self._db.connection, "consumer")
            brokers = Brokers(self._settings, config.kafka)
            self._subscriber = subscriber = Subscriber(config, self._settings, brokers)
            self._kafka_source = KafkaSource(config, self._topics, brokers, subscriber)
            subscriber.subscribe(self._db)
        except psycopg.errors.InsufficientPrivilege as error:
            command = f"tailbox migrate --only consumer --grant consumer={self._db.connection.info.user}"
            raise SetupError(f"{error.diag.message_primary}. As the schema's owner, run `{command}`.") from None
        if not backfills.read_backfill(self._db):  # a gap can be repaired only after the backfill
            self._kafka_source.load_offsets(self._db)
        stager = IgnoredEventStager(config, self._settings, brokers, self._record_staging_progress)
        self._backfill = BackfillRunner(BackfillSource(config, self._process_id), stager, self._registry.event_types)
        cleanup.callback(self._session.close)
        if self._host is None:
            cleanup.callback(gc.set_threshold, *gc.get_threshold())
            gc.set_threshold(_GC_THRESHOLD)
        cleanup.enter_context(self._bookkeeping_watchdog)
        cleanup.enter_context(self._engine)  # after that watchdog, so that the signal handler is the engine's
        cleanup.callback(self._deregister)
        consumers.store_event_types(self._db, self._registry.event_types)
        processes.send_heartbeat(self._db, self._process_id, self._registry.event_types, ())
        if self._registry.effects:
            loop = self._engine.event_loop.get_loop()
            dispatcher = EffectDispatcher(config, self._registry, self._session.database, loop=loop)
            self._dispatcher = cleanup.enter_context(dispatcher)
        group = f"{self._settings.topic_prefix}.{config.name}"
        reader = KafkaReader(
            brokers,
            group,
            self._topics,
            config.handler_timeout,
            self._kafka_source.queue,
            config.record_format,
            subscriber.client_id,
            subscriber.is_compacted,
        )
        self._reader = cleanup.enter_context(closing(reader))
        self._kafka_source.read_ahead = reader.read_ahead
        if listen:
            self._stats.measures_latency = True
            collector = ConsumerMetrics(config.name, self._stats)
            cleanup.enter_context(
                service.serve_probes(listen, collector, is_live=self._is_live, is_ready=self._is_ready)
            )

    def _deregister(self) -> None:
        if not self._db.connection.closed:
            with suppress(psycopg.Error), self._bookkeeping_watchdog.watching(self._db.connection):
                self._parked_source.release(self._db)
                self._backfill.source.release(self._db)
                processes.delete_process(self._db, self._process_id)

    def _record_staging_progress(self, _: int) -> None:
        self._iteration_started_at = time.monotonic()

    def _is_live(self) -> bool:
        return time.monotonic() - self._iteration_started_at < 2 * self._config.handler_timeout + 30

    def _is_ready(self) -> bool:
        has_joined_if_possible = self._reader.has_joined or not self._kafka_source.layout
        return (
            self._is_live() and not self._error_count and has_joined_if_possible and not self._stop_requested.is_set()
        )

    def _is_due(self, task_name: str, interval_seconds: float) -> bool:
        now = time.monotonic()
        if now < self._task_due_times.get(task_name, 0):
            return False
        self._task_due_times[task_name] = now + interval_seconds
        return True

    def _run_iteration(self) -> bool:
        """Run at most one batch of live records and one of retries. Returns whether there was either."""
        reader, queue = self._reader, self._kafka_source.queue
        reader.read(_POLL_SECONDS if reader.is_positioned and "retries" in self._task_due_times else 0)
        started_at = time.monotonic()
        if self._db.connection.closed:
            self._db = ConsumerConnection(postgres.connect(self._session.database), self._config.name)
        watch = partial(self._bookkeeping_watchdog.watching, self._db.connection)
        if self._backfill.update(self._db, watch, must_check=not reader.is_positioned):
            self._run_backfill()
            return True
        with watch():
            self._synchronize_with_kafka()
            if has_records := bool(queue.records) and not self._is_reading_paused:
                self._kafka_source.raise_crash_counts(self._db, reader.assigned)
        self._engine.cancel_dropped_work()
        result = self._engine.process(self._kafka_source) if has_records else None
        has_retries = not self._stop_requested.is_set() and self._run_retries()
        self._batch_log.log_counts()
        if self._is_reading_paused and not has_retries:
            self._stop_requested.wait(_POLL_SECONDS)
        elif result and self._is_small_batch(len(result.records)):
            self._stop_requested.wait(started_at + _THROTTLED_BATCH_INTERVAL_SECONDS - time.monotonic())
        return has_records or has_retries

    def _is_small_batch(self, record_count: int) -> bool:
        """Whether the consumer keeps up with a rate at which waiting for a larger batch saves work."""
        queue = self._kafka_source.queue
        has_caught_up = 2 * len(queue.records) < record_count < queue.batch_size
        is_cheap = record_count * queue.record_bytes < _MAX_THROTTLED_BATCH_BYTES
        return has_caught_up and is_cheap and record_count >= _THROTTLED_BATCH_SIZE

    def _run_backfill(self) -> None:
        """Run one batch of the backfill, or wait for the process that holds its lease. Retries still run."""
        self._reader.reset()
        self._engine.cancel_dropped_work()
        if self._is_due("heartbeat", _HEARTBEAT_INTERVAL_SECONDS):
            with self._bookkeeping_watchdog.watching(self._db.connection):
                offsets.send_heartbeat(self._db)
                consumers.send_heartbeat(self._db)
                processes.send_heartbeat(self._db, self._process_id, self._registry.event_types, self._reader.assigned)
        if self._backfill.source.queue.records:
            self._engine.process(self._backfill.source)
        else:
            self._stop_requested.wait(_POLL_SECONDS)
        self._run_retries()
        self._batch_log.log_counts()

    def _run_retries(self) -> bool:
        if not self._is_due("retries", _RETRY_INTERVAL_SECONDS):
            return False
        with self._bookkeeping_watchdog.watching(self._db.connection):
            if not self._parked_source.load(self._db):
                return False
        started_at = time.monotonic()
        self._engine.process(self._parked_source)
        if self._kafka_source.queue.records and not self._is_reading_paused and self._config.concurrency == 1:
            now = time.monotonic()
            self._task_due_times["retries"] = now + _LIVE_TO_RETRY_TIME_RATIO * (now - started_at)
        else:
            del self._task_due_times["retries"]
        if not self._parked_source.queue.is_in_use:
            # At once, so that a crash in the next live batch is not counted against these aggregates.
            with self._bookkeeping_watchdog.watching(self._db.connection):
                self._parked_source.release(self._db)
        return True

    def _record_commit(self, committed: CommittedBatch) -> None:
        if committed.has_effects and self._dispatcher:
            self._dispatcher.wake.set()
        self._stats.record_commit(committed.result)
        self._batch_log.log_commit(committed)

    def _synchronize_with_kafka(self) -> None:
        reader, source = self._reader, self._kafka_source
        if reader.has_joined:
            self._subscriber.require_one_database()
        if gap := reader.gap:
            reader.gap = None
            source.stop_at_gap(self._db, *gap)
        if source.queue.records and self._is_due("layout", _LAYOUT_INTERVAL_SECONDS) and source.has_layout_changed():
            reader.reset()
        if not reader.is_positioned:
            consumers.register_consumer(self._db, orders_by_version=self._config.versions == "in_order")
            reader.seek(source.load_offsets(self._db), source.get_checkpoints())
        if self._is_due("heartbeat", _HEARTBEAT_INTERVAL_SECONDS):
            self._send_heartbeat()

    def _send_heartbeat(self) -> int:
        """Returns the lag of all partitions, whichever process they are assigned to."""
        db, reader, source, stats = self._db, self._reader, self._kafka_source, self._stats
        source.send_heartbeat(db, reader.assigned, {} if source.queue.records else reader.ends)
        consumers.send_heartbeat(db)
        processes.send_heartbeat(db, self._process_id, self._registry.event_types, reader.assigned)
        reader.store_group_offsets(source.get_offsets(reader.assigned))
        topics = source.read_offsets(db)
        lags = {(topic.name, partition.number): partition.lag for topic in topics for partition in topic.partitions}
        stats.partition_lags = {key: lag for key, lag in lags.items() if key in reader.assigned}
        stats.circuits = {event_type: circuit.is_open for event_type, circuit in circuits.read_circuits(db).items()}
        if stats.circuits or stats.measures_latency:
            limit = MAX_PARKED_DURING_OUTAGE if stats.circuits else postgres.COUNT_LIMIT
            stats.parked_count = parked_events.count_parked(db, limit)
        is_paused = bool(stats.circuits) and stats.parked_count >= MAX_PARKED_DURING_OUTAGE
        if is_paused and not self._is_reading_paused:
            log.warning("%d events are parked; reading pauses until a failing event type succeeds", stats.parked_count)
            reader.reset()  # so that no call is left in flight
        self._is_reading_paused = is_paused
        return sum(topic.lag for topic in topics)

    def _is_idle(self, is_busy: bool) -> bool:
        """Caught up for a moment, so that an event that was committed just before the start is not left behind."""
        if is_busy or not self._is_caught_up():
            self._last_busy_at = time.monotonic()
        has_all_topics = len(self._kafka_source.layout) == len(self._topics)
        return time.monotonic() - self._last_busy_at > (_IDLE_SECONDS if has_all_topics else _NEW_TOPIC_IDLE_SECONDS)

    def _is_caught_up(self) -> bool:
        with self._bookkeeping_watchdog.watching(self._db.connection):
            if self._send_heartbeat() or is_any_retry_due(self._db):
                return False
            return not (self._dispatcher and self._dispatcher.is_busy(self._db.connection))

    def _handle_transient_error(self, error: Exception) -> None:
        """Prepare to try again, or raise `error` if that cannot help."""
        if isinstance(error, LockTimeoutError):
            log.info("Waiting for a lock that another process holds")
            with suppress(psycopg.Error), self._bookkeeping_watchdog.watching(self._db.connection):
                consumers.terminate_stale_batches(self._db, self._config.handler_timeout)
        elif isinstance(error, OffsetConflictError):
            log.info("A stored offset has changed; continuing from there")
            self._reader.reset()
        elif postgres.is_transient_error(error) or postgres.get_sqlstate(error) == sqlstates.QUERY_CANCELED:
            # A commit's outcome may be unknown, so only the stored offsets can say where to continue.
            log.warning("%s Retrying.", format_one_line(error).rstrip(".") + ".")
            self._reader.reset()
            self._db.connection.close()
            self._session.close()
        else:
            raise error
        self._error_count += 1
        self._stop_requested.wait(min(_MAX_RECONNECT_DELAY_SECONDS, 0.01 * 2 ** min(self._error_count, 10)))
