"""What health sees, and what recover repairs, when the slot is in trouble."""

import json
import os
import signal
from contextlib import closing

import pytest
import requests

from lab.databases import Database, replace_port
from lab.pipeline import TAILBOX
from lab.servers import restart_service, wait_until
from support import PipelineFixture, fetch_value, get_problems, override_server_setting
from tailbox_cli.connector import lifecycle
from tailbox_cli.connector.rest_client import Connect
from tailbox_cli.stack.state import find_free_port

NO_REST = {"TAILBOX_CONNECT_URL": ""}


def get_slot_field(pipeline, field):
    return fetch_value(pipeline.outbox, f"SELECT {field} FROM pg_replication_slots WHERE slot_name = %s", pipeline.name)


def pause_connector(pipeline):
    lifecycle.pause_connector(pipeline.settings)
    wait_until(lambda: not get_slot_field(pipeline, "active"))


def recreate_slot(pipeline, while_dropped):
    pipeline.outbox.execute("SELECT pg_drop_replication_slot(%s)", (pipeline.name,))
    while_dropped()
    pipeline.outbox.execute("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", (pipeline.name,))


def write_wal(connection, megabytes):
    connection.execute(
        "CREATE TABLE IF NOT EXISTS wal_filler (x text); ALTER TABLE wal_filler ALTER x SET STORAGE EXTERNAL"
    )
    connection.execute("INSERT INTO wal_filler SELECT repeat('x', 1000000) FROM generate_series(1, %s)", (megabytes,))
    connection.execute("TRUNCATE wal_filler")
    connection.execute("CHECKPOINT")


def test_a_recreated_slot_is_a_gap_that_only_recover_closes(pipeline):
    pipeline.register()
    pipeline.emit("a", 0)
    pipeline.wait_for_records(1)
    pause_connector(pipeline)
    recreate_slot(pipeline, lambda: pipeline.emit("a", 1))
    Connect(pipeline.settings).resume()
    pipeline.emit("a", 2)
    monitor = pipeline.spawn(TAILBOX, "monitor", "--listen", str(find_free_port()), "--interval", "0.2")
    wait_until(lambda: Connect(pipeline.settings).read_connector().has_failed)
    report = pipeline.run_cli_json("health", expect=2)
    assert report["first_broken_stage"] == "slot" and get_problems(report)["slot", "gap"]["fix"] == "tailbox recover"
    for command in ("register", "restart", "resume"):
        assert "tailbox recover" in pipeline.run_cli(command, expect=1).stderr
    pipeline.consume()
    assert pipeline.run_cli_json("audit", expect=2)["consumers"][0]["counts"]["missing"] == 2
    assert pipeline.run_cli_json("prune", "--older-than", "0", "--yes")["deleted"]["outbox"] == 0
    assert (
        "resend 3 retained events" in pipeline.run_cli("recover", "--dry-run").stdout and pipeline.count_records() == 1
    )
    assert "Health is critical" in pipeline.read_log(monitor) and "Restarting" not in pipeline.read_log(monitor)
    pipeline.run_cli("recover")
    pipeline.emit("a", 3)
    pipeline.wait_for_records(5)
    pipeline.consume()
    assert pipeline.fetch_applied() == [0, 1, 2, 3]
    pipeline.run_cli("health")
    assert "no gap" in pipeline.run_cli("recover").stdout


def test_a_recreated_slot_is_noticed_without_connects_api_and_stops_a_connector_with_no_offset(pipeline):
    pipeline.register()
    pause_connector(pipeline)
    pipeline.outbox.execute(
        "UPDATE tailbox.publisher SET heartbeat_at = heartbeat_at - interval '10 seconds'"
    )  # as time would
    recreate_slot(pipeline, lambda: pipeline.emit("a", 0))
    assert "recreated" in get_problems(pipeline.run_cli_json("health", expect=2, **NO_REST))["slot", "gap"]["found"]
    pipeline.emit("a", 1)
    connect = Connect(pipeline.settings)
    connect.delete_offsets()
    rollback_count_query = "SELECT xact_rollback FROM pg_stat_database WHERE datname = current_database()"
    before = fetch_value(pipeline.outbox, rollback_count_query)
    connect.resume()
    wait_until(lambda: fetch_value(pipeline.outbox, rollback_count_query) >= before + 2)
    assert pipeline.count_records() == 0
    assert "recreated" in get_problems(pipeline.run_cli_json("health", expect=2))["slot", "gap"]["found"]
    pipeline.run_cli("recover")
    pipeline.consume()
    assert pipeline.fetch_applied() == [0, 1]


def test_a_table_taken_out_of_the_publication_is_a_gap_even_once_it_is_back(pipeline):
    pipeline.register()
    pipeline.outbox.execute(t"ALTER PUBLICATION {pipeline.name:i} DROP TABLE tailbox.outbox")
    pipeline.emit("a", 0)
    assert "tailbox.outbox" in get_problems(pipeline.run_cli_json("doctor", expect=2))["slot", "publication"]["found"]
    pipeline.outbox.execute(t"ALTER PUBLICATION {pipeline.name:i} ADD TABLE tailbox.outbox")
    assert "tailbox.outbox" in get_problems(pipeline.run_cli_json("health", expect=2))["slot", "gap"]["found"]
    pipeline.run_cli("recover")
    pipeline.consume()
    assert pipeline.fetch_applied() == [0]


@pytest.mark.slow
def test_heartbeats_keep_an_idle_slot_moving_and_a_stopped_one_is_forecast_lost_and_recovered(pipeline):
    pipeline.register()
    with override_server_setting(pipeline.outbox, "max_slot_wal_keep_size", "64MB"):
        for connection in (pipeline.outbox, pipeline.sink) * 3:
            write_wal(connection, 20)
            wait_until(
                lambda: (
                    pipeline.outbox.execute("CHECKPOINT")
                    and get_slot_field(pipeline, "pg_current_wal_lsn() - restart_lsn") < 10**7
                ),
                interval_seconds=0.5,
            )
        assert get_slot_field(pipeline, "wal_status") == "reserved"
        pause_connector(pipeline)
        pipeline.emit_steps(60_000, aggregates=50)
        write_wal(pipeline.sink, 20)
        assert "lost in about" in get_problems(pipeline.run_cli_json("health", expect=2))["slot", "room"]["found"]
        write_wal(pipeline.sink, 100)
        assert "the slot is lost" in get_problems(pipeline.run_cli_json("health", expect=2))["slot", "gap"]["found"]
    # recover can be killed, and run again.
    killed = pipeline.spawn(TAILBOX, "recover")
    wait_until(
        lambda: fetch_value(
            pipeline.outbox, "SELECT pending_step = 'resend' AND (cursor ->> 'seq')::int > 0 FROM tailbox.publisher"
        ),
        interval_seconds=0.005,
    )
    killed.kill()
    killed.wait()
    assert "interrupted" in get_problems(pipeline.run_cli_json("health", expect=2))["slot", "gap"]["found"]
    pipeline.run_cli("recover")
    assert pipeline.count_records() <= 70_000
    pipeline.consume()
    pipeline.assert_once_and_in_order(60_000)


@pytest.mark.slow
@pytest.mark.native
def test_running_but_stalled(pipeline):
    pipeline.register()
    wait_until(lambda: fetch_value(pipeline.outbox, "SELECT confirm_interval < '3 s' FROM tailbox.publisher"))
    os.kill(sender := get_slot_field(pipeline, "active_pid"), signal.SIGSTOP)
    try:
        pipeline.emit_steps(3)
        assert "stalled" in pipeline.wait_for_finding("connector", "progress", **NO_REST)["found"]
        report = pipeline.run_cli_json("health", expect=2)
    finally:
        os.kill(sender, signal.SIGCONT)
    assert report["publisher"]["connector"]["task_state"] == "RUNNING" and report["first_broken_stage"] == "connector"
    assert report["publisher"]["backlog"]["events"] == 3
    assert report["publisher"]["backlog"]["oldest_seconds"] > 0


@pytest.mark.native
def test_a_failed_task_shows_its_cause_and_the_monitor_restarts_it(pipeline, stack):
    pipeline.register(**{"errors.max.retries": "0"})
    pipeline.disconnect()
    stack.postgres.stop(signal.SIGQUIT)
    try:
        assert "Cannot connect to PostgreSQL" in pipeline.run_cli("health", expect=3).stdout
        wait_until(lambda: Connect(pipeline.settings).read_connector().has_failed)
    finally:
        restart_service(stack, "postgres")
    state = get_problems(pipeline.run_cli_json("health", expect=2))["connector", "state"]
    assert "task FAILED: " in state["found"] and "\n" not in state["found"] and state["fix"] == "tailbox restart"
    pipeline.emit("a", 0)
    pipeline.spawn(TAILBOX, "monitor", "--listen", str(port := find_free_port()), "--interval", "0.2")
    pipeline.wait_for_records(1)
    assert (
        f'tailbox_task_restarts_total{{name="{pipeline.name}"}} 1.0'
        in requests.get(f"http://127.0.0.1:{port}/metrics").text
    )


def test_an_absent_standby_is_named(pipeline):
    pipeline.register()
    pipeline.outbox.execute("SELECT pg_create_physical_replication_slot('absent_standby', true)")
    try:
        assert (
            "synchronized_standby_slots is empty"
            in get_problems(pipeline.run_cli_json("doctor"))["slot", "failover"]["found"]
        )
        with override_server_setting(pipeline.outbox, "synchronized_standby_slots", "absent_standby"):
            assert "absent_standby" in pipeline.wait_for_finding("slot", "standby")["found"]
    finally:
        pipeline.outbox.execute("SELECT pg_drop_replication_slot('absent_standby')")


@pytest.mark.slow
@pytest.mark.native
@pytest.mark.parametrize("synced", [True, False], ids=["synced slot", "no slot"])
def test_failover(stack, tmp_path, synced):
    with closing(Database(tmp_path, stack.state)) as primary, closing(Database(tmp_path, stack.state)) as standby:
        primary.start()
        with closing(PipelineFixture.create_on_server(stack, primary.port, tmp_path)) as pipeline:
            pipeline.register()
            standby.start_as_standby(primary.port, sync_slots=synced)
            assert get_problems(pipeline.run_cli_json("doctor", expect=1))["slot", "failover"]
            pipeline.outbox.execute(t"ALTER SYSTEM SET synchronous_standby_names = {standby.name:l}")
            if synced:
                pipeline.outbox.execute(t"ALTER SYSTEM SET synchronized_standby_slots = {standby.name:l}")
            pipeline.outbox.execute("SELECT pg_reload_conf()")
            wait_until(
                lambda: fetch_value(pipeline.outbox, "SELECT bool_or(sync_state = 'sync') FROM pg_stat_replication")
            )
            if synced:
                standby.wait_for_synced_slot(pipeline.outbox)
            pause_connector(pipeline)
            for n in range(10):
                pipeline.emit("a", n)
            primary.crash()
            standby.promote()
            pipeline.stack.state.ports["postgres"] = standby.port
            pipeline.values |= {
                name: replace_port(url, standby.port)
                for name, url in pipeline.values.items()
                if name.endswith("DATABASE_URL")
            }
            assert "--move" in pipeline.run_cli("register", expect=1).stderr
            if synced:
                assert "tailbox resume" in pipeline.run_cli("register", "--move", expect=1).stderr
                pipeline.run_cli("resume")
            else:
                assert "the slot is missing" in pipeline.run_cli("register", "--move", expect=1).stderr
                pipeline.run_cli("recover", "--move")
            pipeline.consume()
            assert pipeline.fetch_applied() == list(range(10))


def test_a_sequence_that_was_set_back_is_repaired_under_the_connector_too(pipeline):
    pipeline.register()
    for n in range(5):
        pipeline.emit("a", n)
    pipeline.outbox.execute("SELECT setval('tailbox.outbox_seq', 1)")
    pipeline.emit("a", 5)
    assert "outbox_seq" in get_problems(pipeline.run_cli_json("health", expect=2))["slot", "gap"]["found"]
    pipeline.run_cli("recover")
    assert [json.loads(record.value())["n"] for record in pipeline.read_records()][-6:] == list(range(6))
    pipeline.run_cli("health")
