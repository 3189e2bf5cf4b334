from contextlib import closing

import psycopg
import pytest
from confluent_kafka.admin import NewTopic

from lab.databases import Database
from lab.servers import make_unique_name, wait_until
from support import PipelineFixture, get_problems
from tailbox.storage.slots import read_slot
from tailbox_cli.connector.config import build_config
from tailbox_cli.connector.rest_client import CONNECTOR_CLASS, Connect


@pytest.mark.native
def test_a_default_server_fails_doctor_with_fixes_and_still_serves_the_relay(stack, tmp_path):
    with closing(Database(tmp_path, stack.state)) as server:
        server.options = (
            "--wal_level=replica",
            "--max_replication_slots=0",
            "--max_wal_senders=0",
            "--max_slot_wal_keep_size=-1",
            "--idle_replication_slot_timeout=600",
        )
        server.start()
        with closing(PipelineFixture.create_on_server(stack, server.port, tmp_path)) as pipeline:
            found = get_problems(pipeline.run_cli_json("doctor", expect=2))
            assert {check for _, check in found} == {
                "wal_level",
                "max_replication_slots",
                "max_wal_senders",
                "wal_retention",
                "idle_timeout",
            }
            assert "ALTER SYSTEM SET wal_level = logical" in pipeline.run_cli("register", expect=1).stderr
            pipeline.run_cli("doctor", "--relay")
            pipeline.emit_steps(10)
            assert pipeline.relay_once() == 10


def test_the_statements_in_its_fixes_repair_the_privileges(pipeline):
    role = make_unique_name("Odd Role ")
    pipeline.outbox.execute(t"CREATE ROLE {role:i} LOGIN")
    pipeline.values["TAILBOX_CONNECTOR_DATABASE_URL"] = psycopg.conninfo.make_conninfo(pipeline.url, user=role)
    pipeline.outbox.execute("ALTER TABLE tailbox.outbox DISABLE TRIGGER stamp_commit")
    found = get_problems(pipeline.run_cli_json("doctor", expect=2))
    assert {check for _, check in found} == {"role", "grants", "triggers"}
    for finding in found.values():
        pipeline.outbox.execute(finding["fix"])
    pipeline.run_cli("doctor")


def test_topics_that_would_block_or_drop_events_are_reported(pipeline):
    config = {"max.message.bytes": "500000", "cleanup.policy": "compact", "retention.ms": "-1"}
    config["unclean.leader.election.enable"] = "true"
    pipeline.brokers.admin.create_topics([NewTopic(pipeline.get_topic_name(), 1, config=config)])[
        pipeline.get_topic_name()
    ].result()
    wait_until(pipeline.get_watermarks)
    assert get_problems(pipeline.run_cli_json("doctor", expect=2)).keys() == {
        ("topic", check) for check in ("size", "cleanup", "retention", "unclean_election")
    }
    assert "500,000" in pipeline.run_cli("register", expect=1).stderr


def test_a_stock_connector_is_checked_with_no_schema_and_a_role_without_rights(pipeline):
    role, name = make_unique_name("reader"), f"{pipeline.name}-Orders"
    pipeline.outbox.execute("DROP SCHEMA tailbox CASCADE; CREATE TABLE outboxevent (id uuid PRIMARY KEY)")
    pipeline.outbox.execute("CREATE PUBLICATION dbz_publication FOR TABLE outboxevent")
    pipeline.outbox.execute(t"CREATE ROLE {role:i} LOGIN PASSWORD 'secret'")
    pipeline.outbox.execute(t"ALTER ROLE {role:i} SET default_transaction_read_only = on")
    config = {key: value for key, value in build_config(pipeline.settings).items() if key.startswith("database.")}
    config.pop("database.initial.statements", None)
    config |= {"connector.class": CONNECTOR_CLASS, "plugin.name": "pgoutput", "snapshot.mode": "no_data"}
    config |= {"topic.prefix": pipeline.name, "slot.name": pipeline.name, "errors.tolerance": "all"}
    connect = Connect(pipeline.settings, name=name)
    connect.put_config(config)
    try:
        wait_until(lambda: (slot := read_slot(pipeline.outbox, pipeline.name)) and slot.active)
        pipeline.values["TAILBOX_DATABASE_URL"] = psycopg.conninfo.make_conninfo(
            pipeline.url, user=role, password="secret"
        )
        report = pipeline.run_cli_json("health", "--connector", name, expect=2)
        assert get_problems(report).keys() == {("connector", "heartbeat"), ("connector", "config")}
        assert report["publisher"]["connector"]["task_state"] == "RUNNING"
        assert report["publisher"]["slot"]["retained_bytes"] > 0
        assert pipeline.run_cli_json("doctor", "--slot", pipeline.name)["status"] == "ok"
        assert f"Did you mean {name}?" in pipeline.run_cli("doctor", "--connector", name.lower(), expect=3).stdout
    finally:
        connect.delete()
