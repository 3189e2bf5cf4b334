"""Adopting a table that a stock connector publishes, under live writes."""

import json
import threading
from contextlib import contextmanager

import psycopg
import pytest

import tailbox
from lab.servers import wait_until
from support import fetch_value, get_problems
from tailbox.clients.scanning import scan_records
from tailbox_cli.connector.config import build_connection_keys
from tailbox_cli.connector.rest_client import CONNECTOR_CLASS, Connect

STRING_CONVERTER = "org.apache.kafka.connect.storage.StringConverter"
FIVE_COLUMNS = """
    id uuid PRIMARY KEY, aggregatetype varchar(255) NOT NULL, aggregateid varchar(255) NOT NULL,
    type varchar(255) NOT NULL, payload jsonb
"""
EXAMPLE_COLUMNS = """
    id uuid PRIMARY KEY, aggregatetype varchar(255) NOT NULL, aggregateid varchar(255) NOT NULL,
    type varchar(255) NOT NULL, timestamp timestamp NOT NULL, payload varchar(8000), tracingspancontext varchar(256)
"""


@contextmanager
def run_stock_connector(pipeline, publication_scope, **config):
    name = f"{pipeline.name}_old"
    pipeline.outbox.execute(f"""
        GRANT SELECT ON outboxevent TO tailbox_connector;
        CREATE PUBLICATION old FOR {publication_scope} WITH (publish_via_partition_root = true)""")
    connect = Connect(pipeline.settings, name=name)
    stock_config = {
        "connector.class": CONNECTOR_CLASS,
        **build_connection_keys(pipeline.settings),
        "database.password": "${env:TAILBOX_CONNECTOR_PASSWORD}",
        "plugin.name": "pgoutput",
        "slot.name": name,
        "publication.name": "old",
        "topic.prefix": name,
        "table.include.list": "public.outboxevent",
        "poll.interval.ms": "50",
        "topic.creation.default.partitions": "2",
        "topic.creation.default.replication.factor": "1",
        "transforms": "outbox",
        "transforms.outbox.type": "io.debezium.transforms.outbox.EventRouter",
    }
    connect.put_config(stock_config | config)
    try:
        query = """
            SELECT count(*) FROM pg_stat_replication JOIN pg_replication_slots ON pid = active_pid
            WHERE slot_name = %s AND state IN ('catchup', 'streaming')
        """
        wait_until(lambda: fetch_value(pipeline.outbox, query, name))
        yield connect
    finally:
        connect.delete()


@contextmanager
def insert_and_delete_in_background(pipeline, values):
    """Debezium's recipe. `values` has placeholders for the aggregate id and the payload."""
    stop_requested, event_ids = threading.Event(), []

    def write_events():
        with psycopg.connect(pipeline.url) as producer:
            while not stop_requested.wait(0.01):
                insert = f"INSERT INTO outboxevent VALUES (gen_random_uuid(), {values}) RETURNING id"
                event_id = fetch_value(producer, insert, len(event_ids) % 5, json.dumps({"n": len(event_ids)}))
                assert producer.execute("DELETE FROM outboxevent WHERE id = %s", (event_id,)).rowcount == 1
                producer.commit()
                event_ids.append(event_id)

    writer = threading.Thread(target=write_events)
    writer.start()
    try:
        yield event_ids
        assert writer.is_alive()
    finally:
        stop_requested.set()
        writer.join()


def read_topic(pipeline, name):
    """Each distinct record by its id header, as a plain Kafka consumer reads them."""
    topics = pipeline.brokers.describe_topics([name]).values()
    spans = [(name, n, *marks) for topic in topics for n, marks in enumerate(pipeline.brokers.get_watermarks(topic))]
    pages = scan_records(pipeline.brokers, pipeline.settings.topic_prefix, spans)
    return {dict(message.headers())["id"].decode(): message for page in pages for message in page}


def test_debeziums_example_is_adopted_and_a_plain_consumer_of_the_old_topic_misses_nothing(pipeline):
    pipeline.outbox.execute(f"DROP SCHEMA tailbox CASCADE; CREATE TABLE outboxevent ({EXAMPLE_COLUMNS})")
    old_topic = f"{pipeline.name}.shop.Invoice.events"
    router_options = {
        "transforms.outbox.route.topic.replacement": pipeline.name + ".${routedByValue}.events",
        "transforms.outbox.table.fields.additional.placement": "type:header:eventType",
        "transforms.outbox.table.field.event.timestamp": "timestamp",
    }
    with run_stock_connector(pipeline, "ALL TABLES", **router_options):
        with insert_and_delete_in_background(pipeline, "'shop.Invoice', %s, 'Step', now(), %s") as event_ids:
            wait_until(lambda: len(read_topic(pipeline, old_topic)) > 10)
            report = pipeline.run_cli("adopt", "public.outboxevent", "--dry-run").stdout
            assert "shop.Invoice is shop_Invoice" in report and "header eventType" in report
            assert fetch_value(pipeline.outbox, "SELECT to_regnamespace('tailbox')") is None
            pipeline.run_cli("adopt", "public.outboxevent", "--yes")
            count_after_adoption = len(event_ids)
            pipeline.run_cli("migrate", "--grant", "connector=tailbox_connector")
            pipeline.register()
        with pipeline.outbox.transaction():
            event_ids.append(tailbox.emit(pipeline.outbox, "shop_Invoice", 0, "Step", {"n": len(event_ids)}))
        wait_until(lambda: len(read_topic(pipeline, old_topic)) == len(event_ids))
        assert pipeline.brokers.describe_topics([f"{pipeline.name}_old.message"]) == {}
    old_records = read_topic(pipeline, old_topic)
    for n, event_id in enumerate(event_ids):
        record = old_records[str(event_id)]
        assert json.loads(json.loads(record.value())["payload"]) == {"n": n}  # the workers' JSON converter
        assert dict(record.headers())["eventType"] == b"Step"
    expected_ids = set(map(str, event_ids[count_after_adoption + 1 :]))
    wait_until(lambda: read_topic(pipeline, pipeline.get_topic_name("shop_Invoice")).keys() >= expected_ids)


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["plain", "partitioned", "extra column"])
def test_tailbox_replaces_a_connector_with_the_same_records_and_loses_nothing(pipeline, shape):
    outbox, is_partitioned = pipeline.outbox, shape == "partitioned"
    outbox.execute("DROP SCHEMA tailbox CASCADE")
    extra_column = ", note text" if shape == "extra column" else ""
    outbox.execute(
        f"CREATE TABLE outboxevent ({FIVE_COLUMNS}{extra_column}) {'PARTITION BY RANGE (id)' * is_partitioned}"
    )
    if is_partitioned:
        outbox.execute("""
            CREATE TABLE low PARTITION OF outboxevent
                FOR VALUES FROM (MINVALUE) TO ('80000000-0000-0000-0000-000000000000');
            CREATE TABLE rest PARTITION OF outboxevent DEFAULT""")
    same_format = {
        "key.converter": STRING_CONVERTER,
        "value.converter": STRING_CONVERTER,
        "transforms.outbox.route.topic.replacement": pipeline.get_topic_name("${routedByValue}"),
        "transforms.outbox.table.fields.additional.placement": "type:header:type",
    }
    filenode_query = "SELECT pg_relation_filenode(%s)"
    with (
        run_stock_connector(pipeline, "TABLE outboxevent" if is_partitioned else "ALL TABLES", **same_format) as old,
        insert_and_delete_in_background(pipeline, "'order', %s, 'Step', %s") as event_ids,
    ):
        pipeline.wait_for_records(20)
        filenode = fetch_value(outbox, filenode_query, "low" if is_partitioned else "outboxevent")
        old.stop()
        wait_until(lambda: old.read_connector().task_state is None)
        slot = f"{pipeline.name}_old"
        pipeline.run_cli("adopt", "public.outboxevent", "--slot", slot, "--publication", "old", "--yes")
        new_name = {"plain": "tailbox.outbox", "partitioned": "low", "extra column": "outboxevent"}[shape]
        assert fetch_value(outbox, filenode_query, new_name) == filenode
        pipeline.run_cli("migrate", "--grant", "connector=tailbox_connector")
        with pytest.raises(tailbox.SetupError, match="has not passed the adoption"):
            pipeline.register()
        old.resume()
        wait_until(lambda: ("slot", "adoption") not in get_problems(pipeline.run_cli_json("doctor")))
        pipeline.register()
        if is_partitioned:
            outbox.execute("""
                CREATE TABLE more PARTITION OF tailbox.outbox
                    FOR VALUES FROM ('ffffffff-ffff-0000-0000-000000000000') TO (MAXVALUE);
                DROP TABLE more""")
    wait_until(lambda: len(read_topic(pipeline, pipeline.get_topic_name())) == len(event_ids))
    pipeline.consume()
    pipeline.assert_once_and_in_order(len(event_ids))
    if is_partitioned:
        outbox.execute(t"ALTER PUBLICATION {pipeline.name:i} SET (publish_via_partition_root = false)")
        finding = get_problems(pipeline.run_cli_json("doctor", expect=2))["slot", "publication"]
        assert "publish_via_partition_root" in finding["fix"]
        assert ("slot", "gap") in get_problems(pipeline.run_cli_json("health", expect=2))
