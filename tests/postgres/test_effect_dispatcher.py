"""The dispatcher, against calls that are inserted as a handler would record them."""

import asyncio
import threading
from urllib.parse import urlsplit
from uuid import uuid4

import pytest

import tailbox
from lab.databases import replace_port
from lab.proxy import Proxy
from lab.servers import wait_until
from support import fetch_column, fetch_value, make_event
from tailbox.consumer.effect_dispatcher import EffectDispatcher
from tailbox.settings import Database
from tailbox.storage import effects


def create_consumer(**options):
    return tailbox.Consumer("c", aggregates=["order"], retry_seconds=(0.01, 0.01), **options)


def insert_calls(pipeline, count=1, aggregate_count=1, name="call", state="pending"):
    """Insert calls whose payloads count from 0, and return their event ids."""
    query = """
        INSERT INTO tailbox.effects (key, consumer, name, event_id, aggregate_type, aggregate_id, payload, state)
        SELECT gen_random_uuid(), 'c', %s, gen_random_uuid(), %s, n %% %s, n, %s FROM generate_series(0, %s - 1) n
        RETURNING event_id
    """
    return fetch_column(pipeline.sink, query, name, name, aggregate_count, state, count)


def read_states(pipeline):
    return fetch_column(pipeline.sink, "SELECT state FROM tailbox.effects ORDER BY seq")


def start_dispatcher(pipeline, consumer, url=None, **options):
    return EffectDispatcher(
        consumer.config, consumer.registry, Database.parse("URL", url or pipeline.consumer_url), **options
    )


def dispatch_until_idle(pipeline, consumer, **options):
    with start_dispatcher(pipeline, consumer, **options) as dispatcher:
        wait_until(lambda: not dispatcher.is_busy(pipeline.sink))


def wait_for_confirmation(pipeline):
    wait_until(lambda: set(read_states(pipeline)) == {"confirmed"})


@pytest.fixture
def unblock():
    """An event for calls to hang on."""
    event = threading.Event()
    yield event
    event.set()


@pytest.mark.parametrize("idempotent", [False, True])
def test_two_dispatchers_make_each_call_once_and_in_order_per_aggregate(pipeline, idempotent):
    consumer, made = create_consumer(), []
    consumer.effect("call", idempotent=idempotent)(lambda call: made.append(call.payload))
    insert_calls(pipeline, 1000, 50)
    with start_dispatcher(pipeline, consumer), start_dispatcher(pipeline, consumer):
        wait_for_confirmation(pipeline)
    assert sorted(made, key=lambda n: n % 50) == sorted(range(1000), key=lambda n: n % 50)


def test_sent_is_committed_before_the_call_and_its_predecessor_is_confirmed(pipeline):
    consumer, seen = create_consumer(), []
    consumer.effect("call", idempotent=True)(lambda call: seen.append(read_states(pipeline)))
    insert_calls(pipeline, 2)
    dispatch_until_idle(pipeline, consumer)
    assert seen == [["sent", "pending"], ["confirmed", "sent"]]


def test_256_async_calls_are_in_flight_on_the_given_loop(pipeline):
    consumer, barrier, loops = create_consumer(effect_workers=256), asyncio.Barrier(256), set()

    @consumer.effect("call")
    async def call(call):
        loops.add(asyncio.get_running_loop())
        await barrier.wait()

    async def main():
        await asyncio.to_thread(dispatch_until_idle, pipeline, consumer, loop=asyncio.get_running_loop())
        assert loops == {asyncio.get_running_loop()}

    insert_calls(pipeline, 512, 256)
    asyncio.run(main())
    assert read_states(pipeline) == ["confirmed"] * 512


@pytest.mark.parametrize(("has_happened", "expected_calls"), [(False, [0]), (True, [])])
def test_an_awaitable_that_an_effect_or_reconcile_returns_is_awaited(pipeline, has_happened, expected_calls):
    consumer, made = create_consumer(), []

    async def send(call):
        made.append(call.payload)

    consumer.effect("call", reconcile=lambda call: asyncio.sleep(0, has_happened))(lambda call: send(call))
    insert_calls(pipeline, state="sent")
    dispatch_until_idle(pipeline, consumer)
    assert (made, read_states(pipeline)) == (expected_calls, ["confirmed"])


def test_an_async_call_is_cancelled_at_its_timeout_and_retried(pipeline):
    consumer, attempts = create_consumer(), []

    @consumer.effect("call", idempotent=True, timeout=0.2)
    async def call(call):
        try:
            await asyncio.sleep(3600 if call.attempt == 1 else 0)
        finally:
            attempts.append(call.attempt)

    insert_calls(pipeline)
    with start_dispatcher(pipeline, consumer):
        wait_for_confirmation(pipeline)
    assert attempts[:2] == [1, 2]


def test_hanging_calls_free_their_workers_are_reported_and_are_confirmed_if_they_return(pipeline, unblock):
    consumer = create_consumer()
    consumer.effect("hang", timeout=0.1)(lambda call: unblock.wait())
    consumer.effect("call")(lambda call: None)
    insert_calls(pipeline, 8, 8, "hang")
    insert_calls(pipeline)
    with start_dispatcher(pipeline, consumer) as dispatcher:
        wait_until(lambda: not dispatcher.is_busy(pipeline.sink))
        (backlog,) = effects.read_backlog(pipeline.sink, "c")
        assert (backlog.name, backlog.timed_out_count, backlog.stuck_count, backlog.is_registered) == (
            "hang",
            8,
            8,
            True,
        )
        unblock.set()
        wait_for_confirmation(pipeline)


def test_a_call_that_is_still_running_is_not_reconciled(pipeline, unblock):
    consumer, reconciled = create_consumer(), []
    consumer.effect("call", timeout=0.1, reconcile=reconciled.append)(lambda call: unblock.wait())
    insert_calls(pipeline)
    with start_dispatcher(pipeline, consumer) as dispatcher:
        wait_until(lambda: not dispatcher.is_busy(pipeline.sink))
        first_expiry = fetch_value(pipeline.sink, "SELECT due_at FROM tailbox.effects")
        wait_until(lambda: fetch_value(pipeline.sink, "SELECT due_at FROM tailbox.effects") > first_expiry)
        unblock.set()
        wait_for_confirmation(pipeline)
    assert reconciled == []


def test_a_call_is_not_repeated_within_its_timeout_while_the_database_is_away(pipeline, unblock):
    consumer, made = create_consumer(), []
    consumer.effect("call", timeout=120, reconcile=lambda call: False)(lambda call: (made.append(1), unblock.wait()))
    insert_calls(pipeline)
    with (
        Proxy(urlsplit(pipeline.consumer_url).port) as proxy,
        start_dispatcher(pipeline, consumer, replace_port(pipeline.consumer_url, proxy.port)),
    ):
        wait_until(lambda: made)
        proxy.cut()
        pipeline.sink.execute("UPDATE tailbox.effects SET due_at = due_at - interval '60 seconds'")  # time passes
        insert_calls(pipeline, name="other")
        other_process = create_consumer()
        other_process.effect("call", reconcile=lambda call: False)(lambda call: made.append(2))
        other_process.effect("other")(lambda call: None)
        with start_dispatcher(pipeline, other_process):
            wait_until(lambda: read_states(pipeline) == ["sent", "confirmed"])
        unblock.set()
        wait_for_confirmation(pipeline)
    assert made == [1]


def test_calls_of_an_unregistered_effect_are_reported(pipeline):
    consumer = create_consumer()
    consumer.effect("call")(lambda call: None)
    insert_calls(pipeline, 3, name="removed")
    dispatch_until_idle(pipeline, consumer)
    (backlog,) = effects.read_backlog(pipeline.sink, "c")
    assert (backlog.name, backlog.unconfirmed_count, backlog.is_registered) == ("removed", 3, False)


def test_a_dispatcher_with_event_ids_leaves_other_calls_alone(pipeline):
    consumer = create_consumer()
    consumer.effect("call")(lambda call: None)
    event_ids = insert_calls(pipeline, 3, 3)
    dispatch_until_idle(pipeline, consumer, event_ids=[event_ids[1]])
    assert read_states(pipeline) == ["pending", "confirmed", "pending"]


@pytest.mark.parametrize(
    ("error", "expected_row"),
    [
        (tailbox.Reject("declined"), ("pending", 1, True)),
        (tailbox.Later(3600), ("pending", 0, False)),
        (ValueError(), ("sent", 1, True)),
        (SystemExit(0), ("sent", 1, True)),
    ],
    ids=repr,
)
def test_an_error_blocks_only_its_aggregate(pipeline, error, expected_row):
    consumer = create_consumer()

    @consumer.effect("call")
    def call(call):
        if call.payload == 0:
            raise error

    insert_calls(pipeline, 4, 2)
    dispatch_until_idle(pipeline, consumer)
    query = "SELECT state, attempts, due_at IS NULL FROM tailbox.effects ORDER BY seq"
    assert pipeline.sink.execute(query).fetchone() == expected_row
    assert read_states(pipeline)[1:] == ["confirmed", "pending", "confirmed"]


def test_an_operators_confirmation_releases_the_next_call(pipeline):
    consumer = create_consumer()
    consumer.effect("call")(lambda call: 1 / call.payload)
    insert_calls(pipeline, 2)
    dispatch_until_idle(pipeline, consumer)
    stuck, _ = effects.list_unconfirmed(pipeline.sink, "c", 10)
    assert effects.confirm_effects(pipeline.sink, [stuck["key"]]) == 1
    dispatch_until_idle(pipeline, consumer)
    assert read_states(pipeline) == ["confirmed"] * 2


def test_a_claim_whose_reply_was_lost_is_released(pipeline):
    insert_calls(pipeline)
    lease, limits = uuid4(), {"claim_limit": 1, "prefetch_limit": 0, "scan_rows": 1, "active_seqs": []}
    effects.store_outcomes_and_claim(pipeline.sink, effects.Scope("c", {"call": 60}), [], lease=lease, **limits)
    assert read_states(pipeline) == ["sent"]
    effects.release_first_attempts(pipeline.sink, "c", lease)
    assert read_states(pipeline) == ["pending"]


def test_committed_handlers_calls_run_concurrently_and_in_order_per_aggregate(pipeline):
    consumer, barrier, made = tailbox.Consumer("c", aggregates=["order"]), threading.Barrier(4, timeout=30), []

    @consumer.on("Step")
    def handle(event, tx):
        tx.effect(event, "call", event.payload["n"])
        if event.aggregate_id == "bad":
            raise ValueError

    @consumer.effect("call")
    def call(call):
        barrier.wait()
        made.append((call.aggregate_id, call.payload))

    pipeline.deliver(consumer, *(make_event(n % 4, n) for n in range(20)), make_event("bad", 99))
    assert [[n for a, n in made if a == str(k)] for k in range(4)] == [list(range(k, 20, 4)) for k in range(4)]
    assert len(made) == 20
