import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import confluent_kafka
import psutil
import pytest

import tailbox
from lab.pipeline import TAILBOX
from lab.servers import wait_until
from support import fetch_value, write_in_background
from triage import create_session, run_command, run_json, start_console

NOW = ("--older-than", "0", "--yes")


def get_outcome_counts(report):
    return {outcome: count for outcome, count in report["consumers"][0]["counts"].items() if count}


def count_rows(connection, table):
    return fetch_value(connection, f"SELECT count(*) FROM tailbox.{table}")


def test_audit_accounts_for_every_outcome(pipeline):
    with pipeline.outbox.transaction():
        applied = tailbox.emit(pipeline.outbox, "order", "a", "Step", {"n": 0}, version=2)
        tailbox.emit(pipeline.outbox, "order", "a", "Step", {"n": 1}, version=1)
        tailbox.emit(pipeline.outbox, "order", "a", "Other", {})
        tailbox.emit(pipeline.outbox, "invoice", "i", "Other", {})
    discarded, _ = pipeline.emit("b", 2, do="fail"), pipeline.emit("c", 3, do="fail")
    pipeline.relay_once()
    assert "No consumer" in pipeline.run_cli("audit", expect=3).stdout
    pipeline.consume(versions="skip_stale", max_attempts=1)
    run_command(pipeline, "parked", "discard", str(discarded), "--yes")
    pipeline.emit("d", 4)
    pipeline.relay_once()
    pipeline.emit("d", 5)
    report = pipeline.run_cli_json("audit", expect=1)
    assert get_outcome_counts(report) == {
        "applied": 1,
        "stale": 1,
        "ignored": 1,
        "discarded": 1,
        "parked": 1,
        "in_flight": 2,
    }
    assert (report["events"], report["unsubscribed"]) == (8, 1)

    (message,) = (m for m in pipeline.read_records() if dict(m.headers())["id"].decode() == str(applied))
    followed = pipeline.run_cli("audit", "--event", str(applied)).stdout
    assert f"partition {message.partition()} offset {message.offset()}" in followed and "steps: applied" in followed
    traces = run_json(pipeline, "audit", "--aggregate", "order/d")["followed"]
    assert [(len(trace["records"]), trace["outcomes"]) for trace in traces] == [
        (n, {"steps": "in_flight"}) for n in (1, 0)
    ]
    assert "no event" in pipeline.run_cli("audit", "--event", str(uuid.uuid4()), expect=3).stdout

    pipeline.sink.execute("DELETE FROM tailbox.processed_events WHERE event_id = %s", (applied,))
    assert pipeline.run_cli_json("audit", expect=2)["consumers"][0]["missing_examples"] == [str(applied)]
    elsewhere = pipeline.consumer_url + "_absent"
    report = pipeline.run_cli_json(
        "audit", "--aggregate", "b", expect=3, TAILBOX_CONSUMER_DATABASE_URL_BILLING=elsewhere
    )
    assert "TAILBOX_CONSUMER_DATABASE_URL_BILLING" in report["not_checked"][0] and get_outcome_counts(report) == {
        "discarded": 1
    }


def test_audit_raises_no_false_alarm_beside_traffic_and_prunes(pipeline):
    pipeline.register()
    pipeline.start_consumer()
    with write_in_background(pipeline) as written, ThreadPoolExecutor(1) as pool:
        pipeline.wait_for_applied(50)
        for _ in range(3):
            pruning = pool.submit(pipeline.run_cli_json, "prune", *NOW, expect=0)
            assert get_outcome_counts(pipeline.run_cli_json("audit", expect=0)).keys() <= {"applied", "in_flight"}
            pruning.result()
    pipeline.wait_for_applied(len(written))
    pipeline.assert_once_and_in_order(len(written))
    assert pipeline.count_records() == len(written) and not pipeline.fetch_parked()


def test_three_prunes_at_once_beside_traffic(pipeline):
    pipeline.outbox.execute(
        "INSERT INTO tailbox.outbox (aggregatetype, aggregateid, type, payload, created_at) "
        "SELECT 'old', n, 'T', '{}', now() - interval '40 days' FROM generate_series(1, 100000) n"
    )
    pipeline.outbox.execute("UPDATE tailbox.commits SET stamped_at = now() - interval '40 days'")
    pipeline.outbox.execute(
        "INSERT INTO tailbox.requests VALUES ('old', '', '1', now() - interval '40 days'), ('new', '', '1', now())"
    )
    pipeline.sink.execute(
        "INSERT INTO tailbox.processed_events (consumer, event_id, processed_at) "
        "SELECT 'steps', gen_random_uuid(), now() - interval '41 days' FROM generate_series(1, 400000)"
    )
    pipeline.sink.execute(
        "INSERT INTO tailbox.effects (key, consumer, name, event_id, aggregate_type, aggregate_id, "
        "payload, state, confirmed_at) "
        "SELECT gen_random_uuid(), 'steps', 'x', gen_random_uuid(), 'order', '1', '{}', state, at "
        "FROM (VALUES ('confirmed', now() - interval '41 days'), ('sent', NULL)) v(state, at)"
    )
    pipeline.spawn(TAILBOX, "relay")
    pipeline.emit_steps(10)
    pipeline.start_consumer()
    pipeline.wait_for_applied(10)
    with write_in_background(pipeline, first=10) as written, ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: pipeline.run_cli_json("prune", "--yes", expect=0)["deleted"], range(3)))
    totals = {table: sum(result[table] for result in results) for table in results[0]}
    assert (totals["outbox"], totals["processed_events"], totals["requests"], totals["effects"]) == (
        100_000,
        400_000,
        1,
        1,
    )
    pipeline.wait_for_applied(10 + len(written))
    assert (
        count_rows(pipeline.outbox, "outbox")
        == count_rows(pipeline.sink, "processed_events")
        == pipeline.count_records()
        == 10 + len(written)
    )
    assert pipeline.count_records("old") == 100_000


def test_prune_keeps_what_is_unpublished_or_unread_and_never_lets_a_repeat_through(pipeline):
    pipeline.values["TAILBOX_PARTITIONS"] = "1"
    pipeline.consume()
    pipeline.emit_steps(10)
    assert "with its unit" in pipeline.run_cli("prune", "--older-than", "14", "--yes", expect=1).stderr
    assert "not known to be published" in run_command(pipeline, "prune", *NOW).stdout
    pipeline.relay_once()
    assert (
        "consumer steps has not read" in run_command(pipeline, "prune", *NOW).stdout
        and count_rows(pipeline.outbox, "outbox") == 10
    )
    pipeline.consume()
    assert run_json(pipeline, "prune", *NOW)["deleted"] == {
        "outbox": 10,
        "commits": 1,
        "requests": 0,
        "processed_events": 10,
        "effects": 0,
        "parked_events": 0,
        "aggregate_versions": 0,
        "operator_actions": 0,
    }
    pipeline.produce(*((m.key(), m.value(), m.headers()) for m in pipeline.read_records()[:1]))
    pipeline.consume()
    pipeline.assert_once_and_in_order(10)
    assert "may have been applied already" in pipeline.fetch_parked()[0][1]


def test_recover_says_exactly_what_is_beyond_repair(pipeline):
    pipeline.values["TAILBOX_PARTITIONS"] = "1"
    pipeline.emit("a", 0)
    pipeline.relay_once()
    pipeline.consume()
    pipeline.emit("a", 1)
    pipeline.relay_once()
    run_command(pipeline, "retire", "steps", "--yes")
    assert run_json(pipeline, "prune", *NOW)["deleted"]["outbox"] == 2
    pipeline.emit("a", 2)
    pipeline.relay_once()
    pipeline.expire_records({0: 3})
    pipeline.consume(expect=1)
    refusal = pipeline.run_cli("recover", "--consumer", "steps", expect=1).stderr
    assert "were pruned from the outbox" in refusal and "Nothing was changed" in refusal
    assert "Beyond repair" in pipeline.run_cli("recover", "--consumer", "steps", "--yes", expect=1).stdout
    pipeline.consume()
    assert pipeline.fetch_applied() == [0, 2]


def test_a_consumers_database_can_be_pruned_alone(pipeline):
    pipeline.emit_steps(10)
    pipeline.relay_once()
    pipeline.consume()
    assert pipeline.run_cli_json("prune", *NOW, TAILBOX_DATABASE_URL="")["deleted"]["processed_events"] == 10
    assert count_rows(pipeline.outbox, "outbox") == 10


def test_prune_refuses_when_a_group_belongs_to_no_known_consumer(pipeline):
    pipeline.emit_steps(3)
    pipeline.relay_once()
    pipeline.consume()
    group = f"{pipeline.settings.topic_prefix}.steps"
    assert group in pipeline.run_cli("prune", *NOW, expect=1, TAILBOX_CONSUMER_DATABASE_URL="").stderr
    assert count_rows(pipeline.outbox, "outbox") == 3
    result = pipeline.run_cli_json("prune", *NOW, "--ignore-group", group, TAILBOX_CONSUMER_DATABASE_URL="")
    assert result["deleted"]["outbox"] == 3


def test_unlimited_retention_keeps_every_event_and_id(pipeline):
    pipeline.emit_steps(3)
    pipeline.relay_once()
    pipeline.consume()
    pipeline.outbox.execute("UPDATE tailbox.commits SET stamped_at = now() - interval '50 years'")
    result = pipeline.run_cli_json("prune", "--yes", "--ids-older-than", "0", TAILBOX_RETENTION="unlimited")
    assert not any(result["deleted"].values())


@pytest.mark.slow
def test_audit_stays_under_250_mb_with_large_payloads_that_compress_well(pipeline):
    pipeline.consume()
    pipeline.emit("a", 0)
    pipeline.relay_once()
    payload = b'"' + b"x" * 999_000 + b'"'
    producer = pipeline.brokers.create_client(confluent_kafka.Producer, {"compression.type": "lz4", "linger.ms": 0})
    for index in range(3600):
        producer.produce(pipeline.get_topic_name(), payload, str(index), headers={"id": str(uuid.uuid4())})
        if index % 100 == 99:
            assert producer.flush(60) == 0
    audit, peak_bytes = pipeline.spawn(TAILBOX, "audit"), 0
    with suppress(psutil.NoSuchProcess):
        while audit.poll() is None:
            peak_bytes = max(peak_bytes, psutil.Process(audit.pid).memory_info().rss)
            time.sleep(0.01)
    assert audit.wait() == 0
    assert peak_bytes < 250 * 10**6


def test_events_before_a_consumers_start_are_counted_apart(pipeline):
    pipeline.emit_steps(3)
    pipeline.relay_once()
    pipeline.consume(start="latest")
    pipeline.emit("a", 3)
    pipeline.relay_once()
    pipeline.consume(start="latest")
    assert get_outcome_counts(pipeline.run_cli_json("audit", expect=0)) == {"before_start": 3, "applied": 1}


def test_a_pending_replay_shows_its_progress_and_nothing_is_missing_or_pruned(pipeline):
    pipeline.emit_steps(3)
    pipeline.relay_once()
    pipeline.consume()
    replay = pipeline.spawn(TAILBOX, "replay", "steps", "--yes")
    backfill = wait_until(lambda: run_json(pipeline, "health")["consumers"][0]["backfill"], interval_seconds=0.5)
    replay.kill()
    assert (backfill["kind"], backfill["done"]) == ("replay", 0)
    assert get_outcome_counts(run_json(pipeline, "audit")) == {"in_flight": 3}
    assert not any(run_json(pipeline, "prune", *NOW)["deleted"].values())
    url = start_console(pipeline).replace("/?", "/consumers?")
    wait_until(lambda: "<progress" in create_session().get(url).text)
