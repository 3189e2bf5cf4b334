"""The failure policy: why an event or a transaction failed, and what follows. No I/O."""

import asyncio
from collections.abc import Iterator, Sequence
from enum import Enum, auto

import msgspec

from tailbox.clients import sqlstates
from tailbox.clients.postgres import get_sqlstate, is_transient_error
from tailbox.clients.watchdog import INTERNAL_STEP, SHARED_STEP, HandlerTimeout
from tailbox.consumer.config import ConsumerConfig
from tailbox.consumer.tracebacks import describe_error
from tailbox.consumer.writes.sender import BatchTooLargeError
from tailbox.errors import Later, Reject, SetupError
from tailbox.storage.parked_events import ErrorDetails
from tailbox.storage.processed_events import DuplicateClaimError

# What counts as the failure of a user's function. KeyboardInterrupt does not.
HANDLER_ERRORS = (Exception, SystemExit, HandlerTimeout, asyncio.CancelledError, BaseExceptionGroup)

# After this many in a row, a transient failure is treated as an event's, so that no batch is retried for ever.
MAX_CONFLICT_COUNT = 16
MAX_CONNECTION_FAILURE_COUNT = 4

# The arrival of the missing version wakes the aggregate. This covers a race between the two.
_VERSION_GAP_RECHECK_SECONDS = 30.0


class TransactionLostError(Exception):
    """A handler ended the batch's transaction, or left it aborted."""

    def __init__(self, message: str = "the handler ended the transaction; it must not commit or roll back") -> None:
        super().__init__(message)


class ForeignWriteError(SetupError):
    """A handler wrote through a connection that is not in the batch's transaction."""


class FailureKind(Enum):
    ERROR = auto()  # a handler failed: retried with backoff
    UNPROCESSABLE = auto()  # no handler fits it: retried, since a deployment may bring one
    DEFERRED = auto()  # the handler raised Later: the attempt is not counted
    VERSION_GAP = auto()  # waits for a missing version
    CIRCUIT_OPEN = auto()  # the handler was not called
    PERMANENT = auto()  # waits for an operator


class Failure(msgspec.Struct, frozen=True):
    kind: FailureKind
    error: ErrorDetails
    delay_seconds: float = 0.0
    call_seconds: float | None = None  # None if no handler was called
    exception: BaseException | None = None


def build_failure(kind: FailureKind, message: str) -> Failure:
    return Failure(kind, ErrorDetails(message))


def classify_error(
    error: BaseException,
    call_seconds: float | None = None,
    default_kind: FailureKind = FailureKind.ERROR,
    default_location: str | None = None,
) -> Failure:
    details = describe_error(error, default_location)
    if isinstance(error, Later):
        return Failure(FailureKind.DEFERRED, details, float(error.seconds), call_seconds, error)
    return Failure(
        FailureKind.PERMANENT if isinstance(error, Reject) else default_kind, details, 0.0, call_seconds, error
    )


def unwrap_exception_group(error: BaseException) -> BaseException:
    """Return the exception that decides the outcome, since a TaskGroup wraps even a single one."""
    if not isinstance(error, BaseExceptionGroup):
        return error
    leaves = list(_iter_leaves(error))
    for leaf in leaves:
        if isinstance(leaf, Reject) or is_transaction_conflict(leaf):
            return leaf
    deferrals = [leaf for leaf in leaves if isinstance(leaf, Later)]
    if len(deferrals) == len(leaves):
        return max(deferrals, key=lambda deferral: deferral.seconds)
    return leaves[0] if len(leaves) == 1 and isinstance(leaves[0], HANDLER_ERRORS) else error


def _iter_leaves(error: BaseException) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions:
            yield from _iter_leaves(member)
    else:
        yield error


def plan_retry(
    failure: Failure, attempts: int, config: ConsumerConfig, *, is_counted: bool
) -> tuple[int, float | None]:
    """Return the attempts used, and the seconds until the next one, or None if it waits for an operator."""
    match failure.kind:
        case FailureKind.DEFERRED:
            return attempts, failure.delay_seconds
        case FailureKind.VERSION_GAP:
            return attempts, _VERSION_GAP_RECHECK_SECONDS
        case FailureKind.PERMANENT:
            return attempts + 1, None
        case FailureKind.CIRCUIT_OPEN:
            return attempts, 0.0
        case FailureKind.ERROR if not is_counted:
            return attempts, config.compute_backoff(attempts)
    attempts += 1
    return attempts, config.compute_backoff(attempts) if attempts < config.max_attempts else None


class RollbackCause(Enum):
    DUPLICATE_CLAIM = auto()  # run it again, looking the ids up first
    BATCH_TOO_LARGE = auto()  # run a part of it
    SLOW_WRITES = auto()  # the same
    TRANSACTION_CONFLICT = auto()  # run it again, serialized with the other processes
    CONNECTION_FAILURE = auto()  # reconnect, and run it again
    HANDLER_TIMEOUT = auto()  # find the event, with one call for each
    EVENT_FAILURE = auto()  # find the event by bisection
    OTHER = auto()  # nothing that an event caused: the error goes to the caller


class Rollback(msgspec.Struct, frozen=True):
    """What is known about a transaction that did not commit."""

    error: BaseException
    failed_indexes: Sequence[int] = ()  # one of these records caused it, if any did
    is_conclusive: bool = False  # no other event's work can have caused it
    call_seconds: float = 0.0
    overdue_step: int | None = None
    is_connection_lost: bool = False
    is_link_cut: bool = False


def is_transaction_conflict(error: BaseException) -> bool:
    return get_sqlstate(error) in sqlstates.TRANSACTION_CONFLICTS


def classify_rollback(rollback: Rollback, conflict_count: int, connection_failure_count: int) -> RollbackCause:
    """The counts are those of the rollbacks since the source's last commit."""
    error = rollback.error
    if isinstance(error, DuplicateClaimError):
        return RollbackCause.DUPLICATE_CLAIM
    if isinstance(error, BatchTooLargeError):
        return RollbackCause.BATCH_TOO_LARGE
    if isinstance(error, ForeignWriteError):
        return RollbackCause.OTHER
    if rollback.overdue_step == SHARED_STEP:
        return RollbackCause.SLOW_WRITES
    if rollback.overdue_step not in (None, INTERNAL_STEP) and not rollback.is_link_cut:
        return RollbackCause.HANDLER_TIMEOUT
    if is_transaction_conflict(error):
        transient_cause, is_exhausted = RollbackCause.TRANSACTION_CONFLICT, conflict_count >= MAX_CONFLICT_COUNT
    elif rollback.is_connection_lost or rollback.overdue_step is not None or _is_server_fault(rollback):
        transient_cause = RollbackCause.CONNECTION_FAILURE
        is_exhausted = connection_failure_count >= MAX_CONNECTION_FAILURE_COUNT
    else:
        return RollbackCause.EVENT_FAILURE if rollback.failed_indexes else RollbackCause.OTHER
    return RollbackCause.EVENT_FAILURE if is_exhausted and rollback.failed_indexes else transient_cause


def _is_server_fault(rollback: Rollback) -> bool:
    """An error that is traced to one call is that call's, even a read-only or connection error of another database."""
    return (
        len(rollback.failed_indexes) != 1 and bool(get_sqlstate(rollback.error)) and is_transient_error(rollback.error)
    )
