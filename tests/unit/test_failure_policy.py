import psycopg
import pytest

import tailbox
from batch_support import make_consumer
from tailbox.clients.watchdog import INTERNAL_STEP, SHARED_STEP
from tailbox.consumer.batch.failures import (
    MAX_CONFLICT_COUNT,
    MAX_CONNECTION_FAILURE_COUNT,
    ForeignWriteError,
    Rollback,
    RollbackCause,
    classify_error,
    classify_rollback,
    plan_retry,
)
from tailbox.consumer.tracebacks import describe_error
from tailbox.consumer.writes.sender import BatchTooLargeError
from tailbox.storage.processed_events import DuplicateClaimError

DEADLOCK = psycopg.errors.DeadlockDetected()
READ_ONLY = psycopg.errors.ReadOnlySqlTransaction()
CANCELED = psycopg.errors.QueryCanceled()

ROLLBACKS = {
    "duplicate": (Rollback(DuplicateClaimError()), RollbackCause.DUPLICATE_CLAIM),
    "temporary table": (Rollback(BatchTooLargeError(1), [0, 1]), RollbackCause.BATCH_TOO_LARGE),
    "slow writes": (Rollback(CANCELED, [3], overdue_step=SHARED_STEP), RollbackCause.SLOW_WRITES),
    "slow handler": (Rollback(CANCELED, [3], overdue_step=3), RollbackCause.HANDLER_TIMEOUT),
    "hung link": (Rollback(CANCELED, [3], overdue_step=3, is_link_cut=True), RollbackCause.CONNECTION_FAILURE),
    "slow commit": (Rollback(CANCELED, [0, 1], overdue_step=INTERNAL_STEP), RollbackCause.CONNECTION_FAILURE),
    "deadlock": (Rollback(DEADLOCK, [3]), RollbackCause.TRANSACTION_CONFLICT),
    "lost connection": (Rollback(OSError(), [3], is_connection_lost=True), RollbackCause.CONNECTION_FAILURE),
    "read-only server": (Rollback(READ_ONLY), RollbackCause.CONNECTION_FAILURE),
    "read-only error in a handler": (Rollback(READ_ONLY, [3]), RollbackCause.EVENT_FAILURE),
    "handler error": (Rollback(KeyError(), [3]), RollbackCause.EVENT_FAILURE),
    "foreign write": (Rollback(ForeignWriteError(), [3]), RollbackCause.OTHER),
    "error before any handler": (Rollback(psycopg.errors.UndefinedTable()), RollbackCause.OTHER),
}


@pytest.mark.parametrize(("rollback", "expected_cause"), ROLLBACKS.values(), ids=ROLLBACKS)
def test_a_rollback_is_classified(rollback, expected_cause):
    assert classify_rollback(rollback, 0, 0) is expected_cause


@pytest.mark.parametrize("name", ["deadlock", "lost connection", "slow commit"])
def test_a_transient_failure_that_keeps_recurring_becomes_an_events(name):
    cause = classify_rollback(ROLLBACKS[name][0], MAX_CONFLICT_COUNT, MAX_CONNECTION_FAILURE_COUNT)
    assert cause is RollbackCause.EVENT_FAILURE


def test_a_failure_before_any_handler_never_becomes_an_events():
    assert classify_rollback(Rollback(READ_ONLY), 1000, 1000) is RollbackCause.CONNECTION_FAILURE


@pytest.mark.parametrize(
    ("error", "attempts", "is_counted", "expected_attempts", "is_retried"),
    [
        (ValueError(), 0, True, 1, True),
        (ValueError(), 2, True, 3, False),
        (ValueError(), 2, False, 2, True),
        (SystemExit(0), 0, True, 1, True),
        (tailbox.Reject("no"), 0, False, 1, False),
        (tailbox.Later(60), 2, True, 2, True),
    ],
)
def test_attempts_are_counted_up_to_the_limit(error, attempts, is_counted, expected_attempts, is_retried):
    config = make_consumer(max_attempts=3).config
    used_attempts, delay_seconds = plan_retry(classify_error(error), attempts, config, is_counted=is_counted)
    assert (used_attempts, delay_seconds is not None) == (expected_attempts, is_retried)


@pytest.mark.parametrize(("attempts", "longest_delay"), [(1, 1), (5, 16), (10**6, 300)])
def test_backoff_doubles_up_to_its_cap_with_jitter(attempts, longest_delay):
    delays = {make_consumer().config.compute_backoff(attempts) for _ in range(10)}
    assert len(delays) > 1 and all(longest_delay / 2 <= delay <= longest_delay for delay in delays)


def raise_with_cause():
    try:
        {}["sku"]
    except KeyError as error:
        raise ValueError("bad order \x00") from error


def test_an_error_is_stored_with_its_traceback_its_cause_and_its_line():
    with pytest.raises(ValueError) as raised:
        raise_with_cause()
    details = describe_error(raised.value)
    assert details.text.splitlines()[0] == r"ValueError: bad order \x00"
    assert "Caused by: KeyError: 'sku'" in details.text and '{}["sku"]' in details.text
    assert (details.error_class, details.location) == (
        "ValueError",
        f"{__file__}:{raise_with_cause.__code__.co_firstlineno + 4}",
    )


def test_the_members_of_an_exception_group_are_stored():
    assert "Group member: KeyError: 1" in describe_error(ExceptionGroup("tasks", [KeyError(1)])).text
