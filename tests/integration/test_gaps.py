"""Records that a consumer has not read and that Kafka no longer offers in order."""

import pytest
from confluent_kafka.admin import NewPartitions

import tailbox
from lab.servers import wait_until
from support import fetch_value, insert_applied_row
from tailbox.consumer.kafka_reader import KafkaReader


def add_partitions(pipeline, partitions):
    pipeline.brokers.admin.create_partitions([NewPartitions(pipeline.get_topic_name(), partitions)])[
        pipeline.get_topic_name()
    ].result()
    wait_until(lambda: len(pipeline.get_watermarks()) == partitions)


def delete_topic(pipeline):
    pipeline.brokers.admin.delete_topics([pipeline.get_topic_name()])[pipeline.get_topic_name()].result()
    wait_until(lambda: not pipeline.brokers.describe_topics([pipeline.get_topic_name()]))


GAPS = {
    "expired": (
        lambda pipeline: pipeline.expire_records(
            {n: high - 1 for n, (_, high) in enumerate(pipeline.get_watermarks())}
        ),
        "were deleted before",
    ),
    "recreated": (delete_topic, "recreated"),
    "grown": (lambda pipeline: add_partitions(pipeline, 6), "grew from 2 to 6"),
}


@pytest.mark.parametrize("kind", GAPS)
def test_it_stops_at_a_gap_and_recover_repairs_it_in_order(pipeline, kind):
    create_gap, message = GAPS[kind]
    pipeline.emit_steps(20, aggregates=20)
    pipeline.relay_once()
    pipeline.consume()
    pipeline.emit_steps(60, aggregates=20, first=20)
    pipeline.relay_once()
    create_gap(pipeline)
    pipeline.emit_steps(20, aggregates=20, first=80)
    pipeline.relay_once()
    error = pipeline.consume(expect=1).stderr
    assert message in error and "tailbox recover --consumer steps" in error and len(pipeline.fetch_applied()) == 20
    assert message in pipeline.wait_for_finding("consumer", "gap")["found"]
    assert bool(pipeline.run_cli_json("audit")["consumers"][0]["counts"]["missing"]) == (kind != "grown")
    assert (
        "Would queue 80" in pipeline.run_cli("recover", "--consumer", "steps", "--dry-run").stdout
        and not pipeline.fetch_parked()
    )
    repair = pipeline.run_cli("recover", "--consumer", "steps").stdout
    assert "Queued 80" in repair and message in repair  # the dry run left the gap as it was
    assert "Queued 0" in pipeline.run_cli("recover", "--consumer", "steps").stdout
    pipeline.emit_steps(20, aggregates=20, first=100)
    pipeline.relay_once()
    pipeline.consume()
    pipeline.assert_once_and_in_order(120)
    pipeline.run_cli("audit")


def test_partitions_added_after_draining_are_no_gap(pipeline):
    pipeline.emit_steps(40, aggregates=20)
    pipeline.relay_once()
    pipeline.consume()
    add_partitions(pipeline, 6)
    pipeline.emit_steps(40, aggregates=20, first=40)
    pipeline.start_consumer()
    wait_until(lambda: fetch_value(pipeline.sink, "SELECT count(*) FROM tailbox.positions") == 6)
    pipeline.relay_once()
    pipeline.wait_for_applied(80)
    pipeline.assert_once_and_in_order(80)


def test_records_that_the_client_skips_are_read_again(pipeline, monkeypatch):
    pipeline.emit_steps(600)
    pipeline.relay_once()
    enqueue, skipped = KafkaReader._enqueue, []

    def skip_once(reader, messages):
        if reader.is_positioned and len(messages) > 10 and not skipped:
            skipped.append(messages.pop(5))
        enqueue(reader, messages)

    monkeypatch.setattr(KafkaReader, "_enqueue", skip_once)
    consumer = tailbox.Consumer("steps", aggregates=["order"])
    consumer.on("Step")(insert_applied_row)
    consumer.run(until_idle=True, settings=pipeline.settings)
    assert skipped
    pipeline.assert_once_and_in_order(600)
