import random
from datetime import UTC, datetime

import pytest

from batch_support import get_aggregate, make_consumer, make_plan, make_record
from tailbox.codec.records import MalformedRecordError
from tailbox.consumer.batch.failures import FailureKind, classify_error
from tailbox.consumer.batch.plan import build_steps, find_first_occurrences
from tailbox.consumer.batch.result import CallOutcomes, build_result
from tailbox.storage.circuits import Circuit


def get_failure_kinds(plan):
    return {index: failure.kind for index, failure in plan.failures.items()}


def test_usual_records_are_all_runnable():
    plan = make_plan([make_record(n) for n in range(3)])
    assert (list(plan.runnable), plan.failures, plan.held_from) == ([0, 1, 2], {}, {})


def test_duplicates_and_blocked_aggregates_do_not_run():
    plan = make_plan([make_record(n) for n in "abca"], duplicates={1}, blocked={get_aggregate("a")})
    assert list(plan.runnable) == [2]


def test_a_type_without_a_handler_is_ignored_by_default():
    assert list(make_plan([make_record("a", "Other")]).ignored) == [0]


def test_a_type_without_a_handler_can_be_parked():
    plan = make_plan([make_record("a", "Other"), make_record("a")], make_consumer(unhandled="park"))
    assert (get_failure_kinds(plan), list(plan.runnable)) == ({0: FailureKind.UNPROCESSABLE}, [])


def test_a_malformed_record_waits_for_an_operator():
    record = make_record("a")
    record.event = MalformedRecordError("no id")
    assert get_failure_kinds(make_plan([record])) == {0: FailureKind.PERMANENT}


def test_an_event_from_before_the_pruned_ids_does_not_run():
    records = [make_record("a")]
    pruned_before = datetime.now(UTC)
    assert list(make_plan([*records, make_record("b")], pruned_before=pruned_before).runnable) == [1]


@pytest.mark.parametrize(
    ("mode", "expected_runnable", "expected_stale", "expected_failures"),
    [
        ("skip_stale", [1, 3, 4], [0, 2], {}),
        ("in_order", [1], [0, 2], {3: FailureKind.VERSION_GAP}),
    ],
)
def test_versions_are_checked_against_the_stored_one(mode, expected_runnable, expected_stale, expected_failures):
    records = [make_record("a", version=version) for version in (2, 3, 3, 5, 6)]
    plan = make_plan(records, make_consumer(versions=mode), versions={get_aggregate("a"): 2})
    assert (plan.runnable, plan.stale, get_failure_kinds(plan)) == (
        expected_runnable,
        expected_stale,
        expected_failures,
    )


@pytest.mark.parametrize(
    ("circuit", "expected_runnable"),
    [(Circuit(is_open=False), [0, 1, 2]), (Circuit(is_open=True), [2]), (Circuit(True, is_probe_due=True), [0, 2])],
    ids=["failing", "open", "probe"],
)
def test_an_open_circuit_lets_only_a_probe_of_its_type_run(circuit, expected_runnable):
    records = [make_record("a"), make_record("b"), make_record("c", "BatchA")]
    assert list(make_plan(records, circuits={"Step": circuit}).runnable) == expected_runnable


def test_only_the_first_record_with_an_id_counts():
    first, second = make_record("a"), make_record("b")
    assert find_first_occurrences([first, second, first]) == [0, 1]


@pytest.mark.parametrize("seed", range(20))
def test_steps_keep_each_aggregates_order(seed):
    rng = random.Random(seed)
    records = [make_record(rng.randrange(5), rng.choice(["Step", "BatchA", "BatchB"])) for _ in range(60)]
    plan = make_plan(records)
    order = [index for _, indexes in build_steps(plan, plan.runnable) for index in indexes]
    assert sorted(order, key=lambda index: records[index].key) == sorted(
        range(60), key=lambda index: records[index].key
    )


@pytest.mark.parametrize("seed", range(50))
def test_each_record_gets_one_outcome_and_none_overtakes_an_unfinished_one(seed):
    rng = random.Random(seed)
    records = [make_record(rng.randrange(6), rng.choice(["Step", "Step", "Other"])) for _ in range(40)]
    known_failures = {rng.randrange(40): classify_error(ValueError())}
    plan = make_plan(records, known_failures=known_failures, blocked={get_aggregate(0)})
    outcomes, stopped = CallOutcomes(), set()
    for index in plan.runnable[: rng.randrange(1, 40)]:
        if records[index].key in stopped:
            continue
        if rng.random() < 0.85:
            outcomes.succeeded.append(index)
            continue
        stopped.add(records[index].key)
        if rng.random() < 0.5:  # otherwise it is postponed
            outcomes.failures[index] = classify_error(ValueError())

    result = build_result(plan, outcomes)
    parked = [parked_record.index for parked_record in result.parked]
    finished = [*result.applied, *result.ignored]
    assert sorted([*finished, *parked, *result.pending]) == list(range(40))
    for index in (*parked, *result.pending):
        assert not any(later > index and records[later].key == records[index].key for later in finished)
    assert not {records[index].key for index in parked} & {records[index].key for index in result.pending}
    assert sorted([*finished, *result.released_claims]) == sorted([*plan.runnable, *plan.ignored])
