import asyncio
import random
import sys
import threading
import time
from contextlib import suppress

import psycopg
import pytest
import sqlalchemy
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

import tailbox
from support import build_consumer, fetch_column, fetch_value, insert_applied_row, make_event

CONCURRENCIES = pytest.mark.parametrize("concurrency", [1, 8])


class Base(DeclarativeBase):
    pass


class Applied(Base):
    __tablename__ = "applied"
    id: Mapped[int] = mapped_column(primary_key=True)
    aggregate: Mapped[str]
    n: Mapped[int]


def make_events(count, aggregate_count=None):
    return [make_event(n % (aggregate_count or count), n) for n in range(count)]


@CONCURRENCIES
def test_an_async_handler_reads_what_earlier_events_of_its_aggregate_queued(pipeline, concurrency):
    async def handle(event, tx):
        await asyncio.sleep(0.006)
        result = await tx.execute("SELECT count(*) FROM applied WHERE aggregate = %s", (event.aggregate_id,))
        (count,) = await result.fetchone()
        tx.insert("applied", aggregate=event.aggregate_id, n=count * 4 + int(event.aggregate_id))

    assert pipeline.deliver(build_consumer(handle, concurrency=concurrency), *make_events(40, 4)).errors == []
    pipeline.assert_once_and_in_order(40)


@CONCURRENCIES
def test_an_async_savepoint_lets_a_handler_catch_the_error_of_a_queued_write(pipeline, concurrency):
    async def handle(event, tx):
        with suppress(psycopg.errors.CheckViolation):
            async with tx.savepoint():
                tx.insert("applied", aggregate="undone", n=99)
                tx.insert("applied", aggregate="refused", n=-1)
        with suppress(ValueError):
            async with tx.savepoint():
                tx.insert("applied", aggregate="undone", n=99)
                raise ValueError
        insert_applied_row(event, tx)

    assert pipeline.deliver(build_consumer(handle, concurrency=concurrency), *make_events(3)).errors == []
    pipeline.assert_once_and_in_order(3)


@CONCURRENCIES
def test_an_async_batch_handler_and_a_plain_handler_share_a_consumer(pipeline, concurrency):
    async def handle_batch(events, tx):
        for event in events:
            insert_applied_row(event, tx)

    consumer = build_consumer(handle_batch, batch=True, concurrency=concurrency)
    consumer.on("Plain")(insert_applied_row)
    pipeline.deliver(consumer, *(make_event(n % 5, n, "Plain" if n % 3 else "Step") for n in range(60)))
    pipeline.assert_once_and_in_order(60)


@CONCURRENCIES
@pytest.mark.parametrize("reads", [False, True])
def test_an_async_session_does_not_block_the_event_loop(pipeline, concurrency, reads):
    async def handle(event, tx):
        assert isinstance(tx.session, AsyncSession)
        if reads:
            timer = asyncio.create_task(asyncio.sleep(0.001))
            await tx.session.execute(sqlalchemy.text("SELECT pg_sleep(0.05)"))
            assert timer.done()
        tx.session.add(Applied(aggregate=event.aggregate_id, n=event.payload["n"]))
        if event.payload["n"] == 6:
            raise ValueError

    result = pipeline.deliver(build_consumer(handle, orm="sqlalchemy", concurrency=concurrency), *make_events(7))
    assert [error.partition("\n")[0] for error in result.errors] == ["ValueError"]
    pipeline.assert_once_and_in_order(6)


@pytest.mark.parametrize("executes", [False, True], ids=["queues", "executes"])
@pytest.mark.parametrize("is_async", [False, True], ids=["threads", "tasks"])
def test_handlers_that_wait_first_overlap_beyond_the_number_of_connections(pipeline, is_async, executes):
    thread_barrier, task_barrier = threading.Barrier(50, timeout=60), asyncio.Barrier(50)
    statement = "INSERT INTO applied (aggregate, n) VALUES (pg_backend_pid(), %s)"

    def handle(event, tx):
        thread_barrier.wait()
        (tx.execute if executes else tx.defer)(statement, (event.payload["n"],))

    async def handle_async(event, tx):
        await task_barrier.wait()
        if executes:
            await tx.execute(statement, (event.payload["n"],))
        else:
            tx.defer(statement, (event.payload["n"],))

    consumer = build_consumer(handle_async if is_async else handle, concurrency=50, max_connections=3)
    assert pipeline.deliver(consumer, *make_events(50)).applied == 50
    assert fetch_value(pipeline.sink, "SELECT count(DISTINCT aggregate) FROM applied") <= (3 if executes else 1)


@pytest.mark.parametrize("orm", [None, "sqlalchemy"])
def test_handlers_that_read_wait_and_write_overlap_and_lose_no_update(pipeline, orm):
    pipeline.sink.execute("CREATE TABLE counter AS SELECT 0 AS total")
    barrier = threading.Barrier(4, timeout=60)

    def handle(event, tx):
        execute = (lambda text: tx.session.execute(sqlalchemy.text(text))) if orm else tx.execute
        execute("SELECT 1")
        if event.payload["n"] < 4:
            barrier.wait()
        (total,) = execute("SELECT total FROM counter FOR UPDATE").fetchone()
        time.sleep(0.002)
        execute(f"UPDATE counter SET total = {total + 1}")

    assert pipeline.deliver(build_consumer(handle, orm=orm, concurrency=4), *make_events(60)).errors == []
    assert fetch_value(pipeline.sink, "SELECT total FROM counter") == 60


@pytest.mark.parametrize("reads", [False, True])
def test_a_slow_handler_does_not_keep_finished_ones_from_committing(pipeline, reads):
    def handle(event, tx):
        if event.payload["n"] == 0:
            if reads:
                tx.execute("SELECT 1")
            pipeline.wait_for_applied(99)
        insert_applied_row(event, tx)

    assert pipeline.deliver(build_consumer(handle, concurrency=4), *make_events(100)).errors == []
    assert pipeline.fetch_applied()[-1] == 0


async def sleep_async(tx):
    await asyncio.sleep(3600)


async def read_then_sleep_async(tx):
    await tx.execute("SELECT 1")
    await asyncio.sleep(3600)


async def exit_async(tx):
    sys.exit(0)


ASYNC_FAULTS = {
    "sleeps": (sleep_async, "deadline"),
    "reads, then sleeps": (read_then_sleep_async, "deadline"),
    "sleeps in SQL": (lambda tx: tx.execute("SELECT pg_sleep(3600)"), "deadline"),
    "bad SQL": (lambda tx: tx.execute("SELECT nothing"), "UndefinedColumn"),
    "kills its connection": (lambda tx: tx.execute("SELECT pg_terminate_backend(pg_backend_pid())"), "lost"),
    "exits": (exit_async, "SystemExit"),
}


@CONCURRENCIES
@pytest.mark.parametrize("fault_name", ASYNC_FAULTS)
def test_a_bad_async_event_holds_up_only_its_aggregate(pipeline, fault_name, concurrency):
    inject_fault, expected_cause = ASYNC_FAULTS[fault_name]

    async def handle(event, tx):
        insert_applied_row(event, tx)
        if event.payload["n"] == 4:
            await inject_fault(tx)

    consumer = build_consumer(handle, concurrency=concurrency, handler_timeout=1 if "sleeps" in fault_name else 60)
    result = pipeline.deliver(consumer, *make_events(12, 4))
    assert sorted(pipeline.fetch_applied()) == [n for n in range(12) if n not in (4, 8)]
    assert len(result.errors) == 1 and expected_cause in result.errors[0]


@pytest.mark.parametrize("reads", [False, True])
def test_a_thread_that_passes_its_deadline_cannot_write_afterwards(pipeline, reads):
    resume, has_ended = threading.Event(), threading.Event()

    def handle(event, tx):
        try:
            if event.payload["n"] == 0:
                if reads:
                    tx.execute("SELECT 1")
                resume.wait()
            tx.execute("INSERT INTO applied (aggregate, n) VALUES ('a', %s)", (event.payload["n"],))
        finally:
            if event.payload["n"] == 0:
                has_ended.set()

    result = pipeline.deliver(build_consumer(handle, concurrency=2, handler_timeout=1), *make_events(2))
    resume.set()
    assert has_ended.wait(60) and pipeline.fetch_applied() == [1] and "deadline" in result.errors[0]


@pytest.mark.parametrize("is_async", [False, True], ids=["threads", "tasks"])
@pytest.mark.parametrize("seed", range(4))
def test_once_only_and_order_with_concurrency(pipeline, seed, is_async):
    rng = random.Random(seed)
    events = [make_event(rng.randrange(15), n, rng.choice(["Step", "Step", "Reads", "Other"])) for n in range(300)]
    broken = {n: rng.choice(["raise", "queued"]) for n in rng.sample(range(300), 6)}
    delays = [rng.choice([0, 0, 0.001, 0.01]) for _ in events]

    def finish(event, tx):
        insert_applied_row(event, tx)
        tx.effect(event, "call")
        if broken.get(event.payload["n"]) == "queued":
            tx.insert("applied", aggregate="x", n=-1)
        if broken.get(event.payload["n"]) == "raise":
            raise ValueError

    def handle(event, tx):
        time.sleep(delays[event.payload["n"]])
        if event.type == "Reads":
            tx.execute("SELECT 1")
        finish(event, tx)

    async def handle_async(event, tx):
        await asyncio.sleep(delays[event.payload["n"]])
        if event.type == "Reads":
            await tx.execute("SELECT 1")
        finish(event, tx)

    consumer = tailbox.Consumer("c", aggregates=["order"], concurrency=rng.choice([2, 16]), max_connections=4)
    consumer.on("Step", "Reads")(handle_async if is_async else handle)
    consumer.effect("call")(lambda call: None)
    pipeline.deliver(consumer, *events, *events[100:150])
    handled = [event for event in events if event.type != "Other"]
    for aggregate in map(str, range(15)):
        numbers = [event.payload["n"] for event in handled if event.aggregate_id == aggregate]
        first_broken = min((n for n in numbers if n in broken), default=300)
        assert pipeline.fetch_applied(aggregate) == [n for n in numbers if n < first_broken]
    broken.clear()
    assert pipeline.deliver(consumer, retry=True).errors == []
    by_aggregate = fetch_column(pipeline.sink, "SELECT n FROM applied ORDER BY aggregate::int, id")
    assert by_aggregate == [e.payload["n"] for e in sorted(handled, key=lambda event: int(event.aggregate_id))]
    assert fetch_value(pipeline.sink, "SELECT count(*) FROM tailbox.effects") == len(handled)


@CONCURRENCIES
def test_a_handler_is_not_called_for_a_stale_or_early_version(pipeline, concurrency):
    called_versions = []

    async def handle(event, tx):
        called_versions.append(event.version)

    consumer = build_consumer(handle, concurrency=concurrency, versions="in_order")
    pipeline.deliver(consumer, *(make_event("a", 0, version=version) for version in (1, 2, 1, 4)))
    assert called_versions == [1, 2]


def test_versioned_events_overlap_while_earlier_versions_are_in_flight(pipeline):
    # Three admissions. A call that was wrongly predicted to wait for a version would run on the worker's thread.
    thread_names = set()

    def handle(event, tx):
        thread_names.add(threading.current_thread().name)

    events = [make_event(n % 4, n, version=n // 4 + 1) for n in range(4100)]
    assert pipeline.deliver(build_consumer(handle, concurrency=4, versions="in_order"), *events).applied == 4100
    assert thread_names == {"tailbox-handler"}


def test_a_backlog_for_a_batch_handler_does_not_starve_another_handler(pipeline):
    has_run = threading.Event()

    def handle_batch(events, tx):
        assert events[0].payload["n"] < 4 or has_run.wait(30)

    consumer = build_consumer(handle_batch, batch=True, concurrency=2)
    consumer.on("Plain")(lambda event, tx: has_run.set())
    events = make_events(400, 4)
    events.insert(4, make_event("other", 0, "Plain"))
    assert pipeline.deliver(consumer, *events).errors == []


def test_an_async_hook_that_hangs_is_cancelled(pipeline, caplog):
    caplog.set_level("ERROR", "tailbox")
    consumer = build_consumer(lambda event, tx: tx.on_commit(asyncio.Event().wait), handler_timeout=1)
    assert pipeline.deliver(consumer, make_event(0, 0)).applied == 1
    assert [record.exc_info[0] for record in caplog.records if record.exc_info] == [TimeoutError]
