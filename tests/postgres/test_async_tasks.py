"""Async handlers that start tasks or use timeouts."""

import asyncio
from contextlib import suppress

import pytest
import sqlalchemy

import tailbox
from support import build_consumer, insert_applied_row, make_event

pytestmark = pytest.mark.parametrize("concurrency", [1, 8])

INSERT_ORPHAN = "INSERT INTO applied (aggregate, n) VALUES ('orphan', 99)"


async def raise_error(error):
    raise error


@pytest.mark.parametrize("access", ["insert", "execute", "session", "savepoint"])
def test_a_task_that_outlives_its_failed_handler_cannot_write(pipeline, concurrency, access):
    has_started, may_write, has_ended = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def write_late(tx):
        try:
            session = tx.session
            if access == "savepoint":
                async with tx.savepoint():
                    await tx.execute(INSERT_ORPHAN)
                    has_started.set()
                    await may_write.wait()
            has_started.set()
            await may_write.wait()
            if access == "insert":
                tx.insert("applied", aggregate="orphan", n=99)
            elif access == "execute":
                await tx.execute(INSERT_ORPHAN)
            else:
                await session.execute(sqlalchemy.text(INSERT_ORPHAN))
        finally:
            has_ended.set()

    async def fail():
        await has_started.wait()
        raise ValueError

    async def handle(event, tx):
        if event.payload["n"] == 0:
            await asyncio.gather(write_late(tx), fail())
        await has_started.wait()
        await asyncio.sleep(0.05)
        may_write.set()
        await has_ended.wait()
        insert_applied_row(event, tx)

    consumer = build_consumer(handle, orm="sqlalchemy", concurrency=concurrency)
    result = pipeline.deliver(consumer, make_event(0, 0), make_event(1, 1))
    assert [error.partition("\n")[0] for error in result.errors] == ["ValueError"]
    assert pipeline.fetch_applied() == [1]


def test_no_write_is_lost_that_one_task_queues_while_another_runs_a_statement(pipeline, concurrency):
    queued = {}

    async def handle(event, tx):
        statement, write_count = asyncio.create_task(tx.execute("SELECT 1")), 0
        while not statement.done() and write_count < 2000:
            tx.insert("applied", aggregate=event.aggregate_id, n=write_count)
            write_count += 1
            await asyncio.sleep(0)
        await statement
        queued[event.aggregate_id] = list(range(write_count))

    assert (
        pipeline.deliver(build_consumer(handle, concurrency=concurrency), *(make_event(n, n) for n in range(8))).applied
        == 8
    )
    assert {aggregate: pipeline.fetch_applied(aggregate) for aggregate in queued} == queued


@pytest.mark.parametrize("uses_session", [False, True])
def test_a_timeout_around_a_savepoint_undoes_it_and_keeps_the_connection(pipeline, concurrency, uses_session):
    async def handle(event, tx):
        await tx.execute("SELECT 1")
        with suppress(TimeoutError):
            async with asyncio.timeout(0.05 * event.payload["n"]), tx.savepoint():
                tx.insert("applied", aggregate="undone", n=99)
                statement = "SELECT pg_sleep(0.3)"
                await (tx.session.execute(sqlalchemy.text(statement)) if uses_session else tx.execute(statement))
        insert_applied_row(event, tx)

    consumer = build_consumer(handle, orm="sqlalchemy" if uses_session else None, concurrency=concurrency)
    assert pipeline.deliver(consumer, make_event(0, 0), make_event(1, 1)).errors == []
    assert sorted(pipeline.fetch_applied()) == [0, 1]


@pytest.mark.parametrize("error", [tailbox.Later(60), tailbox.Reject("no"), ValueError("no")], ids=repr)
def test_an_error_in_a_task_group_has_the_same_outcome_as_one_in_the_handler(pipeline, concurrency, error):
    async def handle(event, tx):
        if event.payload["n"] == 0:
            raise error
        async with asyncio.TaskGroup() as group:
            group.create_task(raise_error(error))

    result = pipeline.deliver(build_consumer(handle, concurrency=concurrency), make_event(0, 0), make_event(1, 1))
    assert len(result.errors) == 2 and len({text.partition("\n")[0] for text in result.errors}) == 1
    assert len({attempts for attempts, _ in pipeline.fetch_parked()}) == 1


def test_a_task_that_exits_fails_only_its_event(pipeline, concurrency):
    async def handle(event, tx):
        if event.payload["n"] == 0:
            await asyncio.gather(raise_error(SystemExit(0)))
        await asyncio.sleep(0.01)
        insert_applied_row(event, tx)

    result = pipeline.deliver(build_consumer(handle, concurrency=concurrency), make_event(0, 0), make_event(1, 1))
    assert pipeline.fetch_applied() == [1] and "SystemExit" in result.errors[0]


def test_an_async_session_names_its_dialect_before_and_after_its_first_statement(pipeline, concurrency):
    async def handle(event, tx):
        for _ in range(2):
            assert tx.session.bind is None and tx.session.get_bind().dialect.name == "postgresql"
            await tx.session.execute(sqlalchemy.text("SELECT 1"))

    consumer = build_consumer(handle, orm="sqlalchemy", concurrency=concurrency)
    assert pipeline.deliver(consumer, make_event(0, 0)).errors == []
