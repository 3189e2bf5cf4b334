from batch_support import make_record, make_result
from tailbox.consumer.batch.transaction import CommittedBatch
from tailbox.consumer.batch_log import BatchLog
from tailbox.consumer.circuit_breaker import CircuitDecision
from tailbox.storage.consumers import ConsumerState


def test_each_distinct_failure_is_logged_once_and_then_counted(caplog):
    caplog.set_level("INFO")
    now = 0.0
    batch_log = BatchLog("c", lambda: now)
    errors = {n: (KeyError if n % 2 else ValueError)(n) for n in range(1000)}
    result = make_result([make_record(n) for n in errors], errors)
    batch_log.log_commit(CommittedBatch(result, ConsumerState(None), CircuitDecision(), (), False))
    batch_log.log_counts()
    assert [(r.error_class, r.exc_info[1], r.event_type) for r in caplog.records] == [
        ("ValueError", errors[0], "Step"),
        ("KeyError", errors[1], "Step"),
    ]
    now = 31.0
    batch_log.log_counts()
    assert [(r.error_class, r.count) for r in caplog.records[2:]] == [("ValueError", 499), ("KeyError", 499)]
