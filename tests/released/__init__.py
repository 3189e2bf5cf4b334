"""Databases, records and a connector as release 0.1.0 left them. Nothing here calls today's tailbox to write them.

grants/ and connector.json are that release's own. The statements use its column names, and must never be updated.
"""

import json
from pathlib import Path
from uuid import uuid5

import confluent_kafka
import msgspec
import requests
from confluent_kafka.admin import NewTopic
from psycopg import sql

from lab.pipeline import ROOT
from lab.servers import wait_until

MIGRATION_DIGESTS = {
    "0000_schema.sql": "7a0053b6d276cc660d4cd7f48012f14660cd964794ed15ff20fe5024303e93dd",
    "0001_outbox.sql": "2094fa83e6eff58a6523056458935409855633294fba90fb9f1ac7604d583ca2",
    "0002_consumer.sql": "5efdd39008d257c31afe9db7c502e15bf6dd9ebd48569e3dbc9d8271c3e406df",
}
REQUEST_KEY, REQUEST, REPLY = "key-1", {"sku": "book", "count": 2}, {"order": 17}
_REQUEST_FINGERPRINT = bytes.fromhex("a002fbea75128c6c5f4e75bdcfc0e7943ba9916b7ac9949021e569a3f5b614b0")
_HEADER_NAMES = ("id", "type", "created_at", "version", "schema_version", "traceparent")
_DIRECTORY = Path(__file__).parent


def install_schema(connection, roles_by_kind):
    connection.execute("DROP SCHEMA tailbox CASCADE")
    for name in MIGRATION_DIGESTS:
        connection.execute((ROOT / "sql" / name).read_text())
    for kind, role in roles_by_kind.items():
        statements = (_DIRECTORY / f"grants/{kind}.sql").read_text()
        connection.execute(statements.replace(':"role"', sql.Identifier(role).as_string()))


def emit_event(connection, aggregate, n, event_type="Step"):
    """Returns the row, with its id, key, value and headers as they are published."""
    event_id, value, created_at = connection.execute(t"""
        INSERT INTO tailbox.outbox (aggregatetype, aggregateid, type, payload, aggregate_version)
        VALUES ('order', {aggregate}, {event_type}, jsonb_build_object('n', {n}::int), {n} + 1)
        RETURNING id, payload::text, to_char(created_at AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"')
    """).fetchone()
    header_values = [*(text.encode() for text in (str(event_id), event_type, created_at, str(n + 1), "1")), None]
    headers = list(zip(_HEADER_NAMES, header_values, strict=True))
    return {"id": event_id, "key": aggregate.encode(), "value": value.encode(), "headers": headers, "at": created_at}


def store_request_key(connection):
    reply = json.dumps(REPLY, separators=(",", ":"))
    connection.execute(t"INSERT INTO tailbox.requests VALUES ({REQUEST_KEY}, {_REQUEST_FINGERPRINT}, {reply})")


def produce_records(pipeline, events):
    topic = pipeline.get_topic_name()
    if not pipeline.get_watermarks():
        pipeline.brokers.admin.create_topics([NewTopic(topic, 1)])[topic].result()
    producer = pipeline.brokers.create_client(confluent_kafka.Producer, {})
    for event in events:
        producer.produce(topic, event["value"], event["key"], headers=event["headers"])
    assert producer.flush(30) == 0


def store_relay_cursor(pipeline):
    """Record that the relay has published every commit so far."""
    pipeline.outbox.execute(t"""
        UPDATE tailbox.publisher
        SET mode = 'relay', name = {pipeline.name}, topic_prefix = {pipeline.settings.topic_prefix},
            published_stamp = last.stamp, attempts = 1, cursor = jsonb_build_object(
                'origin', system_identifier || '/' || timeline_id, 'done', pg_current_snapshot()::text, 'batch', NULL,
                'stamp', last.stamp, 'seq', last.stamp - 1, 'last_stamp', last.stamp, 'next_floor', last.stamp,
                'floor_after', 0)
        FROM (SELECT max(stamp) AS stamp FROM tailbox.commits) last, pg_control_system(), pg_control_checkpoint()
    """)


def start_connector(pipeline):
    name, connection = pipeline.name, pipeline.outbox
    config = json.loads((_DIRECTORY / "connector.json").read_text().replace("pipeline_name", name))
    if pipeline.stack.state.kind == "native":
        config["database.port"] = str(pipeline.stack.state.ports["postgres"])
    else:
        config["database.hostname"] = "postgres"
    connection.execute(
        t"CREATE PUBLICATION {name:i} FOR TABLE tailbox.outbox WITH (publish = 'insert', publish_via_partition_root)"
    )
    connection.execute(t"SELECT pg_create_logical_replication_slot({name}, 'pgoutput', failover => true)")
    connection.execute(t"""
        UPDATE tailbox.publisher
        SET mode = 'connector', name = {name}, topic_prefix = {pipeline.settings.topic_prefix},
            config = {json.dumps(config)}, slot_start = confirmed_flush_lsn, confirmed_lsn = confirmed_flush_lsn,
            resend_stamp = 0, beat_at = now(), beat_stamp = 0, publication_rel = (SELECT oid FROM pg_publication_rel)
        FROM pg_replication_slots WHERE slot_name = {name}
    """)
    url = f"{pipeline.values['TAILBOX_CONNECT_URL']}/connectors/{name}/config"
    requests.put(url, json=config, timeout=60).raise_for_status()
    wait_until(lambda: connection.execute("SELECT FROM tailbox.publisher WHERE beat_reader IS NOT NULL").rowcount, 120)


class ReleasedConsumer:
    """Stores what the consumer `steps` stored for each record that it read from partition 0."""

    def __init__(self, pipeline):
        self.sink, self.topic = pipeline.sink, pipeline.get_topic_name()
        topics = confluent_kafka.TopicCollection([self.topic])
        topic_id = str(pipeline.brokers.admin.describe_topics(topics)[self.topic].result().topic_id)
        self.sink.execute("INSERT INTO tailbox.consumers (consumer) VALUES ('steps')")
        self.sink.execute(t"INSERT INTO tailbox.subscriptions VALUES ('steps', {self.topic}, {topic_id})")
        self.sink.execute(t"INSERT INTO tailbox.positions VALUES ('steps', {topic_id}, 0, 0)")

    def _advance_offset(self, event):
        update = t"UPDATE tailbox.positions SET next_offset = next_offset + 1, last_created_at = {event['at']}"
        return self.sink.execute(update + t" RETURNING next_offset - 1").fetchone()[0]

    def ignore(self, event):
        self._advance_offset(event)
        self.sink.execute(t"INSERT INTO tailbox.processed_events VALUES ({event['id']}, now(), 'steps', 'ignored')")

    def apply(self, event, effect_state):
        """Returns the effect's idempotency key."""
        self._advance_offset(event)
        aggregate, n, key = event["key"].decode(), json.loads(event["value"])["n"], uuid5(event["id"], "steps/call/1")
        self.sink.execute(t"INSERT INTO tailbox.processed_events VALUES ({event['id']}, now(), 'steps')")
        self.sink.execute(t"INSERT INTO applied (aggregate, n) VALUES ({aggregate}, {n})")
        self.sink.execute(
            t"INSERT INTO tailbox.aggregate_versions VALUES ('steps', {self.topic}, {event['key']}, {n} + 1)"
        )
        self.sink.execute(t"""
            INSERT INTO tailbox.effects (
                key, consumer, name, event_id, aggregate_type, aggregate_id, payload, state, attempts, confirmed_at)
            VALUES ({key}, 'steps', 'call', {event["id"]}, 'order', {aggregate}, {str(n)}, {effect_state},
                    {int(effect_state != "pending")}, CASE WHEN {effect_state} = 'confirmed' THEN now() END)
        """)
        return str(key)

    def park(self, event, error=None):
        offset, headers = self._advance_offset(event), msgspec.msgpack.encode(event["headers"])
        self.sink.execute(t"""
            INSERT INTO tailbox.parked_events (consumer, event_id, topic, aggregate, partition, record_offset, key,
                                               value, headers, created_at, attempts, error)
            VALUES ('steps', {event["id"]}, {self.topic}, {event["key"]}, 0, {offset}, {event["key"]},
                    {event["value"]}, {headers}, {event["at"]}, {int(error is not None)}, {error})
        """)
        self.sink.execute(
            t"INSERT INTO tailbox.blocked_aggregates VALUES ('steps', {self.topic}, {event['key']}) "
            t"ON CONFLICT DO NOTHING"
        )
