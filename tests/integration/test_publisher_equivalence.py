"""Random producer transactions, read from the table by the relay and from the WAL by the connector at once."""

import random
from contextlib import ExitStack, suppress

import psycopg
import pytest

import tailbox
from lab.servers import wait_until
from tailbox.clients import postgres
from tailbox.relay.kafka_publisher import KafkaPublisher
from tailbox.relay.poller import OutboxPoller
from tailbox.settings import Settings
from tailbox_cli.connector import slots
from tailbox_cli.connector.config import build_config
from tailbox_cli.connector.rest_client import Connect

INSERT = "INSERT INTO tailbox.outbox (aggregatetype, aggregateid, type, payload{}) VALUES ('order', 'a', 'T', '0'{})"
# Each may be refused. What is accepted must be published alike.
STATEMENTS = [
    *[INSERT.format("", "")] * 4,
    INSERT.format("", "), ('order', 'b', 'T', '1'"),
    INSERT.format(", created_at", ", 'infinity'"),
    INSERT.format(", created_at", ", now() + interval '1 hour'"),
    INSERT.format(", created_at", ", '0001-01-01 BC'"),
    INSERT.format(", seq", ", 1"),
    INSERT.format(", metadata", """, '{"tenant": "é"}'"""),
    INSERT.format("", "") + "; DELETE FROM tailbox.outbox WHERE txid = pg_current_xact_id()",
    INSERT.format("", "") + "; SET CONSTRAINTS ALL IMMEDIATE; SELECT 1 / 0",
    "DELETE FROM tailbox.outbox",
    "DELETE FROM tailbox.outbox WHERE seq = (SELECT min(seq) FROM tailbox.outbox)",
    "DELETE FROM tailbox.commits",
    "UPDATE tailbox.outbox SET type = 'Other'",
    "TRUNCATE tailbox.outbox",
    "SET CONSTRAINTS ALL IMMEDIATE",
    "SET CONSTRAINTS ALL DEFERRED",
    "SET LOCAL session_replication_role = replica",
]
REFUSALS = (
    psycopg.errors.RestrictViolation,
    psycopg.errors.LockNotAvailable,
    psycopg.errors.ObjectInUse,
    psycopg.errors.DivisionByZero,
)


def run_random_transactions(pipeline, poller, rng):
    with ExitStack() as stack:
        url = pipeline.url + "?options=-c%20lock_timeout%3D5"
        producers = [stack.enter_context(psycopg.connect(url)) for _ in range(3)]
        for _ in range(700):
            producer, choice = rng.choice(producers), rng.random()
            if choice < 0.6:
                producer.execute("SELECT")  # begins the transaction, so that the block below is a savepoint
                with suppress(*REFUSALS), producer.transaction():
                    producer.execute(statement := rng.choice(STATEMENTS))
                    if statement.startswith("TRUNCATE"):
                        raise psycopg.Rollback  # its lock would block the poller, which runs on this thread
            elif choice < 0.65:
                with producer.cursor().copy(
                    "COPY tailbox.outbox (aggregatetype, aggregateid, type, payload) FROM STDIN"
                ) as copy:
                    copy.write("order\tc\tT\t2\n" * 3)
            elif choice < 0.8:
                producer.commit()
            elif choice < 0.83:
                producer.rollback()
            elif choice < 0.9:
                with suppress(*REFUSALS):
                    pipeline.outbox.execute(rng.choice(STATEMENTS))
            else:
                poller.publish_page(rng.randrange(1, 40))
                poller.advance_watermark()


def read_stream(pipeline):
    return [(record.key(), record.value(), record.headers()) for record in pipeline.read_records()]


@pytest.mark.parametrize("seed", range(2))
def test_the_relay_publishes_what_the_connector_does_or_the_table_refuses_the_statement(pipeline, seed):
    pipeline.values["TAILBOX_PARTITIONS"] = "1"
    pipeline.relay_once()
    pipeline.outbox.execute("SET lock_timeout = 5")
    wal_settings = Settings(pipeline.values | {"TAILBOX_TOPIC_PREFIX": f"{pipeline.name}.wal"})
    with postgres.connect(pipeline.settings.database) as connection:
        slots.recreate_publication(connection, pipeline.name)
        slots.create_slot(wal_settings, connection)
        Connect(wal_settings).put_config(build_config(wal_settings))
        poller = OutboxPoller(KafkaPublisher(pipeline.settings), "relay")
        assert poller.acquire_lease(connection)
        run_random_transactions(pipeline, poller, random.Random(seed))
        pipeline.outbox.execute("RESET lock_timeout")
        with pipeline.outbox.transaction():
            tailbox.emit(pipeline.outbox, "order", "last", "T", {})
        while poller.publish_page() is not None:
            pass
    from_table = read_stream(pipeline)
    pipeline.values |= wal_settings.values
    wait_until(lambda: [key for key, *_ in read_stream(pipeline)[-1:]] == [b"last"], interval_seconds=0.3)
    assert read_stream(pipeline) == from_table and len(from_table) > 200
