"""What the tests share: a pipeline with a table of applied events, and ways to fill and read it."""

import json
import re
import textwrap
import threading
from contextlib import contextmanager

import confluent_kafka
import psycopg

import tailbox
from lab.pipeline import TAILBOX, Pipeline
from lab.servers import wait_until
from tailbox import testing
from tailbox.clients.scanning import scan_records


def read_code_blocks(page, language):
    return [textwrap.dedent(text) for text in re.findall(rf"```{language}\n(.*?) *```", page.read_text(), re.DOTALL)]


def fetch_value(connection, query, *parameters):
    return connection.execute(query, parameters or None).fetchone()[0]


def fetch_column(connection, query, *parameters):
    return [row[0] for row in connection.execute(query, parameters or None)]


def make_event(aggregate, n, type="Step", **fields):
    """An event for testing.deliver."""
    options = {name: fields.pop(name) for name in ("version", "schema_version", "id") if name in fields}
    return testing.event("order", aggregate, type, {"n": n, **fields}, **options)


def insert_applied_row(event, tx):
    tx.insert("applied", aggregate=event.aggregate_id, n=event.payload["n"])


def build_consumer(handler, batch=False, **options):
    """A consumer named "c" that handles Step events."""
    consumer = tailbox.Consumer("c", aggregates=["order"], **options)
    (consumer.on_batch if batch else consumer.on)("Step")(handler)
    return consumer


def get_problems(report):
    return {(f["stage"], f["check"]): f for f in report["findings"] if f["level"] != "ok"}


@contextmanager
def override_server_setting(connection, name, setting):
    connection.execute(t"ALTER SYSTEM SET {name:i} = {setting:l}")
    connection.execute("SELECT pg_reload_conf()")
    try:
        yield
    finally:
        connection.execute(t"ALTER SYSTEM RESET {name:i}")
        connection.execute("SELECT pg_reload_conf()")


@contextmanager
def write_in_background(pipeline, first=0):
    stop, written = threading.Event(), []

    def write():
        with psycopg.connect(pipeline.url) as connection:
            while not stop.wait(0.002):
                written.append(tailbox.emit(connection, "order", len(written) % 7, "Step", {"n": first + len(written)}))
                connection.commit()

    writer = threading.Thread(target=write)
    writer.start()
    try:
        yield written
    finally:
        stop.set()
        writer.join()


class PipelineFixture(Pipeline):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.sink.execute("CREATE TABLE applied (id bigserial, aggregate text NOT NULL, n int CHECK (n >= 0))")

    def emit(self, aggregate, n, **fields):
        with self.outbox.transaction():
            return tailbox.emit(self.outbox, "order", aggregate, "Step", {"n": n, **fields})

    def emit_steps(self, count, aggregates=10, first=0):
        """Steps numbered from `first`, in one transaction."""
        events = [tailbox.NewEvent("order", n % aggregates, "Step", {"n": n}) for n in range(first, first + count)]
        with self.outbox.transaction():
            return tailbox.emit_many(self.outbox, events)

    def fetch_applied(self, aggregate=None):
        query = "SELECT n FROM applied WHERE aggregate = coalesce(%s, aggregate) ORDER BY id"
        return fetch_column(self.sink, query, aggregate)

    def wait_for_applied(self, count, timeout_seconds=90):
        wait_until(lambda: fetch_value(self.sink, "SELECT count(*) FROM applied") >= count, timeout_seconds)

    def assert_once_and_in_order(self, count):
        assert sorted(self.fetch_applied()) == list(range(count))
        order_query = "SELECT n < lag(n) OVER (PARTITION BY aggregate ORDER BY id) FROM applied"
        assert not any(fetch_column(self.sink, order_query))

    def fetch_parked(self):
        return self.sink.execute("SELECT attempts, error FROM tailbox.parked_events ORDER BY seq").fetchall()

    def deliver(self, consumer, *events, **options):
        return testing.deliver(consumer, events, database_url=self.consumer_url, **options)

    def start_consumer(self, *arguments, environment=(), **options):
        command = (TAILBOX, "consume", "apps.steps:consumer", *arguments)
        return self.spawn(*command, OPTIONS=json.dumps(options), **dict(environment))

    def consume(self, expect=0, **options):
        return self.run_cli(
            "consume", "apps.steps:consumer", "--until-idle", expect=expect, OPTIONS=json.dumps(options)
        )

    def get_flag_path(self, name):
        return self.directory / name

    def read_records(self, aggregate_type="order"):
        spans = [
            (self.get_topic_name(aggregate_type), n, *marks)
            for n, marks in enumerate(self.get_watermarks(aggregate_type))
        ]
        return [message for page in scan_records(self.brokers, self.settings.topic_prefix, spans) for message in page]

    def wait_for_records(self, count):
        wait_until(lambda: self.count_records() >= count, 90)

    def produce(self, *records, **config):
        producer = self.brokers.create_client(confluent_kafka.Producer, {"partitioner": "murmur2_random", **config})
        if config:
            producer.init_transactions(30)
            producer.begin_transaction()
        for key, body, headers in records:
            producer.produce(self.get_topic_name(), body, key, headers=headers)
        if config:
            producer.commit_transaction(30)
        assert producer.flush(30) == 0

    def wait_for_finding(self, stage, check, timeout_seconds=60, **environment):
        return wait_until(
            lambda: get_problems(self.run_cli_json("health", **environment)).get((stage, check)),
            timeout_seconds,
            interval_seconds=0.5,
        )
