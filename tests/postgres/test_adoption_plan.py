"""What adopt finds and does in the database, with the old connector's config in a file."""

import json
import uuid
from datetime import UTC, datetime, timedelta

import psycopg
import pytest

import tailbox
from support import fetch_column, fetch_value
from tailbox_cli.connector.adoption.old_connector import read_config_file
from tailbox_cli.connector.adoption.operations import apply_adoption, plan_adoption

FIVE_COLUMNS = "id uuid PRIMARY KEY, aggregatetype text, aggregateid text, type text, payload jsonb"
ROUTER = "transforms.outbox."
OTHER_TOPICS = {ROUTER + "route.topic.replacement": "${routedByValue}.events"}


@pytest.fixture
def plan_table(pipeline, tmp_path):
    """Create table `events`, a slot and a publication. By default the connector's records equal tailbox's."""
    pipeline.outbox.execute("DROP SCHEMA tailbox CASCADE")
    del pipeline.values["TAILBOX_KAFKA_BOOTSTRAP_SERVERS"]

    def create_and_plan(columns=FIVE_COLUMNS, config=(), *, rows=(), publication="FOR TABLE events", **options):
        pipeline.outbox.execute(f"CREATE TABLE events ({columns})")
        for row in rows:
            pipeline.outbox.execute(f"INSERT INTO events VALUES (gen_random_uuid(), {row})")
        if publication:
            pipeline.outbox.execute(f"CREATE PUBLICATION old {publication}")
        pipeline.outbox.execute("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", (pipeline.name,))
        defaults = {
            "plugin.name": "pgoutput",
            "slot.name": pipeline.name,
            "publication.name": "old",
            "publication.autocreate.mode": "disabled",
            "table.include.list": "public.events",
            "heartbeat.interval.ms": 1000,
            "message.prefix.exclude.list": "tailbox.*",
            "key.converter": "org.apache.kafka.connect.storage.StringConverter",
            "value.converter": "org.apache.kafka.connect.storage.StringConverter",
            "transforms": "outbox",
            ROUTER + "type": "io.debezium.transforms.outbox.EventRouter",
            ROUTER + "route.topic.replacement": pipeline.get_topic_name("${routedByValue}"),
        }
        (tmp_path / "old.json").write_text(json.dumps({"name": "old", "config": defaults | dict(config)}))
        return plan_adoption(pipeline.settings, "public.events", config_file=tmp_path / "old.json", **options)

    return create_and_plan


def fetch_outbox_rows(pipeline):
    return pipeline.outbox.execute("SELECT aggregatetype, aggregateid, type, payload FROM tailbox.outbox").fetchall()


@pytest.mark.parametrize(
    ("config", "rows", "expected_difference"),
    [
        ({ROUTER + "table.fields.additional.placement": "type:header:eventType"}, [], "header eventType"),
        ({"value.converter": "org.apache.kafka.connect.json.JsonConverter"}, [], "value.converter"),
        ({ROUTER + "table.expand.json.payload": True}, [], "table.expand.json.payload"),
        ({}, ["'shop.Invoice', '1', 'T', '{}'"], "shop.Invoice is shop_Invoice"),
        ({}, ["'order', '1', 'T', NULL"], "NULL payloads"),
    ],
)
def test_another_format_on_the_same_topics_is_refused_beforehand(plan_table, config, rows, expected_difference):
    plan = plan_table(config=config, rows=rows)
    assert [expected_difference in difference for difference in plan.differences] == [True]
    assert ["TAILBOX_TOPIC_PREFIX" in blocker for blocker in plan.blockers] == [True]


@pytest.mark.parametrize(
    ("options", "expected_blocker"),
    [
        ({"columns": FIVE_COLUMNS.replace("jsonb", "bytea")}, "is bytea"),
        ({"columns": FIVE_COLUMNS.replace("jsonb", "text"), "rows": ["'o', '1', 'T', '<a/>'"]}, "not JSON"),
        ({"columns": FIVE_COLUMNS.replace(" type ", " kind ")}, "--type-column"),
        ({"rows": ["'o', NULL, 'T', '{}'"]}, "NULL, empty or too long in 1 row"),
        ({"rows": ["'o', '1', 'T', to_jsonb(repeat('x', 1000000))"]}, "over 1,000,000 bytes"),
        ({"config": {"transforms": ""}}, "EventRouter"),
        ({"config": {"heartbeat.interval.ms": 0}}, "needs heartbeat.interval.ms=1000"),
        ({"publication": ""}, "does not carry"),
    ],
)
def test_what_cannot_be_adopted_is_found_and_nothing_changes(pipeline, plan_table, options, expected_blocker):
    plan = plan_table(**options)
    with pytest.raises(tailbox.SetupError, match=expected_blocker):
        apply_adoption(pipeline.settings, plan)
    assert fetch_value(pipeline.outbox, "SELECT to_regnamespace('tailbox')") is None


def test_the_command_prints_the_alternative_for_a_table_that_cannot_be_adopted(pipeline, plan_table):
    plan_table(FIVE_COLUMNS.replace("jsonb", "bytea"))
    error = pipeline.run_cli("adopt", "events", "--connector-config", "old.json", "--dry-run", expect=1).stderr
    assert "is bytea" in error and "DebeziumFormat" in error


def test_a_slot_without_a_publication_is_adopted(pipeline, plan_table):
    apply_adoption(pipeline.settings, plan_table(config={"plugin.name": "decoderbufs"}, publication=""))
    pipeline.outbox.execute("INSERT INTO events VALUES (gen_random_uuid(), 'order', '1', 'T', '{}')")
    assert fetch_outbox_rows(pipeline) == [("order", "1", "T", {})]


def test_a_for_all_tables_publication_keeps_its_options_and_its_other_tables(pipeline, plan_table):
    pipeline.outbox.execute("CREATE TABLE customers (id int)")
    apply_adoption(pipeline.settings, plan_table(publication="FOR ALL TABLES WITH (publish = 'insert')"))
    options = pipeline.outbox.execute("SELECT pubinsert, pubupdate, pubdelete, pubtruncate FROM pg_publication")
    assert options.fetchall() == [(True, False, False, False)]
    assert fetch_column(pipeline.outbox, "SELECT tablename FROM pg_publication_tables") == ["customers"]


def test_a_table_that_is_published_through_its_schema_leaves_the_publication(pipeline, plan_table):
    apply_adoption(pipeline.settings, plan_table(publication="FOR TABLES IN SCHEMA public"))
    assert fetch_column(pipeline.outbox, "SELECT tablename FROM pg_publication_tables") == []


def test_other_column_names_and_a_text_payload_are_copied(pipeline, plan_table):
    columns = """uuid uuid PRIMARY KEY, "Aggregate Type" text, order_id bigint, kind text, "bo'dy%" text, extra int"""
    config = {
        ROUTER + "table.field.event.id": "uuid",
        ROUTER + "route.by.field": "Aggregate Type",
        ROUTER + "table.field.event.key": "order_id",
        ROUTER + "table.field.event.payload": "bo'dy%",
    }
    plan = plan_table(columns, config, type_column="kind")
    apply_adoption(pipeline.settings, plan)
    pipeline.outbox.execute(
        """INSERT INTO events VALUES (%s, 'order', 7, 'T', '{"a":1}')""", (event_id := uuid.uuid4(),)
    )
    assert fetch_outbox_rows(pipeline) == [("order", "7", "T", {"a": 1})]
    assert fetch_value(pipeline.outbox, "SELECT id FROM tailbox.outbox") == event_id
    assert not plan.keeps_old_connector and not fetch_value(pipeline.outbox, "SELECT count(*) FROM pg_publication_rel")


def test_rows_that_only_the_old_format_allows_are_converted(pipeline, plan_table):
    plan = plan_table(FIVE_COLUMNS.replace("uuid", "bigserial"), OTHER_TOPICS)
    apply_adoption(pipeline.settings, plan)
    pipeline.outbox.execute("INSERT INTO events VALUES (DEFAULT, 'shop.Invoice', '1', 'T', NULL)")
    assert fetch_outbox_rows(pipeline) == [("shop_Invoice", "1", "T", None)]
    assert fetch_value(pipeline.outbox, "SELECT count(*) FROM events") == 1


def test_an_emitted_event_is_copied_to_the_old_table_once(pipeline, plan_table):
    columns = "id uuid, aggregatetype text, aggregateid char(3), type text, payload varchar(20), at timestamp NOT NULL"
    apply_adoption(pipeline.settings, plan_table(columns, OTHER_TOPICS))
    event_id = pipeline.emit("abc", 1)
    old_rows = pipeline.outbox.execute("SELECT id, aggregateid, payload FROM events").fetchall()
    assert old_rows == [(event_id, "abc", '{"n": 1}')] and len(fetch_outbox_rows(pipeline)) == 1
    with pytest.raises(psycopg.errors.StringDataRightTruncation):
        pipeline.emit("abc", 2, note="too long for the old table")


def test_a_scheduled_event_that_the_old_table_cannot_hold_is_refused_at_once(pipeline, plan_table):
    columns = "id uuid, aggregatetype text, aggregateid text, type text, payload varchar(9)"
    apply_adoption(pipeline.settings, plan_table(columns, OTHER_TOPICS))
    tomorrow = datetime.now(UTC) + timedelta(days=1)
    with pipeline.outbox.transaction():
        tailbox.emit(pipeline.outbox, "order", 1, "T", "short", deliver_at=tomorrow)
    with pytest.raises(psycopg.errors.StringDataRightTruncation), pipeline.outbox.transaction():
        tailbox.emit(pipeline.outbox, "order", 1, "T", "longer than nine", deliver_at=tomorrow)
    assert fetch_value(pipeline.outbox, "SELECT count(*) FROM events") == 0


def test_a_required_column_without_a_default_is_reported(plan_table):
    plan = plan_table(FIVE_COLUMNS + ", tenant text NOT NULL", OTHER_TOPICS)
    assert plan.reverse_sources is None and any("tenant has no default" in warning for warning in plan.warnings)


def test_a_second_adoption_is_refused(pipeline, plan_table):
    apply_adoption(pipeline.settings, plan_table(config=OTHER_TOPICS))
    with pytest.raises(tailbox.SetupError, match="adopted table already"):
        plan_adoption(pipeline.settings, "events")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("flat.json", '\ufeff{\r\n\t"slot.name": "s", "tasks.max": 1\r\n}'.encode()),
        ("windows.JSON", '{"config": {"slot.name": "s", "tasks.max": "1"}}'.encode("utf-16")),
        ("strimzi.yaml", b"kind: KafkaConnector\nspec:\n  config: {slot.name: s, tasks.max: 1}\n"),
    ],
)
def test_a_config_file_is_read_in_each_usual_form(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read_config_file(tmp_path / name).config == {"slot.name": "s", "tasks.max": "1"}
