"""Consuming the topics of real Debezium connectors that tailbox did not configure."""

from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest

import tailbox
from lab.servers import wait_until
from support import insert_applied_row
from tailbox import DebeziumFormat
from tailbox_cli.connector.rest_client import Connect

STRING_CONVERTER = "org.apache.kafka.connect.storage.StringConverter"
JSON_CONVERTER = "org.apache.kafka.connect.json.JsonConverter"
PLACEMENT = "transforms.outbox.table.fields.additional.placement"
WITHOUT_SCHEMAS = {"key.converter.schemas.enable": "false", "value.converter.schemas.enable": "false"}
EXPANDED = {"transforms.outbox.table.expand.json.payload": "true"}

# Aggregate type: the connector's own settings, and the format that reads its topic.
VARIANTS = {
    "string": (
        {"key.converter": STRING_CONVERTER, "value.converter": STRING_CONVERTER},
        DebeziumFormat(type_header="eventType"),
    ),
    "schemas": ({}, DebeziumFormat(type_header="eventType")),
    "expanded": (WITHOUT_SCHEMAS | EXPANDED, DebeziumFormat(type_header="eventType")),
    "envelope": (
        WITHOUT_SCHEMAS | {PLACEMENT: "type:envelope:eventType,tenant:envelope"},
        DebeziumFormat(type_field="eventType"),
    ),
    "cloudevents": (
        EXPANDED
        | {
            PLACEMENT: "type:header,tenant:header",
            "transforms": "copy,outbox",
            "transforms.copy.type": "org.apache.kafka.connect.transforms.HeaderFrom$Value",
            "transforms.copy.fields": "source,op,transaction",
            "transforms.copy.headers": "source,op,transaction",
            "transforms.copy.operation": "copy",
            "header.converter": JSON_CONVERTER,
            "header.converter.schemas.enable": "true",
            "value.converter": "io.debezium.converters.CloudEventsConverter",
            "value.converter.metadata.source": "header",
        },
        DebeziumFormat(cloudevents=True),
    ),
}


def build_stock_config(pipeline, variant):
    url, name = urlsplit(pipeline.url), f"{pipeline.name}_{variant}"
    return {
        "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
        "database.hostname": url.hostname,
        "database.port": str(url.port),
        "database.user": url.username,
        "database.password": url.password,
        "database.dbname": pipeline.name,
        "plugin.name": "pgoutput",
        "slot.name": name,
        "publication.name": name,
        "publication.autocreate.mode": "filtered",
        "topic.prefix": name,
        "table.include.list": f"public.outbox_{variant}",
        "topic.creation.default.partitions": "1",
        "topic.creation.default.replication.factor": "-1",
        "key.converter": JSON_CONVERTER,
        "value.converter": JSON_CONVERTER,
        "transforms": "outbox",
        "transforms.outbox.type": "io.debezium.transforms.outbox.EventRouter",
        "transforms.outbox.route.topic.replacement": pipeline.get_topic_name("${routedByValue}"),
        PLACEMENT: "type:header:eventType,tenant:header",
    } | VARIANTS[variant][0]


@pytest.mark.native
@pytest.mark.slow
def test_each_stock_configuration_is_read_as_the_same_event(pipeline):
    with ExitStack() as connectors:
        for variant in VARIANTS:
            pipeline.outbox.execute(f"""
                CREATE TABLE outbox_{variant} (id text PRIMARY KEY, aggregatetype text, aggregateid text, type text,
                                               payload jsonb, tenant text);
                INSERT INTO outbox_{variant}
                VALUES ('42', '{variant}', '7', 'Placed', '{{"n": 1, "s": "é"}}', 'acme')""")
            connect = Connect(pipeline.settings, name=f"{pipeline.name}_{variant}")
            connect.put_config(build_stock_config(pipeline, variant))
            connectors.callback(connect.delete)
        wait_until(lambda: all(map(pipeline.count_records, VARIANTS)), 60)

    seen = []
    for variant, (_, record_format) in VARIANTS.items():
        # Without the format the record is parked. With it, the parked record is read again and applied.
        for options in ({}, {"record_format": record_format}):
            consumer = tailbox.Consumer(variant, aggregates=[variant], **options)
            consumer.on("Placed")(lambda event, tx: seen.append(event))
            pipeline.sink.execute("UPDATE tailbox.blocked_aggregates SET retry_at = now()")
            consumer.run(until_idle=True, settings=pipeline.settings)
            assert ["DebeziumFormat" in error for _, error in pipeline.fetch_parked()] == ([] if options else [True])
    assert [(e.aggregate_type, e.aggregate_id, e.payload, e.metadata["tenant"]) for e in seen] == [
        (variant, "7", {"n": 1, "s": "é"}, "acme") for variant in VARIANTS
    ]


def test_records_whose_decode_hook_failed_are_retried_in_order(pipeline):
    def decode_value(data, topic):
        if not pipeline.fetch_parked():
            raise ConnectionError("the schema registry is down")
        return {"n": data[0]}

    pipeline.emit("7", 0)
    pipeline.relay_once()
    pipeline.produce(*((b"7", bytes([n]), [("id", str(n)), ("type", "Step")]) for n in (1, 2)))
    record_format = DebeziumFormat(decode_value=decode_value)
    consumer = tailbox.Consumer("c", aggregates=["order"], record_format=record_format, retry_seconds=(0, 0))
    consumer.on("Step")(insert_applied_row)
    consumer.run(until_idle=True, settings=pipeline.settings)
    assert (pipeline.fetch_applied(), pipeline.fetch_parked()) == ([0, 1, 2], [])
