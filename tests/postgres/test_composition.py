"""Several handlers, middleware, hooks and the lifespan, in every mix of plain and async."""

import asyncio
import itertools
from contextlib import asynccontextmanager, contextmanager

import msgspec
import pytest

import tailbox
from support import build_consumer, insert_applied_row, make_event


class Step(msgspec.Struct):
    n: int


def as_async(function):
    async def call(*arguments):
        await asyncio.sleep(0)
        function(*arguments)

    return call


def maybe_async(function, is_async):
    return as_async(function) if is_async else function


@pytest.mark.parametrize("concurrency", [1, 4])
@pytest.mark.parametrize("are_async", list(itertools.product([False, True], repeat=3)), ids=str)
def test_middleware_runs_around_the_handlers_in_their_order(pipeline, are_async, concurrency):
    consumer = tailbox.Consumer("c", aggregates=["order"], concurrency=concurrency)

    def wrap(event, tx, call_next):
        tx.execute("INSERT INTO applied (aggregate, n) VALUES ('a', 0)")
        call_next(event, tx)
        tx.insert("applied", aggregate="a", n=3)

    async def wrap_async(event, tx, call_next):
        await tx.execute("INSERT INTO applied (aggregate, n) VALUES ('a', 0)")
        await call_next()
        tx.insert("applied", aggregate="a", n=3)

    consumer.middleware(wrap_async if are_async[0] else wrap)
    consumer.on("Step")(maybe_async(lambda event, tx: tx.insert("applied", aggregate="a", n=1), are_async[1]))
    consumer.on_any(maybe_async(lambda event, tx: tx.insert("applied", aggregate="a", n=2), are_async[2]))
    assert pipeline.deliver(consumer, make_event("a", 0), make_event("a", 0)).errors == []
    assert pipeline.fetch_applied() == [0, 1, 2, 3] * 2


def test_the_handlers_of_an_event_fail_together(pipeline):
    consumer = build_consumer(insert_applied_row)
    consumer.on("Step")(lambda event, tx: 1 / event.payload["n"] and None)
    assert pipeline.deliver(consumer, make_event("a", 0), make_event("b", 1)).parked == 1
    assert pipeline.fetch_applied() == [1]


def test_each_handler_gets_the_payload_as_its_own_type(pipeline):
    payloads = []

    def handle_typed(event: tailbox.Event[Step], tx):
        payloads.append(event.payload)

    consumer = build_consumer(handle_typed)
    consumer.on_batch("Step")(lambda events, tx: payloads.extend(event.payload for event in events))
    pipeline.deliver(consumer, make_event("a", 7))
    assert payloads == [Step(7), {"n": 7}]


@pytest.mark.parametrize("is_async", [False, True])
def test_on_error_gets_each_failure_but_not_a_deferral(pipeline, is_async):
    errors, reported = {"a": KeyError(), "b": tailbox.Later(60), "c": tailbox.Reject()}, []

    def handle(event, tx):
        raise errors[event.aggregate_id]

    consumer = build_consumer(handle)
    consumer.on_error(lambda event, error: 1 / 0)
    consumer.on_error(maybe_async(lambda event, error: reported.append((event.payload, error)), is_async))
    pipeline.deliver(consumer, *(make_event(name, n) for n, name in enumerate(errors)))
    assert reported == [({"n": 0}, errors["a"]), ({"n": 2}, errors["c"])]


@pytest.mark.parametrize("concurrency", [1, 4])
@pytest.mark.parametrize("is_async", [False, True])
def test_what_the_lifespan_yields_is_the_state_until_the_consumer_stops(pipeline, is_async, concurrency):
    steps = []

    @contextmanager
    def open_clients():
        steps.append("open")
        yield "clients"
        steps.append("close")

    @asynccontextmanager
    async def open_async_clients():
        async with asyncio.TaskGroup():
            with open_clients() as clients:
                yield clients

    lifespan = open_async_clients if is_async else open_clients
    handler = maybe_async(lambda event, tx: steps.append(tx.state), is_async)
    pipeline.deliver(build_consumer(handler, lifespan=lifespan, concurrency=concurrency), make_event("a", 0))
    assert steps == ["open", "clients", "close"]
