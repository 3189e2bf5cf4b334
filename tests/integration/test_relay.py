import json
import random
import re
import signal
from contextlib import closing, contextmanager
from pathlib import Path

import psycopg
import pytest
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource, NewTopic

import tailbox
from lab.pipeline import TAILBOX
from lab.servers import restart_service, wait_until
from support import PipelineFixture, fetch_column, fetch_value, get_problems, write_in_background
from tailbox.clients import postgres
from tailbox.relay.kafka_publisher import PAGE_BYTES, KafkaPublisher
from tailbox.relay.poller import LeaseLostError, OutboxPoller


def get_lease_holder(pipeline):
    return fetch_value(pipeline.outbox, "SELECT lease_holder FROM tailbox.publisher") or ""


def read_step_numbers(pipeline):
    return [int(m.value()[6:-1]) for m in pipeline.read_records()]


@contextmanager
def open_poller(pipeline):
    pipeline.relay_once()
    with postgres.connect(pipeline.settings.database) as connection:
        poller = OutboxPoller(KafkaPublisher(pipeline.settings), "relay")
        assert poller.acquire_lease(connection)
        yield poller


@pytest.mark.parametrize("seed", range(3))
def test_no_row_is_skipped_or_repeated_however_transactions_interleave(pipeline, seed):
    rng, pipeline.values["TAILBOX_PARTITIONS"] = random.Random(seed), "1"
    writers = {psycopg.connect(pipeline.url): [] for _ in range(5)}
    committed = []
    with open_poller(pipeline) as poller:
        for n in range(500):
            writer, action = rng.choice(list(writers)), rng.random()
            if action < 0.5:
                tailbox.emit(writer, "order", "a", "Step", {"n": n})
                writers[writer].append(n)
            elif action < 0.7:
                writer.commit()
                committed += writers[writer]
                writers[writer] = []
            elif action < 0.75:
                writer.rollback()
                writers[writer] = []
            else:
                poller.publish_page(rng.randrange(1, 8))
        while poller.publish_page() is not None:
            pass
        assert read_step_numbers(pipeline) == committed  # while the other transactions are still open
        for writer, pending in writers.items():
            writer.commit()
            writer.close()
            committed += pending
        while poller.publish_page() is not None:
            pass
    assert read_step_numbers(pipeline) == committed


def test_one_huge_transaction_goes_a_page_at_a_time(pipeline):
    with open_poller(pipeline) as poller:
        pipeline.outbox.execute(
            "INSERT INTO tailbox.outbox (aggregatetype, aggregateid, type, payload) "
            "SELECT 'order', 'a', 'T', to_jsonb(repeat('x', 200000)) FROM generate_series(1, 300)"
        )
        pages = list(iter(poller.publish_page, None))
    assert sum(pages) == pipeline.count_records() == 300 and max(pages) <= PAGE_BYTES // 200_000 + 1


def test_a_kill_between_the_acknowledgement_and_the_cursors_move(pipeline):
    pipeline.emit("a", 0)
    worker = pipeline.spawn(TAILBOX, "relay")
    pipeline.wait_for_records(1)
    pipeline.outbox.execute("""
        CREATE FUNCTION hold() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN PERFORM pg_advisory_xact_lock(7); RAISE division_by_zero; END';
        CREATE TRIGGER hold BEFORE UPDATE ON tailbox.publisher FOR EACH ROW
            WHEN (NEW.attempts > OLD.attempts AND OLD.attempts > 0) EXECUTE FUNCTION hold();
        SELECT pg_advisory_lock(7)""")
    pipeline.emit_steps(9, aggregates=1, first=1)
    wait_until(lambda: fetch_value(pipeline.outbox, "SELECT count(*) FROM pg_locks WHERE objid = 7 AND NOT granted"))
    assert pipeline.count_records() == 10
    worker.kill()
    pipeline.outbox.execute("SELECT pg_advisory_unlock(7); DROP TRIGGER hold ON tailbox.publisher")
    assert "stuck" in pipeline.wait_for_finding("relay", "lease")["found"]
    assert pipeline.relay_once() == 9
    pipeline.consume()
    pipeline.assert_once_and_in_order(10)


def test_another_worker_takes_over_and_the_frozen_one_stands_by(pipeline):
    first = pipeline.spawn(TAILBOX, "relay")
    wait_until(lambda: f":{first.pid}:" in get_lease_holder(pipeline))
    second = pipeline.spawn(TAILBOX, "relay")
    with write_in_background(pipeline) as written:
        pipeline.wait_for_records(50)
        first.send_signal(signal.SIGSTOP)
        wait_until(lambda: f":{second.pid}:" in get_lease_holder(pipeline))
        first.send_signal(signal.SIGCONT)
        wait_until(lambda: "standing by" in pipeline.read_log(first))
        second.kill()
        wait_until(lambda: f":{first.pid}:" in get_lease_holder(pipeline))
    wait_until(lambda: len(set(read_step_numbers(pipeline))) == len(written))
    pipeline.consume()
    pipeline.assert_once_and_in_order(len(written))
    for command in ("health", "audit"):
        pipeline.run_cli(command)
    assert pipeline.run_cli_json("prune", "--older-than", "0", "--yes")["deleted"]["outbox"] == len(written)


def test_a_former_holder_cannot_move_the_cursor(pipeline):
    with open_poller(pipeline) as poller, postgres.connect(pipeline.settings.database) as connection:
        competitor = OutboxPoller(KafkaPublisher(pipeline.settings), "relay")
        assert not competitor.acquire_lease(connection) and competitor.acquire_lease(connection, force=True)
        before = fetch_value(pipeline.outbox, "SELECT cursor FROM tailbox.publisher")
        pipeline.emit_steps(3)
        with pytest.raises(LeaseLostError):
            poller.publish_page()
        assert fetch_value(pipeline.outbox, "SELECT cursor FROM tailbox.publisher") == before


def test_a_cursor_from_another_cluster_is_not_trusted(pipeline):
    pipeline.emit_steps(5)
    pipeline.relay_once()
    pipeline.emit_steps(5, first=5)
    foreign = '{"cluster_id": "1/1", "published_snapshot": "9000000000:9000000000:"}'
    pipeline.outbox.execute("UPDATE tailbox.publisher SET cursor = cursor || %s::jsonb", (foreign,))
    pipeline.relay_once()
    assert set(read_step_numbers(pipeline)) == set(range(10))


@pytest.mark.slow
@pytest.mark.native
def test_while_the_broker_is_down_the_backlog_waits_and_no_transaction_stays_open(pipeline, stack):
    pipeline.emit(0, 0)
    pipeline.spawn(TAILBOX, "relay", "--rate", "100")
    pipeline.wait_for_records(1)
    stack.kafka.stop(signal.SIGKILL)
    try:
        pipeline.emit_steps(199, first=1)
        open_for_long = (
            "SELECT count(*) FROM pg_stat_activity "
            "WHERE datname = current_database() AND xact_start < now() - interval '3 s'"
        )

        def has_failed():
            assert fetch_value(pipeline.outbox, open_for_long) == 0
            return fetch_value(pipeline.outbox, "SELECT failures FROM tailbox.publisher")

        wait_until(has_failed)
        report = pipeline.run_cli_json("health", expect=2)
        assert "Kafka at" in get_problems(report)["relay", "sending"]["found"]
        assert report["publisher"]["backlog"]["events"] == 199
    finally:
        restart_service(stack, "kafka")
        restart_service(stack, "connect")
    pipeline.wait_for_records(200)
    assert (
        fetch_value(pipeline.outbox, "SELECT attempts - failures FROM tailbox.publisher") >= 20
    )  # pages of a tenth of the rate
    pipeline.consume()
    pipeline.assert_once_and_in_order(200)


def test_switching_both_ways_under_live_writes(pipeline):
    pipeline.start_consumer()
    with write_in_background(pipeline) as written:
        relay = pipeline.spawn(TAILBOX, "relay")
        pipeline.wait_for_applied(20)
        assert "Stop the relay first" in pipeline.run_cli("register", expect=1).stderr
        relay.terminate()
        assert relay.wait(30) == 0
        pipeline.run_cli("register")
        pipeline.wait_for_applied(len(written))
        assert "tailbox unregister" in pipeline.run_cli("relay", expect=1).stderr
        pipeline.run_cli("unregister", "--yes")
        pipeline.spawn(TAILBOX, "relay")
        pipeline.wait_for_applied(len(written) + 20)
    pipeline.wait_for_applied(len(written))
    pipeline.assert_once_and_in_order(len(written))


@pytest.mark.parametrize(
    ("row_count", "payload", "metadata"),
    [
        pytest.param(
            2000, "to_jsonb('😀' || repeat('x', 999_990))", "NULL", id="large payloads", marks=pytest.mark.slow
        ),
        pytest.param(30_000, "'0'", "jsonb_build_object('k', repeat('é', 4000))", id="large headers"),
    ],
)
def test_memory_stays_under_250_mb(pipeline, row_count, payload, metadata):
    pipeline.outbox.execute(f"""
        SET default_toast_compression = lz4;
        INSERT INTO tailbox.outbox (aggregatetype, aggregateid, type, payload, metadata)
        SELECT 'order', repeat('😀', 250) || n % 9, repeat('😀', 255), {payload}, {metadata}
        FROM generate_series(1, {row_count}) n""")
    relay = pipeline.spawn(TAILBOX, "relay")
    pipeline.wait_for_records(row_count)
    peak_kilobytes = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{relay.pid}/status").read_text())[1]
    assert int(peak_kilobytes) < 250_000


def test_a_record_that_the_broker_refuses_is_retried_and_not_overtaken(pipeline):
    admin, topic = pipeline.brokers.admin, pipeline.get_topic_name()
    admin.create_topics([NewTopic(topic, 1, config={"max.message.bytes": "2000"})])[topic].result()
    pipeline.emit("a", 0, padding=random.Random(0).randbytes(5000).hex())
    pipeline.emit("a", 1)
    relay = pipeline.spawn(TAILBOX, "relay")
    wait_until(lambda: fetch_value(pipeline.outbox, "SELECT failures FROM tailbox.publisher") >= 2 or relay.poll())
    assert relay.poll() is None and pipeline.count_records() == 0
    larger_limit = ConfigEntry("max.message.bytes", "2000000", incremental_operation=AlterConfigOpType.SET)
    (future,) = admin.incremental_alter_configs(
        [ConfigResource("topic", topic, incremental_configs=[larger_limit])]
    ).values()
    future.result()
    pipeline.wait_for_records(2)
    assert [json.loads(record.value())["n"] for record in pipeline.read_records()] == [0, 1]


def test_a_blue_green_move_without_the_sequence_stops_the_relay_until_recover(pipeline, stack, tmp_path_factory):
    blue = pipeline
    with closing(PipelineFixture(stack, tmp_path_factory.mktemp("green"))) as green:
        green.values |= {name: blue.values[name] for name in ("TAILBOX_NAME", "TAILBOX_TOPIC_PREFIX")}
        green.outbox.execute("DELETE FROM tailbox.publisher")
        blue.outbox.execute("CREATE PUBLICATION move FOR TABLE tailbox.outbox, tailbox.commits, tailbox.publisher")
        blue.outbox.execute("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", (green.name,))
        green.outbox.execute(
            t"CREATE SUBSCRIPTION {green.name:i} CONNECTION {blue.url:l} PUBLICATION move WITH (create_slot = false)"
        )
        try:
            for n in range(10):
                blue.emit("a", n)
            blue.relay_once()
            blue.emit("a", 10)
            wait_until(lambda: fetch_value(green.outbox, "SELECT count(*) FROM tailbox.commits") == 11)
            wait_until(
                lambda: fetch_column(green.outbox, "SELECT published_stamp > 0 FROM tailbox.publisher") == [True]
            )
        finally:
            green.outbox.execute(t"DROP SUBSCRIPTION {green.name:i}")
        green.emit_steps(2, aggregates=1, first=11)
        with pytest.raises(tailbox.GapError, match="outbox_seq"):
            green.relay_once()
        assert get_problems(green.run_cli_json("health", expect=2))["relay", "gap"]["fix"] == "tailbox recover"
        assert green.run_cli_json("prune", "--older-than", "0", "--yes")["deleted"]["outbox"] == 0
        green.run_cli("recover")
        green.relay_once()
        green.consume()
        green.assert_once_and_in_order(13)
