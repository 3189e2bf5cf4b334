import asyncio
import runpy
import signal
import subprocess
import sys

import pytest
import sqlalchemy
from alembic.migration import MigrationContext
from alembic.operations import Operations
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

import tailbox
from examples import sqlalchemy_shop
from lab.pipeline import ROOT
from support import fetch_column, fetch_value, insert_applied_row
from tailbox import testing

DJANGO = {"DJANGO_SETTINGS_MODULE": "examples.django_shop.settings"}
QUICK_RESTART = {"TAILBOX_KAFKA_GROUP_INSTANCE_ID": "only"}


def engine_for(url, make=sqlalchemy.create_engine, **options):
    return make(url.replace("postgresql:", "postgresql+psycopg:"), poolclass=sqlalchemy.NullPool, **options)


def python(pipeline, *arguments):
    subprocess.run([sys.executable, *arguments], env=pipeline.build_environment(**DJANGO), check=True)


def test_emit_joins_sqlalchemy_transactions(pipeline):
    engine = engine_for(pipeline.url)
    sqlalchemy_shop.Base.metadata.create_all(engine)
    with Session(engine) as session:
        sqlalchemy_shop.place_order(session, 1, "lost")
        testing.assert_emitted(session, "OrderPlaced", aggregate_id=1)
        session.rollback()
        sqlalchemy_shop.place_order(session, 2, "a:b")
        session.commit()
    with engine.begin() as connection:
        events = [tailbox.NewEvent("order", n, "T", {}) for n in (3, 4)]
        for _ in range(2):
            tailbox.once(connection, "key", {}, lambda: tailbox.emit_many(connection, events))

    async def main():
        async with AsyncSession(engine_for(pipeline.url, create_async_engine)) as session:
            await sqlalchemy_shop.place_order_async(session, 5, "lost")
            await session.rollback()
            await sqlalchemy_shop.place_order_async(session, 6, "kept")
            await session.commit()

    asyncio.run(main())
    with (
        engine_for(pipeline.url, isolation_level="AUTOCOMMIT").connect() as connection,
        pytest.raises(tailbox.SetupError),
    ):
        tailbox.emit(connection, "order", 7, "T", {})
    assert [event.aggregate_id for event in testing.emitted(pipeline.outbox)] == ["2", "3", "4", "6"]
    assert fetch_column(pipeline.outbox, "SELECT id FROM orders ORDER BY id") == [2, 6]


def test_the_schema_installs_from_alembic(pipeline):
    pipeline.outbox.execute("DROP SCHEMA tailbox CASCADE")
    with engine_for(pipeline.url).begin() as connection, Operations.context(MigrationContext.configure(connection)):
        runpy.run_path(ROOT / "examples/alembic_versions/0001_tailbox.py")["upgrade"]()
    pipeline.emit("a", 0)
    pipeline.relay_once()
    assert "outbox tables" in (said := pipeline.run_cli("migrate").stdout) and "applied" not in said


def test_django_migrates_and_emit_joins_atomic(pipeline):
    pipeline.outbox.execute("DROP SCHEMA tailbox CASCADE")
    python(pipeline, "-m", "django", "migrate")
    program = """
import django, pytest, tailbox
django.setup()
from django.db import connection, transaction
from examples.django_shop.events import consumer, place_order
from tailbox import testing
with pytest.raises(ZeroDivisionError), transaction.atomic():
    place_order("lost")
    1 / 0
with pytest.raises(tailbox.SetupError, match="atomic"):
    tailbox.emit(connection, "order", 1, "T", {})
with transaction.atomic():
    for _ in range(2):
        tailbox.once(connection, "key", {}, lambda: place_order("book").pk)
assert testing.deliver(consumer, testing.emitted(connection) * 2).applied == 1
"""
    python(pipeline, "-c", program)
    assert pipeline.outbox.execute("SELECT sku, sold FROM django_shop_sales").fetchall() == [("book", 1)]


@pytest.fixture(params=["django", "sqlalchemy"])
def orm(request, pipeline):
    """The consumer's environment, its database and its table."""
    if request.param == "django":
        python(pipeline, "-m", "django", "migrate")
        return DJANGO | QUICK_RESTART, pipeline.outbox, "django_shop_sales"
    sqlalchemy_shop.Base.metadata.create_all(engine_for(pipeline.consumer_url))
    return QUICK_RESTART, pipeline.sink, "sales"


def emit_odd(pipeline, *aggregates):
    with pipeline.outbox.transaction():
        tailbox.emit_many(pipeline.outbox, [tailbox.NewEvent("order", a, "Odd", {"sku": "book"}) for a in aggregates])
    pipeline.relay_once()


def test_orm_writes_commit_or_roll_back_with_the_claim(pipeline, orm):
    environment, database, table = orm
    pipeline.values["TAILBOX_PARTITIONS"] = "1"

    def consume(expect):
        pipeline.run_cli("consume", "apps.orm:consumer", "--until-idle", expect=expect, **environment)
        return fetch_value(database, f"SELECT coalesce(sum(sold), 0) FROM {table}")

    emit_odd(pipeline, "die_before")
    assert (consume(-signal.SIGKILL), consume(0)) == (0, 1)
    emit_odd(pipeline, "die_after")
    assert (consume(-signal.SIGKILL), consume(0)) == (2, 2)
    emit_odd(pipeline, "plain", "fails", "swallows", "guarded", "commits", "queues", "rolls_back", "last")
    assert consume(0) == 6
    parked = fetch_column(database, "SELECT convert_from(key, 'UTF8') FROM tailbox.parked_events ORDER BY seq")
    assert parked == ["fails", "swallows", "commits", "rolls_back"]
    assert pipeline.get_flag_path("hooks").read_text().split() == [
        "die_before",
        "die_after",
        "plain",
        "guarded",
        "queues",
        "last",
    ]


def test_a_django_user_who_forgets_to_say_so_is_stopped(pipeline):
    python(pipeline, "-m", "django", "migrate")
    emit_odd(pipeline, "plain")
    error = pipeline.run_cli("consume", "apps.orm:consumer", "--until-idle", expect=1, FORGET="1", **DJANGO).stderr
    assert "orm='django'" in error
    assert fetch_value(pipeline.outbox, "SELECT count(*) FROM django_shop_sales") == 0 and not pipeline.fetch_parked()


def test_the_trace_continues_from_emit_into_the_handler(pipeline):
    spans, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    trace.set_tracer_provider(provider)
    with provider.get_tracer("test").start_as_current_span("checkout") as checkout:
        pipeline.emit("a", 0)
    pipeline.relay_once()
    consumer = tailbox.Consumer("c", aggregates=["order"])
    consumer.on("Step")(insert_applied_row)
    consumer.run(until_idle=True, settings=pipeline.settings)
    handled = spans.get_finished_spans()[-1]
    assert (handled.name, handled.parent.span_id) == ("process Step", checkout.get_span_context().span_id)
    assert handled.context.trace_id == checkout.get_span_context().trace_id
