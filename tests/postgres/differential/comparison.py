"""Runs a scenario the plain way and through the engine, and lists the differences."""

import difflib
import random
import time
from contextlib import closing
from dataclasses import dataclass

import psycopg
from psycopg import sql
from psycopg.conninfo import conninfo_to_dict
lazy import django
lazy import django.conf

import tailbox
from lab.servers import make_unique_name
from postgres.differential.async_adapter import AsyncTxAdapter, convert_to_async, sleep_on_event_loop
from postgres.differential.reference import Reference
from postgres.differential.step import TENANT_ROLE, Context
from tailbox import testing

_SCHEMAS = "public, tenant_a, tenant_b, private"
_RESET_SCHEMAS = f"""
    DROP SCHEMA IF EXISTS {_SCHEMAS} CASCADE;
    CREATE SCHEMA public; CREATE SCHEMA tenant_a; CREATE SCHEMA tenant_b; CREATE SCHEMA private;
    CREATE TABLE private.callbacks (index int);
    CREATE TABLE observations (id bigserial, aggregate text, n int, label text, value text)
"""
_GRANTS = f"""
    GRANT ALL ON SCHEMA {_SCHEMAS} TO {TENANT_ROLE};
    GRANT ALL ON ALL TABLES IN SCHEMA {_SCHEMAS} TO {TENANT_ROLE};
    GRANT ALL ON ALL SEQUENCES IN SCHEMA {_SCHEMAS} TO {TENANT_ROLE};
    GRANT USAGE ON SCHEMA tailbox TO {TENANT_ROLE};
    GRANT INSERT ON tailbox.effects TO {TENANT_ROLE}
"""
_LIST_TABLES = """
    SELECT oid::regclass::text, array(
        SELECT attname::text FROM pg_attribute
        WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum
    )
    FROM pg_class c WHERE relkind IN ('r', 'v') AND relnamespace::regnamespace::text ~ '^(public|tenant_.)$' ORDER BY 1
"""
# A step that raises one of these has a typing error, and would fail both ways without testing anything.
_MISTAKES = (NameError, AttributeError, TypeError, KeyError, psycopg.errors.SyntaxError, psycopg.errors.UndefinedColumn)


@dataclass(frozen=True)
class EngineOptions:
    batch_size: int = 10_000
    concurrency: int = 1
    is_async: bool = False


def configure_django(url):
    parameters = conninfo_to_dict(url)
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": parameters.pop("dbname"), "OPTIONS": parameters}
    django.conf.settings.configure(
        DATABASES={"default": database, "replica": dict(database)},
        DATABASE_ROUTERS=["postgres.differential.django_models.ReplicaRouter"],
        TIME_ZONE="UTC",
    )
    django.setup()


class Run:
    """One run of a scenario on empty tables. Its result is a list of lines, to compare with another run's."""

    def __init__(self, connection, scenario, is_concurrent=False):
        self._is_concurrent = is_concurrent
        self.connection, self.scenario = connection, scenario
        self.name = make_unique_name("run")
        self.is_retry = False
        self.hook_calls = []
        self.lines = []
        self.events = [
            testing.event("order", aggregate, event_type, {"n": n})
            for n, (aggregate, event_type) in enumerate(scenario.events)
        ]
        connection.execute(";".join([_RESET_SCHEMAS, *scenario.setup, _GRANTS]))

    def handle_event(self, event, tx):
        rng = random.Random(f"{self.scenario.seed}/{event.payload['n']}")
        for step in self.scenario.handlers[event.type]:
            self._yield_to_other_handlers(tx)
            step.run(Context(event, tx, self.scenario.orm, rng, self.is_retry, self.name, self.hook_calls))
        self._yield_to_other_handlers(tx)

    def _yield_to_other_handlers(self, tx):
        if self._is_concurrent:
            sleep = sleep_on_event_loop if isinstance(tx, AsyncTxAdapter) else time.sleep
            sleep(random.choice([0, 0, 0.001, 0.003]))

    def handle_batch(self, events, tx):
        for event in events:
            self.handle_event(event, tx)

    def _read_tables(self):
        for table, columns in self.connection.execute(_LIST_TABLES).fetchall():
            # A rollback skips sequence values, so only the order of an aggregate's ids is compared.
            compared_columns = [name for name in columns if name != "id"]
            as_text = sql.SQL(", ").join(sql.SQL("{}::text").format(sql.Identifier(name)) for name in compared_columns)
            order = sql.SQL("aggregate, id" if "id" in columns else "t::text")
            for row in self.connection.execute(t"SELECT {as_text:q} FROM {sql.SQL(table):q} t ORDER BY {order:q}"):
                cells = (
                    f"{name}={value!r}" for name, value in zip(compared_columns, row, strict=True) if value is not None
                )
                yield f"{table}: {' '.join(cells)}"

    def record_state(self, parked_ids, effect_calls):
        outbox = t"""
            SELECT aggregateid, payload::text FROM tailbox.outbox WHERE aggregatetype = {self.name} ORDER BY 1, seq
        """
        lines = [
            *(f"parked: {e.aggregate_id} n={e.payload['n']}" for e in self.events if e.id in parked_ids),
            *self._read_tables(),
            *(f"hook: {call}" for call in sorted(self.hook_calls, key=lambda call: call[0])),
            *(f"effect: {call}" for call in sorted(effect_calls, key=lambda call: call[0])),
            *(f"emitted: {row}" for row in self.connection.execute(outbox)),
        ]
        self.lines += [f"{'after retry' if self.is_retry else 'first pass'} | {line}" for line in lines]


def _run_reference(connection, url, scenario):
    run = Run(connection, scenario)
    with closing(Reference(url, scenario.orm)) as reference:
        reference.deliver(run.handle_event, run.events)
        run.record_state({event.id for event in reference.parked_events}, reference.effect_calls)
        if reference.parked_events:
            run.is_retry = True
            reference.retry(run.handle_event)
            run.record_state({event.id for event in reference.parked_events}, reference.effect_calls)
    for error in reference.errors.values():
        # An error in a parameter's text has the SQLSTATE of a syntax error too.
        if isinstance(error, _MISTAKES) and "portal parameter" not in str(error):
            raise error
    return run, len(run.events) - len(reference.parked_events)


def _run_engine(connection, url, scenario, options, has_retry):
    run, effect_calls = Run(connection, scenario, options.concurrency > 1), []
    consumer = tailbox.Consumer(
        run.name, aggregates=["order"], orm=scenario.orm, batch_size=options.batch_size, concurrency=options.concurrency
    )
    for event_type in scenario.handlers:
        is_batch = event_type in scenario.batch_types
        register, handler = (consumer.on_batch, run.handle_batch) if is_batch else (consumer.on, run.handle_event)
        register(event_type)(convert_to_async(handler, scenario.orm) if options.is_async else handler)
    consumer.effect("call")(lambda call: effect_calls.append((call.aggregate_id, call.payload)))
    parked_ids = t"SELECT event_id FROM tailbox.parked_events WHERE consumer = {run.name}"
    for run.is_retry in (False, True)[: 1 + has_retry]:
        delivery = testing.deliver(consumer, [] if run.is_retry else run.events, database_url=url, retry=run.is_retry)
        run.record_state({event_id for (event_id,) in connection.execute(parked_ids)}, effect_calls)
    return run, delivery.errors


def compare_runs(url, build_scenario, arguments, engine_options):
    """Return the number of events that the plain way applied, and a report of the first difference or None."""
    scenario = build_scenario(*arguments)
    with psycopg.connect(url, autocommit=True, prepare_threshold=None) as connection:
        expected, applied_count = _run_reference(connection, url, scenario)
        for options in engine_options:
            actual, errors = _run_engine(connection, url, scenario, options, expected.is_retry)
            if actual.lines != expected.lines:
                diff = list(difflib.unified_diff(expected.lines, actual.lines, "plain", "engine", n=0, lineterm=""))
                distinct_errors = dict.fromkeys(error.partition("\n")[0][:200] for error in errors)
                return applied_count, "\n".join([scenario.describe(), str(options), *diff[:24], *distinct_errors])
    return applied_count, None
