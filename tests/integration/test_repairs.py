"""Gaps are noticed and stored, and no repair reorders."""

import pytest
from confluent_kafka import KafkaError, Message
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource, ResourceType

from history_support import (
    count_outcomes,
    expire_all_records,
    fetch_late,
    forget_event,
    make_consumer,
    publish,
    recover,
    run_until_idle,
    stage_replay,
)
from lab.brokers import lose_log_tail
from lab.servers import wait_until
from support import fetch_column, fetch_value
from tailbox.consumer.kafka_reader import KafkaReader
from tailbox.errors import GapError


def park_late_event(pipeline):
    """Event 0 is lost and then overtaken by event 1. Event 2 is lost too, and is the last of its aggregate."""
    event_ids = publish(pipeline, ("a", 0), ("a", 1), ("b", 2))
    run_until_idle(pipeline)
    forget_event(pipeline, event_ids[0], 0)
    forget_event(pipeline, event_ids[2], 2)
    assert recover(pipeline).counts.late_count == 1
    run_until_idle(pipeline)


def test_an_overtaken_event_is_late_and_neither_it_nor_its_repeat_blocks_or_runs(pipeline):
    park_late_event(pipeline)
    first = next(record for record in pipeline.read_records() if record.value() == b'{"n": 0}')
    pipeline.produce((first.key(), first.value(), first.headers()))
    publish(pipeline, ("a", 3))
    run_until_idle(pipeline)
    assert (pipeline.fetch_applied(), fetch_late(pipeline)) == ([1, 2, 3], [0])
    assert count_outcomes(pipeline) == {"applied": 3, "late": 1}


def test_only_a_retry_that_names_a_late_event_applies_it(pipeline):
    park_late_event(pipeline)
    pipeline.run_cli("parked", "retry", "--all")
    assert fetch_late(pipeline) == [0]
    pipeline.run_cli("parked", "retry", "--state", "late")
    run_until_idle(pipeline)
    assert (pipeline.fetch_applied(), pipeline.fetch_parked()) == ([1, 2, 0], [])


def test_a_replay_of_its_aggregate_applies_a_late_event_in_order(pipeline):
    park_late_event(pipeline)
    stage_replay(pipeline, aggregate="a")
    run_until_idle(pipeline)
    assert (pipeline.fetch_applied("a"), pipeline.fetch_parked()) == ([1, 0, 1], [])


def test_a_late_event_can_be_discarded(pipeline):
    park_late_event(pipeline)
    pipeline.run_cli("parked", "discard", "--state", "late", "--yes")
    assert count_outcomes(pipeline) == {"applied": 2, "discarded": 1}


def test_a_missing_event_goes_before_later_ones_that_are_only_parked(pipeline):
    (event_id,) = publish(pipeline, ("a", 0))
    pipeline.emit("a", 1, do="fail")
    publish(pipeline, ("a", 2))
    pipeline.consume(max_attempts=1)
    forget_event(pipeline, event_id, 0)
    recover(pipeline)
    run_until_idle(pipeline)
    assert (pipeline.fetch_applied(), pipeline.fetch_parked()) == ([0, 1, 2], [])


def test_an_event_that_kills_the_process_during_a_backfill_is_parked(pipeline):
    pipeline.emit("a", 0)
    pipeline.emit("b", 1, do="die")
    pipeline.emit("c", 2)
    for _ in range(4):
        pipeline.consume(expect=-9, start="outbox")
        pipeline.sink.execute("UPDATE tailbox.backfills SET lease_until = now()")
    pipeline.relay_once()
    pipeline.consume(start="outbox")
    assert (pipeline.fetch_applied(), len(pipeline.fetch_parked())) == ([0, 2], 1)


def test_skip_gap_continues_without_the_missing_events(pipeline):
    publish(pipeline, ("a", 0))
    run_until_idle(pipeline)
    publish(pipeline, ("a", 1))
    expire_all_records(pipeline)
    publish(pipeline, ("a", 2))
    with pytest.raises(GapError):
        run_until_idle(pipeline)
    pipeline.run_cli("recover", "--consumer", "steps", "--skip-gap", "--yes", TAILBOX_DATABASE_URL="")
    run_until_idle(pipeline)
    assert pipeline.fetch_applied() == [0, 2]


@pytest.mark.slow
@pytest.mark.native
@pytest.mark.parametrize("stops_before_reuse", [True, False])
def test_a_lost_log_tail_stays_a_gap_when_its_offsets_are_used_again(pipeline, stops_before_reuse):
    for first in (0, 50):
        pipeline.emit_steps(50, aggregates=1, first=first)
        pipeline.relay_once()
    run_until_idle(pipeline)
    partition = next(n for n, (_, high) in enumerate(pipeline.get_watermarks()) if high)
    assert lose_log_tail(pipeline, {partition: 50})[partition] == 50
    if stops_before_reuse:
        with pytest.raises(GapError, match="ends at offset 50"):
            run_until_idle(pipeline)
    pipeline.emit_steps(80, aggregates=1, first=100)
    pipeline.relay_once()
    with pytest.raises(GapError):
        run_until_idle(pipeline)
    pipeline.wait_for_finding("consumer", "gap")
    assert len(pipeline.fetch_applied()) == 100
    recover(pipeline)
    run_until_idle(pipeline)
    pipeline.assert_once_and_in_order(180)


def test_another_record_at_the_last_offset_read_is_a_stored_gap(pipeline):
    publish(pipeline, ("a", 0))
    run_until_idle(pipeline)
    pipeline.sink.execute("UPDATE tailbox.positions SET last_event_id = gen_random_uuid() WHERE next_offset = 1")
    publish(pipeline, ("a", 1))
    with pytest.raises(GapError, match="truncated"):
        run_until_idle(pipeline)
    pipeline.sink.execute("UPDATE tailbox.positions SET last_event_id = NULL")
    with pytest.raises(GapError, match="truncated"):
        run_until_idle(pipeline)
    recover(pipeline)
    run_until_idle(pipeline)
    assert pipeline.fetch_applied() == [0, 1]


def test_a_truncation_that_the_client_reports_is_a_stored_gap(pipeline, monkeypatch):
    """One broker cannot lose its tail to a running client without a restart, so the report is injected."""
    publish(pipeline, ("a", 0))
    enqueue = KafkaReader._enqueue
    error = KafkaError(KafkaError._AUTO_OFFSET_RESET, "Partition log truncation detected at offset 5 (leader epoch 1)")
    notice = Message(topic=pipeline.get_topic_name(), partition=0, error=error)
    monkeypatch.setattr(KafkaReader, "_enqueue", lambda reader, _: enqueue(reader, [notice]))
    with pytest.raises(GapError, match="truncated"):
        run_until_idle(pipeline)
    assert "truncated" in fetch_value(pipeline.sink, "SELECT gap FROM tailbox.subscriptions")


@pytest.mark.slow
def test_compaction_of_unread_events_is_a_gap(pipeline):
    publish(pipeline, ("a", 0))
    run_until_idle(pipeline)
    config = {"cleanup.policy": "compact", "segment.ms": "1", "min.cleanable.dirty.ratio": "0"}
    entries = [ConfigEntry(*item, incremental_operation=AlterConfigOpType.SET) for item in config.items()]
    resource = ConfigResource(ResourceType.TOPIC, pipeline.get_topic_name(), incremental_configs=entries)
    pipeline.brokers.admin.incremental_alter_configs([resource])[resource].result()
    for n in range(1, 13, 4):
        publish(pipeline, *(("a", n + step) for step in range(4)))
    wait_until(lambda: len(pipeline.read_records()) < 12, 90, interval_seconds=1)
    with pytest.raises(GapError, match="compacted"):
        run_until_idle(pipeline)
    recover(pipeline)
    run_until_idle(pipeline)
    pipeline.assert_once_and_in_order(13)


def test_a_record_without_a_type_does_not_block_the_events_that_follow_it(pipeline):
    publish(pipeline, ("b", 0))
    untyped = (b"a", b'{"n": 9}', [("id", b"0b2f6d0e-5c0e-4c58-9f1b-6f0c3a1d2e4f")])
    pipeline.produce(untyped, untyped)
    run_until_idle(pipeline)
    assert fetch_late(pipeline) == []
    publish(pipeline, ("a", 1))
    run_until_idle(pipeline, make_consumer())
    assert (pipeline.fetch_applied(), fetch_late(pipeline)) == ([0, 1], [9, 9])
    assert fetch_column(pipeline.sink, "SELECT aggregate FROM tailbox.blocked_aggregates") == []
