"""Bad events and outages do not hold up other events, with a running consumer and the real broker."""

import threading
import time
from collections import Counter
from contextlib import contextmanager

import psutil
import pytest

import tailbox
from lab.servers import wait_until
from support import build_consumer, fetch_column, fetch_value, insert_applied_row
from tailbox.consumer import worker


@contextmanager
def run_in_thread(pipeline, consumer):
    thread = threading.Thread(target=consumer.run, kwargs={"settings": pipeline.settings})
    thread.start()
    try:
        yield
    finally:
        consumer.stop()
        thread.join()


def publish(pipeline, event_type, numbers):
    with pipeline.outbox.transaction():
        tailbox.emit_many(pipeline.outbox, [tailbox.NewEvent("order", n, event_type, {"n": n}) for n in numbers])
    pipeline.relay_once()


def count_parked(pipeline):
    return fetch_value(pipeline.sink, "SELECT count(*) FROM tailbox.parked_events")


@pytest.mark.parametrize("error", [KeyError("missing"), tailbox.Later(1800)], ids=["raises", "Later"])
def test_good_events_behind_ten_thousand_failures_are_applied_without_waiting_for_a_retry(pipeline, error):
    def handle(event, tx):
        if event.payload["n"] < 10_000:
            raise error.with_traceback(None)
        insert_applied_row(event, tx)

    publish(pipeline, "Step", range(10_600))
    build_consumer(handle, retry_seconds=(3600, 3600)).run(until_idle=True, settings=pipeline.settings)
    assert (sorted(pipeline.fetch_applied()), count_parked(pipeline)) == (list(range(10_000, 10_600)), 10_000)


def test_a_slow_outage_opens_a_circuit_and_other_types_keep_flowing(pipeline):
    is_down, failed_calls = True, []

    def call_dependency(event, tx):
        if is_down:
            failed_calls.append(event.id)
            time.sleep(1)
            raise ConnectionError("the provider is down")
        insert_applied_row(event, tx)

    consumer = build_consumer(call_dependency, max_attempts=1, retry_seconds=(0.5, 1))
    consumer.on("Other")(insert_applied_row)
    publish(pipeline, "Step", range(500))
    publish(pipeline, "Other", range(500, 600))
    with run_in_thread(pipeline, consumer):
        pipeline.wait_for_applied(100)
        wait_until(lambda: count_parked(pipeline) == 500)
        assert fetch_column(pipeline.sink, "SELECT state FROM tailbox.circuits") == ["open"]
        assert len(failed_calls) < 20 and {attempts for attempts, _ in pipeline.fetch_parked()} == {0}
        is_down = False
        pipeline.wait_for_applied(600)
        wait_until(lambda: not fetch_value(pipeline.sink, "SELECT count(*) FROM tailbox.circuits"))
    pipeline.assert_once_and_in_order(600)


def test_bad_aggregates_with_no_other_traffic_are_probed_with_backoff(pipeline):
    call_counts = Counter()

    def handle(event, tx):
        call_counts[event.id] += 1
        raise KeyError

    publish(pipeline, "Step", range(5))
    with run_in_thread(pipeline, build_consumer(handle, retry_seconds=(0.05, 300))):
        query = "SELECT probe_count, extract(epoch FROM probe_at - now()) FROM tailbox.circuits WHERE probe_count >= 6"
        probe_count, _ = wait_until(lambda: pipeline.sink.execute(query).fetchone())
    assert call_counts.total() <= 5 + probe_count + 1


def test_bad_events_use_up_their_attempts_once_another_succeeds(pipeline):
    def handle(event, tx):
        if event.payload["n"] < 20:
            raise KeyError
        insert_applied_row(event, tx)

    publish(pipeline, "Step", range(20))
    with run_in_thread(pipeline, build_consumer(handle, max_attempts=3, retry_seconds=(0.01, 0.02))):
        wait_until(lambda: count_parked(pipeline) == 20)
        publish(pipeline, "Step", [20])
        stuck = "SELECT count(*) FROM tailbox.blocked_aggregates WHERE retry_at IS NULL"
        wait_until(lambda: fetch_value(pipeline.sink, stuck) == 20)
    assert {attempts for attempts, _ in pipeline.fetch_parked()} == {3}


def test_reading_pauses_at_the_bound_on_parked_events_and_resumes_after_the_outage(pipeline, monkeypatch, caplog):
    monkeypatch.setattr(worker, "MAX_PARKED_DURING_OUTAGE", 50)
    monkeypatch.setattr(worker, "_HEARTBEAT_INTERVAL_SECONDS", 0.1)
    caplog.set_level("WARNING")
    is_down = True

    def handle(event, tx):
        if is_down:
            raise ConnectionError
        insert_applied_row(event, tx)

    publish(pipeline, "Step", range(50))
    with run_in_thread(pipeline, build_consumer(handle, retry_seconds=(0.05, 0.1))):
        wait_until(lambda: "reading pauses" in caplog.text)
        publish(pipeline, "Step", range(50, 100))
        probe_count = fetch_value(pipeline.sink, "SELECT probe_count FROM tailbox.circuits")
        wait_until(lambda: fetch_value(pipeline.sink, "SELECT probe_count FROM tailbox.circuits") > probe_count + 3)
        assert count_parked(pipeline) == 50
        is_down = False
        pipeline.wait_for_applied(100)


@pytest.mark.slow
def test_memory_stays_under_250_mb_with_large_payloads_that_compress_well(pipeline):
    pipeline.outbox.execute("""
        INSERT INTO tailbox.outbox (aggregatetype, aggregateid, type, payload)
        SELECT 'order', n, 'Step', jsonb_build_object('n', n, 'text', repeat('x', CASE WHEN n > 5000 THEN 999000 END))
        FROM generate_series(1, 6200) n
    """)
    pipeline.relay_once()
    consumer = psutil.Process(pipeline.start_consumer().pid)
    resident_sizes = []

    def has_applied_all():
        resident_sizes.append(consumer.memory_info().rss)
        return len(pipeline.fetch_applied()) == 6200

    wait_until(has_applied_all, 120, interval_seconds=0.01)
    assert max(resident_sizes) < 250e6
