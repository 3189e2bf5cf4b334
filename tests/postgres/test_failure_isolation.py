"""Failures cost a bounded amount of work, counted in handler calls and transactions."""

import time
from collections import Counter

import pytest

import tailbox
from support import build_consumer, fetch_column, fetch_value, insert_applied_row, make_event

BURST_SIZE = 2000


def raise_key_error(tx):
    raise KeyError("missing")


def read_then_defer(tx):
    tx.execute("SELECT count(*) FROM applied")
    raise tailbox.Later(1800)


FAILURES = {
    "raises": raise_key_error,
    "reads, then raises Later": read_then_defer,
    "queues a refused write": lambda tx: tx.insert("applied", aggregate="x", n=-1),
    "violates a deferred constraint": lambda tx: tx.insert("children", parent_id=1),
}


def count_commits(pipeline):
    return fetch_value(pipeline.sink, "SELECT count(DISTINCT parked_at) FROM tailbox.parked_events")


@pytest.mark.parametrize("batch", [False, True], ids=["on", "on_batch"])
@pytest.mark.parametrize("failure_name", FAILURES)
def test_a_burst_of_failures_is_parked_in_few_transactions(pipeline, failure_name, batch):
    pipeline.sink.execute("""
        CREATE TABLE parents (id int PRIMARY KEY);
        CREATE TABLE children (parent_id int REFERENCES parents DEFERRABLE INITIALLY DEFERRED)
    """)

    def handle(event, tx):
        if event.payload["n"] < BURST_SIZE:
            FAILURES[failure_name](tx)
        else:
            insert_applied_row(event, tx)

    handler = (lambda events, tx: [handle(event, tx) for event in events]) if batch else handle
    result = pipeline.deliver(build_consumer(handler, batch), *(make_event(n, n) for n in range(BURST_SIZE + 1)))
    assert (result.parked, pipeline.fetch_applied()) == (BURST_SIZE, [BURST_SIZE])
    assert count_commits(pipeline) < BURST_SIZE / 20


def test_failures_between_good_events_run_a_bounded_number_of_times(pipeline):
    call_counts = Counter()

    def handle(event, tx):
        call_counts[event.id] += 1
        insert_applied_row(event, tx)
        tx.execute("SELECT 1 / %s", (event.payload["n"] % 2,))

    result = pipeline.deliver(build_consumer(handle), *(make_event(n, n) for n in range(600)))
    assert (result.parked, pipeline.fetch_applied()) == (300, list(range(1, 600, 2)))
    assert max(call_counts.values()) <= 3


def test_slow_queued_statements_make_short_batches_and_park_nothing(pipeline):
    pipeline.sink.execute("ALTER TABLE applied ADD transaction_id xid8 DEFAULT pg_current_xact_id()")

    def handle(event, tx):
        tx.defer("INSERT INTO applied (aggregate, n) SELECT 'a', %s FROM pg_sleep(0.1)", (event.payload["n"],))

    result = pipeline.deliver(build_consumer(handle, handler_timeout=1), *(make_event(n, n) for n in range(30)))
    assert (result.parked, pipeline.fetch_applied()) == (0, list(range(30)))
    assert max(fetch_column(pipeline.sink, "SELECT count(*) FROM applied GROUP BY transaction_id")) <= 15


def test_a_hang_in_a_batch_handler_costs_two_timeouts(pipeline):
    hang_count = 0

    def handle(events, tx):
        nonlocal hang_count
        for event in events:
            insert_applied_row(event, tx)
            if event.payload["n"] == 700:
                hang_count += 1
                tx.execute("SELECT 1")
                time.sleep(3600)

    consumer = build_consumer(handle, batch=True, handler_timeout=1)
    result = pipeline.deliver(consumer, *(make_event(n, n) for n in range(1000)))
    assert (hang_count, result.applied, result.parked) == (2, 999, 1)
