import math

import pytest

from batch_support import make_record
from tailbox.consumer.batch.bisection import MAX_BATCH_BYTES, BatchQueue, BatchSizer
from tailbox.consumer.batch.failures import classify_error
from tailbox.consumer.batch.result import BatchResult
from tailbox.consumer.crash_detector import isolate_after_crashes

FAILURE = classify_error(ValueError())


def make_queue(record_count):
    queue = BatchQueue(10_000)
    queue.records = [make_record(n) for n in range(record_count)]
    return queue


def commit(queue, batch, pending=()):
    applied = [index for index in range(len(batch.records)) if index not in pending]
    queue.record_commit(batch, BatchResult(batch.records, [], applied, pending=pending))


@pytest.mark.parametrize("bad_index", [0, 1, 17, 499, 500, 998, 999])
def test_an_unattributed_failure_is_found_in_logarithmically_many_rollbacks(bad_index):
    queue = make_queue(1000)
    expected_order, bad_record = list(queue.records), queue.records[bad_index]
    committed, parked, rollback_count = [], [], 0
    while queue.records:
        batch = queue.peek_batch()
        called = [index for index in range(len(batch.records)) if index not in batch.known_failures]
        if any(batch.records[index] is bad_record for index in called):
            rollback_count += 1
            queue.record_failure(batch, called, FAILURE if len(called) == 1 else None)
            continue
        committed += batch.records
        parked += [batch.records[index] for index in batch.known_failures]
        commit(queue, batch)
    assert (committed, parked, queue.is_bisecting) == (expected_order, [bad_record], False)
    assert rollback_count <= 2 * math.log2(1000)


def test_a_suspected_event_runs_first_in_a_batch_with_savepoints():
    queue = make_queue(100)
    suspected_record = queue.records[40]
    queue.record_failure(queue.peek_batch(), [40], None)
    prefix = queue.peek_batch()
    commit(queue, prefix)
    batch = queue.peek_batch()
    assert (len(prefix.records), prefix.uses_savepoints) == (40, False)
    assert (batch.records[0], batch.uses_savepoints) == (suspected_record, True)


def test_savepoints_end_with_the_first_batch_without_failures():
    queue = make_queue(100)
    queue.record_failure(queue.peek_batch(), [0], None)
    commit(queue, queue.peek_batch())
    assert not queue.peek_batch().uses_savepoints


def test_pending_records_stay_at_the_front_in_order():
    queue = make_queue(5)
    records = list(queue.records)
    commit(queue, queue.peek_batch(), pending=[1, 3])
    assert queue.records == [records[1], records[3]]


def test_a_commit_after_a_rebalance_removes_no_new_record():
    queue = make_queue(3)
    batch = queue.peek_batch()
    queue.drop_records()
    queue.records = [make_record("new")]
    commit(queue, batch)
    assert len(queue.records) == 1


def test_a_batch_is_bounded_in_bytes():
    queue = make_queue(100)
    queue.record_bytes = 1_000_000
    assert len(queue.peek_batch().records) == MAX_BATCH_BYTES // 1_000_000


@pytest.mark.parametrize(
    ("finished_count", "is_too_long", "expected_size"),
    [(1000, False, 1501), (1000, True, 750), (80, True, 100), (1, True, 16)],
)
def test_the_batch_size_follows_what_fitted(finished_count, is_too_long, expected_size):
    sizer = BatchSizer(10_000)
    sizer.record_commit(1000, finished_count, is_too_long=is_too_long)
    assert sizer.size == expected_size


@pytest.mark.parametrize(("crash_count", "expected_size", "is_parked"), [(1, 10, False), (2, 1, False), (4, 1, True)])
def test_crashes_first_isolate_an_event_and_then_park_it(crash_count, expected_size, is_parked):
    queue = make_queue(10)
    isolate_after_crashes(queue, crash_count)
    batch = queue.peek_batch()
    assert (len(batch.records), 0 in batch.known_failures) == (expected_size, is_parked)
