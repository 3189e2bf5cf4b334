"""The plugin and tailbox.testing, as an application's test suite uses them."""

import asyncio
import subprocess
import sys
import traceback
from datetime import timedelta

import psycopg
import pytest

import tailbox
from lab.pipeline import ROOT
from support import fetch_column, fetch_value, make_event, read_code_blocks
from tailbox import testing

DJANGO_TESTS = """
from datetime import timedelta

import pytest
from django.db import connection
from django.utils import timezone

import tailbox
from examples.django_shop.events import consumer, place_order
from examples.django_shop.models import Order, Sales
from tailbox import testing


@pytest.mark.django_db
@pytest.mark.parametrize("run", range(2))
def test_handlers_run_in_the_test_transaction(tailbox_harness, run):
    place_order("a")
    assert tailbox_harness.deliver(consumer).applied == 1
    place_order("a")
    assert testing.deliver(consumer, testing.emitted(connection)).duplicate == 1
    assert (Sales.objects.get().sold, Order.objects.count()) == (2, 2)


def test_failures_retries_effects_and_scheduling(tailbox_harness, db):
    plain_consumer, order_counts = tailbox.Consumer("plain", aggregates=["order"]), []
    plain_consumer.effect("count")(lambda call: order_counts.append(Order.objects.count()))

    @plain_consumer.on("Due")
    def handle(event, tx):
        tx.execute("SELECT 1 / count(*) FROM django_shop_order")
        tx.effect(event, "count")

    tailbox.emit(connection, "order", 1, "Due", {}, deliver_at=timezone.now() + timedelta(days=1))
    tailbox_harness.advance_time(timedelta(days=1))
    with pytest.raises(Exception, match="division by zero"):
        tailbox_harness.deliver(plain_consumer)
    Order.objects.create(sku="a")
    assert tailbox_harness.deliver(plain_consumer, retry=True).applied == 1
    assert order_counts == [1]


@pytest.mark.django_db(transaction=True)
def test_with_real_commits(tailbox_harness):
    place_order("b")
    assert tailbox_harness.deliver(consumer).applied == 1
    assert Sales.objects.get().sku == "b"
"""


@pytest.fixture(scope="session")
def tailbox_server_url(postgres_stack):
    return postgres_stack.state.database_url("postgres")


def run_pytest(pipeline, source, *options):
    (pipeline.directory / "test_application.py").write_text(source)
    environment = pipeline.build_environment(TAILBOX_TEST_DATABASE_URL=pipeline.url)
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *options]
    result = subprocess.run(command, env=environment, cwd=pipeline.directory, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_documented_tests_pass(pipeline):
    assert "2 passed" in run_pytest(pipeline, "\n".join(read_code_blocks(ROOT / "docs/testing.md", "python")))


def test_the_harness_works_under_pytest_django(pipeline):
    assert "4 passed" in run_pytest(pipeline, DJANGO_TESTS, "--ds=examples.django_shop.settings")


def create_consumer(handler=lambda event, tx: None, **options):
    consumer = tailbox.Consumer("c", aggregates=["order"], **options)
    consumer.on("Step")(handler)
    return consumer


@pytest.mark.parametrize("run", range(2))
def test_each_test_starts_empty_and_gets_each_subscribed_event_once(tailbox_harness, run):
    consumer = create_consumer()
    with psycopg.connect(tailbox_harness.database_url) as connection:
        tailbox.emit_many(connection, [tailbox.NewEvent(name, 1, "Step", {}) for name in ("order", "invoice")])
    assert len(tailbox_harness.emitted()) == 2
    assert [tailbox_harness.deliver(consumer) for _ in range(2)] == [
        testing.Delivery(n, 0, 0, 0, 0, []) for n in (1, 0)
    ]


def test_a_handlers_exception_is_raised_with_its_traceback_unless_it_is_expected(tailbox_harness):
    def failing_handler(event, tx):
        raise KeyError("total")

    consumer = create_consumer(failing_handler)
    with pytest.raises(KeyError) as error:
        tailbox_harness.deliver(consumer, [make_event("a", 0)])
    assert traceback.extract_tb(error.tb)[-1].name == "failing_handler"
    assert tailbox_harness.deliver(consumer, [make_event("b", 0)], expect_errors=True).parked == 1


def test_a_failed_effect_fails_the_test(tailbox_harness):
    consumer = create_consumer(lambda event, tx: tx.effect(event, "call"))
    consumer.effect("call")(lambda call: 1 / 0)
    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        tailbox_harness.deliver(consumer, [make_event("a", 0)])


def test_an_event_that_the_consumer_does_not_subscribe_to_is_an_error(tailbox_harness):
    with tailbox_harness.connection.transaction():
        tailbox.emit(tailbox_harness.connection, "orders", 1, "Step", {})
    for events in (None, tailbox_harness.emitted()):
        with pytest.raises(tailbox.SetupError, match="'orders'"):
            tailbox_harness.deliver(create_consumer(), events)


def test_an_async_test_runs_async_effects_on_its_own_loop(tailbox_harness):
    consumer, loops = create_consumer(lambda event, tx: tx.effect(event, "call")), []

    @consumer.effect("call")
    async def call(call):
        loops.append(asyncio.get_running_loop())

    async def main():
        async with await psycopg.AsyncConnection.connect(tailbox_harness.database_url) as connection:
            await tailbox.aemit(connection, "order", 1, "Step", {})
            assert (len(await testing.aemitted(connection)), tailbox_harness.emitted()) == (1, [])
        await tailbox_harness.adeliver(consumer)
        assert loops == [asyncio.get_running_loop()]

    asyncio.run(main())


def test_a_second_delivery_opens_no_connection(tailbox_harness):
    backend_pids = set()
    consumer = create_consumer(lambda event, tx: backend_pids.add(fetch_value(tx, "SELECT pg_backend_pid()")))
    for n in range(2):
        tailbox_harness.deliver(consumer, [make_event("a", n)])
    assert len(backend_pids) == 1


def test_time_cannot_go_backwards(tailbox_harness):
    with pytest.raises(tailbox.SetupError, match="duration"):
        tailbox_harness.advance_time(timedelta(seconds=-1))


def test_deliver_does_not_read_the_env_file(pipeline, tmp_path):
    (tmp_path / ".env").write_text(f"TAILBOX_CONSUMER_DATABASE_URL={pipeline.consumer_url}")
    with pytest.raises(tailbox.SetupError, match="not set"):
        testing.deliver(create_consumer(), [make_event("a", 0)])


def test_deliver_makes_only_the_calls_of_the_delivered_events(pipeline):
    consumer, made = create_consumer(lambda event, tx: tx.effect(event, "call", "delivered")), []
    consumer.effect("call")(lambda call: made.append(call.payload))
    pipeline.sink.execute("""
        INSERT INTO tailbox.effects (key, consumer, name, event_id, aggregate_type, aggregate_id, payload)
        VALUES (gen_random_uuid(), 'c', 'call', gen_random_uuid(), 'order', 'other', '"pending"')""")
    pipeline.deliver(consumer, make_event("a", 0))
    assert made == ["delivered"]
    assert fetch_column(pipeline.sink, "SELECT state FROM tailbox.effects ORDER BY seq") == ["pending", "confirmed"]


@pytest.mark.parametrize("concurrency", [1, 8])
def test_async_handlers_run_on_the_tests_loop_and_use_the_producer_api(tailbox_harness, concurrency):
    loops = set()

    async def handle(event, tx):
        loops.add(asyncio.get_running_loop())
        await asyncio.sleep(0)
        tailbox.emit(tx, "invoice", event.aggregate_id, "Queued", {})
        await tailbox.aemit(tx.session, "invoice", event.aggregate_id, "ThroughSession", {})
        await tailbox.aonce(tx, str(event.id), {}, lambda: tailbox.aemit(tx, "invoice", event.aggregate_id, "Once", {}))
        reminder_id = await tailbox.aemit(tx, "invoice", 1, "Due", {}, deliver_at=event.created_at)
        assert await tailbox.acancel_event(tx, reminder_id)

    async def main():
        await tailbox_harness.adeliver(create_consumer(handle, concurrency=concurrency, orm="sqlalchemy"), events)
        assert loops == {asyncio.get_running_loop()}

    events = [testing.event("order", n, "Step", {}, metadata={"tenant": str(n)}) for n in range(4)]
    asyncio.run(main())
    for cause in events:
        follow_ups = [event for event in tailbox_harness.emitted() if event.aggregate_id == cause.aggregate_id]
        assert [(event.type, event.metadata) for event in follow_ups] == [
            (name, {"tenant": cause.aggregate_id, "causation_id": str(cause.id)})
            for name in ("Queued", "ThroughSession", "Once")
        ]


def test_an_async_handlers_exception_fails_a_synchronous_test(tailbox_harness):
    async def handle(event, tx):
        raise KeyError("total")

    with pytest.raises(KeyError, match="total"):
        tailbox_harness.deliver(create_consumer(handle, concurrency=4), [make_event("a", 0)])
