"""ORM state and ORM connections do not make a result depend on batching."""

import subprocess
import sys

import pytest
import sqlalchemy

import tailbox
from lab.servers import make_unique_name
from support import build_consumer, fetch_column, fetch_value, make_event

APPLIED = sqlalchemy.table("applied", sqlalchemy.column("aggregate"), sqlalchemy.column("n"))


def create_engine(url):
    return sqlalchemy.create_engine(url.replace("postgresql:", "postgresql+psycopg:"), poolclass=sqlalchemy.NullPool)


def test_each_handler_gets_its_own_schema_translate_map(pipeline):
    pipeline.sink.execute("CREATE SCHEMA a; CREATE SCHEMA b; CREATE TABLE a.t (n int); CREATE TABLE b.t (n int)")
    table = sqlalchemy.Table("t", sqlalchemy.MetaData(), sqlalchemy.Column("n", sqlalchemy.Integer))

    def handle(event, tx):
        tx.session.connection(execution_options={"schema_translate_map": {None: event.aggregate_id}})
        tx.session.execute(table.insert().values(n=event.payload["n"]))

    pipeline.deliver(build_consumer(handle, orm="sqlalchemy"), *(make_event("abab"[n], n) for n in range(4)))
    assert [fetch_column(pipeline.sink, f"SELECT n FROM {schema}.t ORDER BY n") for schema in "ab"] == [[0, 2], [1, 3]]


def test_a_write_through_another_engine_on_the_same_database_is_stopped(pipeline):
    engine = create_engine(pipeline.consumer_url)

    def handle(event, tx):
        with engine.begin() as connection:
            connection.execute(APPLIED.insert().values(aggregate="a", n=0))

    with pytest.raises(tailbox.SetupError, match=r"tx\.session"):
        pipeline.deliver(build_consumer(handle), make_event("a", 0))
    assert (pipeline.fetch_applied(), pipeline.fetch_parked()) == ([], [])


def test_a_write_through_an_engine_on_another_database_is_allowed(pipeline):
    pipeline.outbox.execute("CREATE TABLE applied (aggregate text, n int)")
    engine = create_engine(pipeline.url)

    def handle(event, tx):
        with engine.begin() as connection:
            connection.execute(APPLIED.insert().values(aggregate="a", n=0))

    assert pipeline.deliver(build_consumer(handle), make_event("a", 0)).applied == 1
    assert fetch_value(pipeline.outbox, "SELECT count(*) FROM applied") == 1


def test_a_read_through_another_engine_sees_every_earlier_event(pipeline):
    engine = create_engine(pipeline.consumer_url)

    def handle(event, tx):
        with engine.connect() as connection:
            tx.insert("applied", aggregate="a", n=connection.scalar(sqlalchemy.text("SELECT count(*) FROM applied")))

    pipeline.deliver(build_consumer(handle), *(make_event(n, n) for n in range(10)))
    assert pipeline.fetch_applied() == list(range(10))


DJANGO_PROGRAM = """
import django, django.conf, os, tailbox
from psycopg.conninfo import conninfo_to_dict
from support import build_consumer, insert_applied_row, make_event
from tailbox import testing

options = conninfo_to_dict(os.environ["TAILBOX_CONSUMER_DATABASE_URL"])
database = {{"ENGINE": "django.db.backends.postgresql", "NAME": options.pop("dbname"), "OPTIONS": options}}
settings = {{"DATABASES": {{"default": database}}}}
{configure}
django.conf.settings.configure(**settings)
django.setup()
from django.db import connection, connections, models
{define_handler}
consumer = build_consumer(handle, orm="django", concurrency={concurrency})
result = testing.deliver(consumer, [make_event(n, n) for n in range({event_count})])
assert (result.applied, result.errors) == ({event_count}, []), result
"""


def run_django_consumer(pipeline, configure, define_handler, event_count=10, concurrency=1):
    program = DJANGO_PROGRAM.format(
        configure=configure, define_handler=define_handler, event_count=event_count, concurrency=concurrency
    )
    subprocess.run([sys.executable, "-c", program], env=pipeline.build_environment(), check=True)


REPLICA = """
class ReplicaRouter:
    def db_for_read(self, model, **hints):
        return "replica"
    def db_for_write(self, model, **hints):
        return "default"
settings["DATABASES"]["replica"] = dict(database)
settings["DATABASE_ROUTERS"] = [ReplicaRouter()]
"""
INCREMENT = """
class Account(models.Model):
    balance = models.IntegerField()
    class Meta:
        app_label, db_table = "shop", "account"
def handle(event, tx):
    account = Account.objects{using}.get()
    account.balance += 1
    account.save()
"""


@pytest.mark.parametrize("using", ["", ".using('replica')"], ids=["by the router", "explicitly"])
def test_a_read_from_a_django_replica_sees_every_earlier_event(pipeline, using):
    pipeline.sink.execute("CREATE TABLE account AS SELECT 1 AS id, 0 AS balance")
    run_django_consumer(pipeline, REPLICA, INCREMENT.format(using=using))
    assert fetch_value(pipeline.sink, "SELECT balance FROM account") == 10


def test_a_django_handler_may_read_another_alias_with_a_common_table_expression(pipeline):
    handler = """
def handle(event, tx):
    with connections["replica"].cursor() as cursor:
        cursor.execute("WITH updated_rows AS (SELECT 'update') SELECT count(*) FROM updated_rows")
        tx.insert("applied", aggregate="a", n=cursor.fetchone()[0])
"""
    run_django_consumer(pipeline, REPLICA, handler, event_count=2)
    assert pipeline.fetch_applied() == [1, 1]


@pytest.mark.parametrize("limits_set_calls", [False, True])
def test_a_queued_insert_goes_to_the_schema_of_django_tenants(pipeline, limits_set_calls):
    pipeline.sink.execute("""
        CREATE SCHEMA a; CREATE SCHEMA b;
        CREATE TABLE a.applied (aggregate text, n int); CREATE TABLE b.applied (aggregate text, n int)
    """)
    configure = f"""
database["ENGINE"] = "django_tenants.postgresql_backend"
settings |= dict(INSTALLED_APPS=["django.contrib.contenttypes"], TENANT_LIMIT_SET_CALLS={limits_set_calls})
"""
    handler = """
from django_tenants.utils import schema_context
def handle(event, tx):
    if schema := ["a", "b", "b", None][event.payload["n"] % 4]:
        with schema_context(schema):
            insert_applied_row(event, tx)
    else:
        insert_applied_row(event, tx)
"""
    run_django_consumer(pipeline, configure, handler, event_count=8)
    rows = [fetch_column(pipeline.sink, f"SELECT n FROM {name}.applied ORDER BY n") for name in ("a", "b", "public")]
    assert rows == [[0, 4], [1, 2, 5, 6], [3, 7]]


def test_what_django_sets_on_its_connection_survives_the_reset_between_handlers(pipeline):
    login, owner = make_unique_name("login"), make_unique_name("owner")
    pipeline.sink.execute(f"""
        CREATE ROLE {owner}; CREATE ROLE {login} LOGIN NOINHERIT PASSWORD 'secret' IN ROLE {owner};
        GRANT USAGE ON SCHEMA tailbox TO {owner}; GRANT ALL ON ALL TABLES IN SCHEMA tailbox, public TO {owner};
        GRANT ALL ON SEQUENCE applied_id_seq TO {owner}
    """)
    configure = f"""
options |= dict(user="{login}", password="secret", assume_role="{owner}")
settings["TIME_ZONE"] = database["TIME_ZONE"] = "Asia/Tokyo"
from django.db.backends.signals import connection_created
def set_region(connection, **_):
    connection.cursor().execute("SET app.region = 'east'")
connection_created.connect(set_region)
"""
    handler = """
def handle(event, tx):
    tx.execute("INSERT INTO applied (aggregate) "
               "SELECT concat_ws(' ', current_user, current_setting('TimeZone'), current_setting('app.region'))")
    tx.execute("SET LOCAL app.region = 'west'; SET TIME ZONE 'UTC'; SET LOCAL ROLE NONE")
"""
    run_django_consumer(pipeline, configure, handler, event_count=3)
    assert fetch_column(pipeline.sink, "SELECT aggregate FROM applied") == [f"{owner} Asia/Tokyo east"] * 3


@pytest.mark.parametrize("concurrency", [1, 4])
def test_the_async_orm_of_django_joins_the_batchs_transaction(pipeline, concurrency):
    handler = """
class Applied(models.Model):
    aggregate, n = models.TextField(), models.IntegerField()
    class Meta:
        app_label, db_table = "shop", "applied"
async def handle(event, tx):
    ((transaction_id,),) = await (await tx.execute("SELECT pg_current_xact_id()::text")).fetchall()
    await Applied.objects.acreate(aggregate=transaction_id, n=event.payload["n"])
"""
    run_django_consumer(pipeline, "", handler, concurrency=concurrency)
    assert fetch_column(pipeline.sink, "SELECT aggregate = xmin::text FROM applied") == [True] * 10


def test_django_handlers_overlap_on_threads(pipeline):
    handler = """
import threading
barrier = threading.Barrier(4, timeout=60)
def handle(event, tx):
    connection.cursor().execute("INSERT INTO applied (aggregate) VALUES (pg_backend_pid())")
    barrier.wait()
"""
    run_django_consumer(pipeline, "", handler, event_count=4, concurrency=4)
    assert fetch_value(pipeline.sink, "SELECT count(DISTINCT aggregate) FROM applied") == 4


def test_a_concurrent_read_through_another_engine_sees_the_earlier_events_of_its_aggregate(pipeline):
    engine = create_engine(pipeline.consumer_url)

    def handle(event, tx):
        with engine.connect() as connection:
            tx.insert("applied", aggregate="a", n=connection.scalar(sqlalchemy.text("SELECT count(*) FROM applied")))

    pipeline.deliver(build_consumer(handle, concurrency=4), *(make_event("a", n) for n in range(10)))
    assert pipeline.fetch_applied() == list(range(10))


def test_a_task_that_outlives_its_django_handler_cannot_write_during_the_next_call(pipeline):
    handler = """
import asyncio
class Applied(models.Model):
    aggregate, n = models.TextField(), models.IntegerField()
    class Meta:
        app_label, db_table = "shop", "applied"
may_write, tasks = asyncio.Event(), []
async def write_late():
    await may_write.wait()
    await Applied.objects.acreate(aggregate="orphan", n=99)
async def handle(event, tx):
    if event.payload["n"] == 0:
        tasks.append(asyncio.create_task(write_late()))
    else:
        may_write.set()
        await asyncio.wait(tasks)
    await Applied.objects.acreate(aggregate="a", n=event.payload["n"])
"""
    run_django_consumer(pipeline, "", handler, event_count=2)
    assert pipeline.fetch_applied() == [0, 1]
