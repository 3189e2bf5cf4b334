"""Consumer processes against the real broker."""

import json
import signal
import uuid
from contextlib import ExitStack, closing

import pytest
import requests
from confluent_kafka import ConsumerGroupTopicPartitions
from prometheus_client.parser import text_string_to_metric_families

from lab import databases
from lab.pipeline import TAILBOX
from lab.proxy import Proxy
from lab.servers import wait_until
from support import PipelineFixture, fetch_column, fetch_value
from tailbox.codec.records import ROW_AS_RECORD, build_record, parse_records
from tailbox.storage import parked_events
from tailbox.storage.consumer_connection import ConsumerConnection
from tailbox_cli.stack.state import find_free_port


def stop_process(process):
    process.terminate()
    assert process.wait(60) == 0


def describe_group(pipeline):
    name = f"{pipeline.settings.topic_prefix}.steps"
    return pipeline.brokers.admin.describe_consumer_groups([name])[name].result()


def wait_for_members(pipeline, count):
    def has_stable_members():
        members = describe_group(pipeline).members
        return len(members) == count and all(member.assignment.topic_partitions for member in members)

    wait_until(has_stable_members, interval_seconds=0.2)


def test_it_starts_before_its_topic_and_leaves_the_group_on_sigterm(pipeline):
    consumer = pipeline.start_consumer("--log-json")
    wait_until(lambda: "Waiting for topic" in pipeline.read_log(consumer))
    pipeline.emit_steps(50)
    pipeline.relay_once()
    pipeline.wait_for_applied(50)
    stop_process(consumer)
    pipeline.assert_once_and_in_order(50)
    assert not describe_group(pipeline).members
    request = ConsumerGroupTopicPartitions(f"{pipeline.settings.topic_prefix}.steps")
    (mirror,) = pipeline.brokers.admin.list_consumer_group_offsets([request]).values()
    assert sum(p.offset for p in mirror.result().topic_partitions) == 50
    assert "50 applied" in json.loads(pipeline.read_log(consumer).splitlines()[-1])["message"]


def test_sigterm_in_a_handler_finishes_its_event(pipeline):
    pipeline.emit("a", 0, do="wait")
    pipeline.relay_once()
    consumer = pipeline.start_consumer()
    wait_until(pipeline.get_flag_path("waiting").exists)
    consumer.terminate()
    pipeline.get_flag_path("go").touch()
    assert consumer.wait(30) == 0
    assert pipeline.fetch_applied() == [0]


@pytest.mark.parametrize("fault", ["die_once", "die_after_commit"])
def test_sigkill_around_the_commit_loses_and_doubles_nothing(pipeline, fault):
    pipeline.emit_steps(30)
    pipeline.emit(0, 30, do=fault)
    pipeline.relay_once()
    pipeline.consume(expect=-signal.SIGKILL)
    assert (30 in pipeline.fetch_applied()) == (fault == "die_after_commit")
    pipeline.consume()
    pipeline.assert_once_and_in_order(31)


def test_an_event_that_kills_the_process_is_parked(pipeline):
    for n in range(7):
        pipeline.emit("bad" if n in (3, 5) else f"good{n}", n, **({"do": "die"} if n == 3 else {}))
    pipeline.relay_once()
    # Static membership, so that each restart need not wait for the dead member's session to end.
    options = {"expect": None, "kafka": {"group.instance.id": "only"}}
    exits = []
    while not exits or exits[-1]:
        exits.append(pipeline.consume(**options).returncode)
        assert len(exits) <= 7
    assert sorted(pipeline.fetch_applied()) == [0, 1, 2, 4, 6]
    assert "the process died" in pipeline.fetch_parked()[0][1]
    # It is caught just as well when it comes from the parked table.
    pipeline.run_cli("parked", "retry", "--all")
    pipeline.sink.execute("UPDATE tailbox.blocked_aggregates SET crash_count = 5")
    assert [pipeline.consume(**options).returncode for _ in range(2)] == [-signal.SIGKILL, 0]
    pipeline.get_flag_path("fixed").touch()
    pipeline.run_cli("parked", "retry", "--all")
    pipeline.consume(**options)
    pipeline.assert_once_and_in_order(7)


def test_a_handler_that_cannot_be_interrupted_ends_the_process(pipeline):
    pipeline.emit("a", 0, do="hang_in_c")
    pipeline.relay_once()
    assert "cannot be interrupted" in pipeline.consume(expect=70, handler_timeout=0.5).stderr


def test_parked_events_keep_their_order_and_can_be_managed_while_it_runs(pipeline):
    first, _, _ = pipeline.emit("A", 0, do="fail"), pipeline.emit("A", 1), pipeline.emit("B", 2)
    bad_id, _ = pipeline.emit("C\x1b[31m", 3, do="fail"), pipeline.emit("C\x1b[31m", 4)
    pipeline.relay_once()
    pipeline.start_consumer(max_attempts=3, retry_seconds=[0.01, 0.05])
    wait_until(lambda: sorted(attempts for attempts, _ in pipeline.fetch_parked()) == [0, 0, 3, 3])
    assert pipeline.fetch_applied() == [2]
    assert [row["state"] for row in pipeline.run_cli_json("parked", "list", "--aggregate", "A")] == ["stuck", "behind"]
    listing = pipeline.run_cli("parked", "list").stdout
    assert "ValueError: boom" in listing and "\x1b" not in listing
    assert '"do": "fail"' in pipeline.run_cli("parked", "show", str(first)).stdout
    assert "--yes" in pipeline.run_cli("parked", "discard", str(bad_id), expect=1).stderr
    assert "No parked event" in pipeline.run_cli("parked", "retry", str(uuid.uuid4()), expect=1).stderr
    pipeline.run_cli("parked", "discard", str(bad_id), "--yes")
    pipeline.wait_for_applied(2)
    pipeline.get_flag_path("fixed").touch()
    pipeline.produce(*((m.key(), m.value(), m.headers()) for m in pipeline.read_records()))  # every event again
    for _ in range(2):
        pipeline.run_cli("parked", "retry", "--all")
    pipeline.wait_for_applied(4)
    wait_until(lambda: fetch_value(pipeline.sink, "SELECT sum(next_offset) FROM tailbox.positions") == 10)
    assert pipeline.fetch_applied() == [2, 4, 0, 1] and not pipeline.fetch_parked()


def test_records_that_are_not_events_are_parked_with_their_bytes(pipeline):
    pipeline.emit("first", 0)
    pipeline.relay_once()

    def headers(**more):
        return list(({"id": str(uuid.uuid4()), "type": "Step"} | more).items())

    junk = [
        (b"k1", b"\xff\x00", headers()),
        (b"k2", None, headers()),
        (b"k3", b"{}", None),
        (b"k4", b"{}", headers(id='x","y')),
        (b"k5", b"{}", headers(type=None)),
        (b"k6", b"{}", headers(version="9" * 30)),
        (b"k7", b"{}", headers(created_at="0001-01-01T00:00:00+23:00")),
        (b"k8", b"[" * 400_000, headers()),
        (b"k9", b"{}", [(b"\xff", b"x")]),
        (None, b"{}", headers()),
        (b"\xff\x00" + uuid.uuid4().bytes * 3000, b"{}", headers()),
    ]
    pipeline.produce(*junk, (b"last", b'{"n": 1}', headers()), **{"transactional.id": pipeline.name})
    pipeline.consume(max_attempts=1)
    assert sorted(pipeline.fetch_applied()) == [0, 1]
    stored = pipeline.sink.execute("SELECT key, value FROM tailbox.parked_events WHERE error IS NOT NULL").fetchall()
    assert set(stored) == {(key, body) for key, body, _ in junk}
    nameless = next(row["id"] for row in pipeline.run_cli_json("parked", "list") if row["aggregate_id"] == "k3")
    assert "id header is missing" in pipeline.run_cli("parked", "show", nameless).stdout
    assert "Discarded 11" in pipeline.run_cli("parked", "discard", "--all", "--yes").stdout


def test_an_outage_uses_up_no_attempts_and_it_catches_up_by_itself(pipeline):
    pipeline.emit_steps(5000, aggregates=2500)
    pipeline.relay_once()
    pipeline.get_flag_path("outage").touch()
    pipeline.start_consumer(max_attempts=2, retry_seconds=[0.05, 0.1])
    wait_until(lambda: fetch_column(pipeline.sink, "SELECT probe_count > 5 FROM tailbox.circuits") == [True])
    assert {attempts for attempts, _ in pipeline.fetch_parked()} == {0}
    pipeline.get_flag_path("outage").unlink()
    pipeline.wait_for_applied(5000)
    pipeline.assert_once_and_in_order(5000)


def test_several_processes_share_rows_through_rebalances_and_kills(pipeline):
    pipeline.values["TAILBOX_PARTITIONS"] = "6"
    pipeline.sink.execute("CREATE TABLE counters AS SELECT id, 0 AS total FROM generate_series(0, 19) id")
    consumers, sent = [pipeline.start_consumer() for _ in range(3)], 0

    def write():
        nonlocal sent
        with pipeline.outbox.transaction():
            pipeline.outbox.execute(
                "INSERT INTO tailbox.outbox (aggregatetype, aggregateid, type, payload) "
                "SELECT 'order', n %% 97, 'Step', jsonb_build_object('n', n, 'do', 'count', 'row', n %% 20) "
                "FROM generate_series(%s::int, %s) n",
                (sent, sent + 1999),
            )
        sent += pipeline.relay_once()

    write()
    wait_for_members(pipeline, 3)
    for action in (consumers[0].kill, pipeline.start_consumer, consumers[1].terminate):
        write()
        action()
    write()
    pipeline.wait_for_applied(sent)
    pipeline.assert_once_and_in_order(sent)
    assert fetch_column(pipeline.sink, "SELECT DISTINCT total FROM counters") == [sent // 20]
    assert not pipeline.fetch_parked()


def test_a_frozen_owner_loses_its_partition_and_cannot_commit(pipeline):
    pipeline.emit("a", 0, do="wait")
    pipeline.emit("a", 1)
    pipeline.relay_once()
    frozen = pipeline.start_consumer(handler_timeout=2)
    wait_until(pipeline.get_flag_path("waiting").exists, interval_seconds=0.01)
    frozen.send_signal(signal.SIGSTOP)
    pipeline.start_consumer(handler_timeout=2)
    pipeline.wait_for_applied(2)
    pipeline.get_flag_path("go").touch()
    frozen.send_signal(signal.SIGCONT)
    wait_until(lambda: "Retrying" in pipeline.read_log(frozen))
    stop_process(frozen)
    assert pipeline.fetch_applied() == [0, 1] and not pipeline.fetch_parked()


def test_a_handler_slower_than_the_poll_interval_takes_effect_once(pipeline):
    pipeline.emit("a", 0, do="wait")
    pipeline.relay_once()
    options = {"kafka": {"max.poll.interval.ms": 6000}}
    slow = pipeline.start_consumer(**options)
    wait_until(pipeline.get_flag_path("waiting").exists)
    other = pipeline.start_consumer(**options)
    wait_until(
        lambda: "Waiting for a lock" in pipeline.read_log(other) and len(describe_group(pipeline).members) == 1,
        interval_seconds=0.2,
    )
    pipeline.get_flag_path("go").touch()
    pipeline.emit("a", 1)
    pipeline.relay_once()
    pipeline.wait_for_applied(2)
    assert pipeline.fetch_applied() == [0, 1] and slow.poll() is None and other.poll() is None


@pytest.mark.parametrize("fault", ["cut", "hang"])
def test_a_broken_link_is_no_events_fault(pipeline, stack, fault):
    pipeline.emit("a", 0, do="wait")
    pipeline.relay_once()
    with Proxy(stack.state.ports["postgres"]) as proxy:
        through = {"TAILBOX_CONSUMER_DATABASE_URL": databases.replace_port(pipeline.consumer_url, proxy.port)}
        consumer = pipeline.start_consumer(environment=through, handler_timeout=2)
        wait_until(pipeline.get_flag_path("waiting").exists, interval_seconds=0.01)
        getattr(proxy, fault)()
        pipeline.get_flag_path("go").touch()
        pipeline.wait_for_applied(1)
        stop_process(consumer)
    assert pipeline.fetch_applied() == [0] and "Parked" not in pipeline.read_log(consumer)


def test_a_node_that_turns_read_only_is_left_for_the_writable_one(stack, tmp_path):
    with ExitStack() as cleanup:
        old, new = (cleanup.enter_context(closing(databases.Database(tmp_path, stack.state))) for _ in range(2))
        old.start()
        pipeline = cleanup.enter_context(closing(PipelineFixture.create_on_server(stack, old.port, tmp_path)))
        pipeline.emit_steps(20)
        pipeline.relay_once()
        pipeline.emit(0, 20)
        new.start_as_standby(old.port, sync_slots=False)
        new.promote()
        both = pipeline.consumer_url.replace(f":{old.port}/", f":{old.port},127.0.0.1:{new.port}/")
        consumer = pipeline.start_consumer(environment={"TAILBOX_CONSUMER_DATABASE_URL": both}, max_attempts=1)
        pipeline.wait_for_applied(20)
        pipeline.sink.execute("ALTER SYSTEM SET default_transaction_read_only = on")
        pipeline.sink.execute("SELECT pg_reload_conf()")
        pipeline.values |= {
            name: databases.replace_port(url, new.port)
            for name, url in pipeline.values.items()
            if name.endswith("DATABASE_URL")
        }
        pipeline.stack.state.ports["postgres"] = new.port
        pipeline.relay_once()
        pipeline.wait_for_applied(21)
        pipeline.assert_once_and_in_order(21)
        assert "read-only" in pipeline.read_log(consumer) and "Parked" not in pipeline.read_log(consumer)


@pytest.mark.parametrize(
    "restore",
    [
        "UPDATE tailbox.positions SET next_offset = 0",
        "TRUNCATE tailbox.positions, tailbox.subscriptions, tailbox.consumers",
    ],
    ids=["earlier", "before its first start"],
)
def test_a_restored_database_rewinds_its_consumer(pipeline, restore):
    pipeline.emit_steps(20)
    pipeline.relay_once()
    pipeline.start_consumer()
    pipeline.wait_for_applied(20)
    pipeline.sink.execute(f"{restore}; TRUNCATE applied, tailbox.processed_events")
    pipeline.wait_for_applied(20)
    pipeline.assert_once_and_in_order(20)


@pytest.mark.skipif(not databases.PGBOUNCER, reason="PgBouncer is not installed")
def test_consumers_and_the_relay_work_through_a_transaction_pooler(pipeline, tmp_path):
    with databases.start_pooler(tmp_path, pipeline.url) as port:
        direct = dict(pipeline.values)
        pooled = {
            name: databases.replace_port(direct[name], port)
            for name in direct
            if name.endswith("DATABASE_URL") and "CONNECTOR" not in name
        }
        pipeline.spawn(TAILBOX, "relay", **pooled)
        consumers = [pipeline.start_consumer(environment=pooled, retry_seconds=[0.05, 0.1]) for _ in range(2)]
        for n in range(100):
            pipeline.emit(n % 10, n, **({"do": "fail"} if n == 50 else {}))
        wait_until(pipeline.fetch_parked)
        pipeline.get_flag_path("fixed").touch()
        pipeline.wait_for_applied(100)
        pipeline.run_cli("health", **pooled)
        report = pipeline.run_cli_json("doctor", TAILBOX_CONNECTOR_DATABASE_URL=pooled["TAILBOX_DATABASE_URL"])
        for consumer in consumers:
            stop_process(consumer)
    pipeline.assert_once_and_in_order(100)
    assert any(f["check"] == "pooler" and f["level"] == "critical" for f in report["findings"])


def test_probes_and_metrics(pipeline):
    port = find_free_port()
    pipeline.emit_steps(20)
    pipeline.emit("bad", 20, do="fail")
    pipeline.relay_once()
    pipeline.start_consumer("--listen", str(port), retry_seconds=[0.01, 0.02], max_attempts=3)
    pipeline.wait_for_applied(20)

    def samples():
        families = text_string_to_metric_families(requests.get(f"http://127.0.0.1:{port}/metrics").text)
        return {(s.name, s.labels.get("outcome")): s.value for family in families for s in family.samples}

    wait_until(lambda: samples()["tailbox_parked", None] == 1 and samples()["tailbox_retries_total", None] == 2)
    seen = samples()
    assert seen["tailbox_events_total", "applied"] == seen["tailbox_effect_latency_seconds_count", None] == 20
    assert seen["tailbox_events_total", "parked"] == 1 and seen["tailbox_partition_lag", None] == 0
    assert [requests.get(f"http://127.0.0.1:{port}/{p}").status_code for p in ("livez", "readyz", "x")] == [
        200,
        200,
        404,
    ]
    pipeline.outbox.execute(t"ALTER DATABASE {pipeline.name + '_consumer':i} ALLOW_CONNECTIONS false")
    pipeline.sink.execute(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
        "WHERE datname = current_database() AND application_name <> 'lab'"
    )
    wait_until(lambda: requests.get(f"http://127.0.0.1:{port}/readyz").status_code == 503)
    assert requests.get(f"http://127.0.0.1:{port}/livez").ok


def test_crashes_that_were_no_events_fault_do_not_slow_the_parked_to_one_at_a_time(pipeline):
    pipeline.emit_steps(50, aggregates=1)
    pipeline.relay_once()
    pipeline.sink.execute("ALTER TABLE applied ADD batch xid8 DEFAULT pg_current_xact_id()")
    pipeline.get_flag_path("outage").touch()
    pipeline.consume(max_attempts=1)
    pipeline.get_flag_path("outage").unlink()
    pipeline.sink.execute(
        "UPDATE tailbox.blocked_aggregates SET crash_count = 2, retry_at = now() WHERE aggregate = '0'"
    )
    pipeline.consume()
    assert pipeline.sink.execute("SELECT count(*), count(DISTINCT batch) FROM applied").fetchone() == (50, 1)


def test_a_sudden_flood_of_parked_events_is_worked_off_by_index(pipeline):
    pipeline.emit("first", 0, do="fail")
    pipeline.relay_once()
    pipeline.consume(max_attempts=1)
    pipeline.run_cli("parked", "discard", "--all", "--yes")
    pipeline.sink.execute("ALTER TABLE tailbox.parked_events SET (autovacuum_enabled = off); ANALYZE")
    pipeline.emit_steps(20_000, aggregates=2000)
    rows = pipeline.outbox.execute(f"SELECT {ROW_AS_RECORD} FROM tailbox.outbox o ORDER BY seq OFFSET 1")
    records = parse_records([build_record(pipeline.settings.topic_prefix, row) for row in rows])
    parked_events.park_records(ConsumerConnection(pipeline.sink, "steps"), records)
    pipeline.consume()
    pipeline.assert_once_and_in_order(20_000)
    read = """
        SELECT seq_tup_read + idx_tup_fetch, n_tup_del FROM pg_stat_user_tables WHERE relname = 'parked_events'
    """
    wait_until(lambda: pipeline.sink.execute(read).fetchone()[1] > 20_000)
    assert fetch_value(pipeline.sink, read) < 50 * 20_000


@pytest.mark.parametrize(("isolate_until_offset", "max_batch_size"), [(0, 50), (1000, 1)])
def test_isolation_after_crashes_is_limited_to_its_partition(pipeline, isolate_until_offset, max_batch_size):
    pipeline.emit_steps(20, aggregates=20)
    pipeline.relay_once()
    pipeline.consume()
    pipeline.emit_steps(200, aggregates=20, first=20)
    pipeline.relay_once()
    pipeline.sink.execute("ALTER TABLE applied ADD batch xid8 DEFAULT pg_current_xact_id()")
    pipeline.sink.execute(t"""
        UPDATE tailbox.positions SET crash_count = 2, isolate_until_offset = {isolate_until_offset} WHERE partition = 1
    """)
    pipeline.consume()
    pipeline.assert_once_and_in_order(220)
    partitions = {record.key().decode(): record.partition() for record in pipeline.read_records()}
    batches = {0: [], 1: []}
    for aggregate, batch in pipeline.sink.execute("SELECT aggregate, batch::text FROM applied WHERE n >= 20"):
        batches[partitions[aggregate]].append(batch)
    assert len(set(batches[0])) < len(batches[0]) / 10
    assert max(map(batches[1].count, batches[1])) == max_batch_size
