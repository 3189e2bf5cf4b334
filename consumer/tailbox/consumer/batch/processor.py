"""Running one batch from a source, and applying the failure policy if it rolls back."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from tailbox.clients.watchdog import Watchdog
from tailbox.codec.records import Aggregate, Record
from tailbox.consumer.batch.bisection import Batch, BatchQueue
from tailbox.consumer.batch.failures import (
    HANDLER_ERRORS,
    MAX_CONFLICT_COUNT,
    Rollback,
    RollbackCause,
    classify_error,
    classify_rollback,
)
from tailbox.consumer.batch.plan import BatchPlan
from tailbox.consumer.batch.result import BatchResult
from tailbox.consumer.batch.transaction import BatchTransaction, CommittedBatch, TransactionOptions
from tailbox.consumer.circuit_breaker import CircuitBreaker
from tailbox.consumer.config import ConsumerConfig
from tailbox.consumer.orm.session import Session
from tailbox.consumer.registry import Registry
from tailbox.consumer.sources.source import Source
from tailbox.consumer.writes.sender import BatchTooLargeError
from tailbox.errors import Unreachable, format_one_line
from tailbox.storage import consumers
from tailbox.storage.consumer_connection import ConsumerConnection

log = logging.getLogger("tailbox")

# After a duplicate, this many batches look their ids up before they claim them.
_DUPLICATE_PRECHECK_BATCH_COUNT = 10


class ConnectionLostError(Unreachable):
    """The batch's connection broke, or its server cannot write. The batch may or may not have committed."""


class BatchProcessor:
    """Owns one connection, and must be used from the thread that entered `watchdog`."""

    def __init__(
        self,
        config: ConsumerConfig,
        registry: Registry,
        session: Session,
        watchdog: Watchdog,
        circuit_breaker: CircuitBreaker,
        on_commit: Callable[[CommittedBatch], None],
        *,
        can_serialize: bool,
    ) -> None:
        self._config = config
        self._registry = registry
        self._session = session
        self._watchdog = watchdog
        self._on_commit = on_commit
        self._circuit_breaker = circuit_breaker
        self._can_serialize = can_serialize
        self._precheck_batch_count = 0
        self._is_serialized = False

    def process_batch(self, source: Source) -> BatchResult | None:
        """Run the next batch of the source's queue. Returns None if it rolled back and the queue was rearranged."""
        queue = source.queue
        batch = queue.peek_batch()
        options = TransactionOptions(
            serialize=self._is_serialized,
            expects_duplicates=self._precheck_batch_count > 0,
            retries_conflicts=queue.conflict_count < MAX_CONFLICT_COUNT,
        )
        rollback = None
        with self._watchdog.watching(self._session.connect()) as watch:
            transaction = BatchTransaction(self._config, self._registry, self._session, self._circuit_breaker, watch)
            try:
                committed = transaction.run(batch, source, options)
            except HANDLER_ERRORS as error:
                rollback = transaction.describe_rollback(error, batch)
        if rollback is not None:
            self._handle_rollback(rollback, batch, queue)
            return None
        result = committed.result
        source.record_commit(result)
        queue.record_commit(batch, result, is_too_long=watch.should_finish)
        self._is_serialized = committed.state.is_serialized and self._can_serialize
        self._precheck_batch_count = (
            _DUPLICATE_PRECHECK_BATCH_COUNT if result.duplicate_count else max(0, self._precheck_batch_count - 1)
        )
        self._on_commit(committed)
        return result

    @contextmanager
    def open_transaction(self) -> Iterator[ConsumerConnection]:
        """A transaction with a deadline, in which no handler runs."""
        connection = self._session.connect()
        with self._watchdog.watching(connection), connection.transaction():
            yield ConsumerConnection(connection, self._config.name)

    def disconnect(self) -> None:
        self._session.close()

    def preview_records(
        self, records: list[Record], source: Source, admitted_versions: Mapping[Aggregate, int]
    ) -> BatchPlan:
        """Return what a batch of these records would run once the records in flight reach `admitted_versions`."""
        with self._watchdog.watching(self._session.connect()) as watch:
            transaction = BatchTransaction(self._config, self._registry, self._session, self._circuit_breaker, watch)
            return transaction.preview(Batch(records), source, admitted_versions)

    def _handle_rollback(self, rollback: Rollback, batch: Batch, queue: BatchQueue) -> None:
        error, failed_indexes = rollback.error, rollback.failed_indexes
        cause = classify_rollback(rollback, queue.conflict_count, queue.connection_failure_count)
        if rollback.overdue_step is not None or cause is RollbackCause.CONNECTION_FAILURE:
            self._session.close()  # an interrupted handler may have left the protocol in the middle of a message
        match cause:
            case RollbackCause.DUPLICATE_CLAIM:
                self._precheck_batch_count = _DUPLICATE_PRECHECK_BATCH_COUNT
            case RollbackCause.BATCH_TOO_LARGE:
                assert isinstance(error, BatchTooLargeError)
                queue.limit_size(batch, error.max_size)
            case RollbackCause.SLOW_WRITES:
                queue.limit_size(
                    batch, max(1, (failed_indexes[0] if len(failed_indexes) == 1 else len(batch.records)) // 4)
                )
            case RollbackCause.TRANSACTION_CONFLICT:
                queue.conflict_count += bool(failed_indexes)
                self._serialize_batches(error)
            case RollbackCause.CONNECTION_FAILURE:
                queue.connection_failure_count += bool(failed_indexes)
                raise ConnectionLostError(f"The consumer's database failed: {format_one_line(error)}")
            case RollbackCause.HANDLER_TIMEOUT if len(failed_indexes) > 1:
                queue.use_single_event_calls(failed_indexes)
            case RollbackCause.HANDLER_TIMEOUT:
                timeout = TimeoutError(f"the handler passed its deadline of {self._config.handler_timeout:g} s")
                is_conclusive = rollback.is_conclusive or batch.has_single_event_calls or len(batch.records) == 1
                self._record_failure(rollback, timeout.with_traceback(error.__traceback__), is_conclusive, batch, queue)
            case RollbackCause.EVENT_FAILURE:
                if rollback.is_connection_lost:
                    message = f"the database connection was lost on {queue.connection_failure_count + 1} runs in a row"
                    error = ConnectionError(f"{message}: {format_one_line(error)}").with_traceback(error.__traceback__)
                self._record_failure(rollback, error, rollback.is_conclusive, batch, queue)
            case RollbackCause.OTHER:
                raise error

    def _record_failure(
        self, rollback: Rollback, error: BaseException, is_conclusive: bool, batch: Batch, queue: BatchQueue
    ) -> None:
        failure = None
        if is_conclusive:
            handler = self._registry.find_handler(batch.records[rollback.failed_indexes[0]].event)
            failure = classify_error(
                error, rollback.call_seconds, default_location=handler.location if handler else None
            )
        queue.record_failure(batch, rollback.failed_indexes, failure)

    def _serialize_batches(self, error: BaseException) -> None:
        if self._is_serialized or not self._can_serialize:
            return
        self._is_serialized = True
        log.info(
            "Serializing the batches of consumer %r for %d s, after: %s",
            self._config.name,
            consumers.SERIALIZE_SECONDS,
            format_one_line(error),
        )
        with self.open_transaction() as db:
            consumers.serialize_batches(db)
