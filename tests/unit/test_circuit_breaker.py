import pytest

import tailbox
from batch_support import get_aggregate, make_consumer, make_record, make_result
from tailbox.consumer.circuit_breaker import CircuitBreaker
from tailbox.storage.circuits import Circuit


@pytest.fixture
def breaker():
    return CircuitBreaker(make_consumer().config)


def fail_aggregates(breaker, names, error=None, call_seconds=0.0, circuit=None, **record_fields):
    records = [make_record(name, **record_fields) for name in names]
    errors = dict.fromkeys(range(len(records)), error or ConnectionError())
    return breaker.evaluate(make_result(records, errors, call_seconds), {"Step": circuit} if circuit else {})


def test_four_failing_aggregates_are_counted(breaker):
    decision = fail_aggregates(breaker, "abcd")
    assert (decision.updates, decision.uncounted_types) == ([], set())


def test_the_fifth_trips_the_circuit_and_refunds_the_earlier_ones(breaker):
    fail_aggregates(breaker, "abcd")
    decision = fail_aggregates(breaker, "e")
    assert ([update.is_open for update in decision.updates], decision.uncounted_types) == ([False], {"Step"})
    assert decision.refunds == {"Step": [get_aggregate(name) for name in "abcd"]}


def test_a_success_ends_the_streak(breaker):
    fail_aggregates(breaker, "abcd")
    breaker.evaluate(make_result([make_record("good")]), {})
    assert fail_aggregates(breaker, "e").updates == []


def test_a_success_of_another_type_does_not(breaker):
    fail_aggregates(breaker, "abcd")
    breaker.evaluate(make_result([make_record("good", "BatchA")]), {})
    assert fail_aggregates(breaker, "e").uncounted_types == {"Step"}


def test_later_is_not_a_failure(breaker):
    assert fail_aggregates(breaker, range(1000), tailbox.Later(60)).updates == []


def test_retries_that_fail_again_do_not_trip_it(breaker):
    assert fail_aggregates(breaker, range(100), call_seconds=1, has_failed=True).updates == []


@pytest.mark.parametrize("error", [ConnectionError(), tailbox.Later(60)])
def test_three_slow_calls_open_it(breaker, error):
    assert [update.is_open for update in fail_aggregates(breaker, "abc", error, call_seconds=1).updates] == [True]


@pytest.mark.parametrize(("call_seconds", "is_open"), [(0.02, False), (1, True)])
def test_overlapping_calls_open_it_only_by_their_share_of_the_time(call_seconds, is_open):
    breaker = CircuitBreaker(tailbox.Consumer("steps", aggregates=["order"], concurrency=32).config)
    (update,) = fail_aggregates(breaker, range(5000), call_seconds=call_seconds).updates
    assert update.is_open == is_open


def test_many_fast_calls_do_not_open_it(breaker):
    assert [update.is_open for update in fail_aggregates(breaker, range(5000), call_seconds=0.001).updates] == [False]


@pytest.mark.parametrize(
    ("probe_count", "call_seconds", "expected_delay"), [(0, 0, 2), (2, 0, 8), (99, 0, 15), (0, 60, 120)]
)
def test_probes_back_off(breaker, probe_count, call_seconds, expected_delay):
    circuit = Circuit(is_open=False, is_probe_due=True, probe_count=probe_count)
    (update,) = fail_aggregates(breaker, "a", call_seconds=call_seconds, circuit=circuit).updates
    assert update.probe_delay_seconds == expected_delay


def test_a_success_closes_it(breaker):
    assert breaker.evaluate(make_result([make_record("a")]), {"Step": Circuit(is_open=False)}).closed_types == ["Step"]


def test_attempts_are_counted_again_after_a_day(breaker):
    assert fail_aggregates(breaker, "a", circuit=Circuit(is_open=False, age_seconds=90_000)).uncounted_types == set()
