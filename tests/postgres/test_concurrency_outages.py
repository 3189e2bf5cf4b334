"""Concurrent calls when connections are refused, or when threads cannot be interrupted."""

import threading
from contextlib import closing, contextmanager

import pytest
from psycopg.conninfo import make_conninfo

from lab.servers import make_unique_name
from support import build_consumer, insert_applied_row, make_event
from tailbox import Consumer, testing
from tailbox.codec.records import build_record, parse_records
from tailbox.consumer.engine import Engine
from tailbox.consumer.orm import create_session
from tailbox.consumer.sources.source import Source
from tailbox.errors import Unreachable
from tailbox.settings import CONSUMER_DATABASE, Settings


def create_role(pipeline, connection_limit):
    """Returns its name and its connection string."""
    role = make_unique_name("limited")
    pipeline.sink.execute(f"""
        CREATE ROLE {role} LOGIN PASSWORD 'secret' CONNECTION LIMIT {connection_limit};
        GRANT USAGE ON SCHEMA tailbox TO {role}; GRANT ALL ON ALL TABLES IN SCHEMA tailbox, public TO {role};
        GRANT ALL ON SEQUENCE applied_id_seq TO {role}
    """)
    return role, make_conninfo(pipeline.consumer_url, user=role, password="secret")


def build_source(event_count):
    source, rows = Source(100), []
    for event in (make_event(n, n, f"Type{n}") for n in range(event_count)):  # so that no circuit opens
        headers = [str(event.id), event.type, event.created_at.isoformat(), None, "1", None, None]
        rows.append([event.aggregate_type, event.aggregate_id, '{"n": 0}', *headers])
    source.queue.records = parse_records([build_record("", row) for row in rows])
    return source


def build_catch_all_consumer(handler, **options):
    consumer = Consumer("c", aggregates=["order"], concurrency=2, **options)
    consumer.on_any(handler)
    return consumer


@contextmanager
def open_engine(consumer, url, **options):
    testing.deliver(consumer, database_url=url)  # registers it
    settings = Settings({CONSUMER_DATABASE: url})
    with (
        closing(create_session(consumer.config, settings)) as session,
        Engine(consumer.config, consumer.registry, settings, session, lambda _: None, **options) as engine,
    ):
        yield engine


def test_calls_share_the_connections_that_the_server_allows(pipeline):
    barrier = threading.Barrier(4, timeout=60)

    def handle(event, tx):
        barrier.wait()
        tx.execute("SELECT 1")
        insert_applied_row(event, tx)

    _, url = create_role(pipeline, connection_limit=4)
    testing.deliver(build_consumer(handle, concurrency=4), [make_event(n, n) for n in range(4)], database_url=url)
    pipeline.assert_once_and_in_order(4)


@pytest.mark.parametrize("executes", [False, True], ids=["queues", "executes"])
def test_draining_ends_when_the_database_refuses_connections(pipeline, executes):
    is_refused = threading.Event()

    def handle(event, tx):
        is_refused.wait(60)
        (tx.execute if executes else tx.defer)("INSERT INTO applied (aggregate) VALUES ('a')")

    role, url = create_role(pipeline, connection_limit=-1)
    with open_engine(build_catch_all_consumer(handle), url) as engine:
        engine.process(build_source(1))
        pipeline.sink.execute(f"ALTER ROLE {role} NOLOGIN")
        pipeline.sink.execute(
            "SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE usename = %s", [role]
        )
        is_refused.set()
        with pytest.raises(Unreachable):
            engine.drain()
    assert pipeline.fetch_applied() == []


def test_threads_that_hang_after_a_statement_count_towards_the_limit(pipeline):
    resume, has_reported_hang = threading.Event(), threading.Event()

    def handle(event, tx):
        tx.execute("SELECT 1")
        resume.wait()

    consumer = build_catch_all_consumer(handle, handler_timeout=1)
    with open_engine(consumer, pipeline.consumer_url, on_hang=has_reported_hang.set) as engine:
        source = build_source(8)
        while source.queue.records and not has_reported_hang.is_set():
            engine.process(source)
        resume.set()
    assert has_reported_hang.is_set()
