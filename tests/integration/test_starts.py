"""Where a new consumer starts, and what stays outside its history."""

import psycopg
import pytest
from confluent_kafka.admin import NewPartitions

import tailbox
from history_support import (
    count_outcomes,
    expire_all_records,
    fetch_late,
    make_consumer,
    publish,
    recover,
    run_in_thread,
    run_until_idle,
)
from lab.pipeline import TAILBOX
from lab.servers import wait_until
from support import fetch_value, write_in_background
from tailbox.errors import GapError, SetupError
from tailbox.settings import CONSUMER_DATABASE, DATABASE, Settings
from tailbox_cli.connector import registration


def start_after_expiry(pipeline):
    """Events 0 and 1 have expired when the consumer starts. Event 2 follows 0 in its aggregate."""
    publish(pipeline, ("a", 0), ("b", 1))
    expire_all_records(pipeline)
    publish(pipeline, ("a", 2))
    run_until_idle(pipeline)


def test_expired_events_are_before_the_start_and_no_repair_applies_them(pipeline):
    start_after_expiry(pipeline)
    assert count_outcomes(pipeline) == {"applied": 1, "before_start": 2}
    assert recover(pipeline).counts.event_count == 0
    run_until_idle(pipeline)
    assert (pipeline.fetch_applied(), pipeline.fetch_parked()) == ([2], [])


def test_the_publishers_resend_applies_nothing_before_the_start_and_parks_what_was_overtaken(pipeline):
    start_after_expiry(pipeline)
    pipeline.emit("c", 3)
    pipeline.emit("d", 4)
    pipeline.outbox.execute(
        "UPDATE tailbox.publisher SET cursor = NULL, published_stamp = nextval('tailbox.outbox_seq')"
    )
    publish(pipeline, ("c", 5))
    run_until_idle(pipeline)
    assert pipeline.fetch_applied() == [2, 5]
    pipeline.register()
    registration.recover(pipeline.settings, registration.Options(), force=True)
    run_until_idle(pipeline)
    assert (pipeline.fetch_applied(), fetch_late(pipeline)) == ([2, 5, 4], [3])


def test_a_start_inside_one_transaction_is_exact(pipeline):
    pipeline.emit_steps(10, aggregates=1)
    pipeline.relay_once()
    pipeline.expire_records({n: 4 for n, (_, high) in enumerate(pipeline.get_watermarks()) if high})
    run_until_idle(pipeline)
    assert count_outcomes(pipeline) == {"applied": 6, "before_start": 4}


def test_latest_skips_what_is_there_but_not_a_transaction_that_spans_the_start(pipeline):
    publish(pipeline, ("a", 0))
    with psycopg.connect(pipeline.url) as long_writer:
        tailbox.emit(long_writer, "order", "a", "Step", {"n": 1})
        run_until_idle(pipeline, start="latest")
    pipeline.relay_once()
    expire_all_records(pipeline)
    recover(pipeline)
    run_until_idle(pipeline, start="latest")
    assert (pipeline.fetch_applied(), count_outcomes(pipeline)) == ([1], {"applied": 1, "before_start": 1})


def test_the_start_option_has_no_effect_after_the_first_run(pipeline):
    publish(pipeline, ("a", 0))
    run_until_idle(pipeline)
    publish(pipeline, ("a", 1))
    run_until_idle(pipeline, start="latest")
    assert pipeline.fetch_applied() == [0, 1]


@pytest.mark.parametrize("concurrency", [1, pytest.param(8, marks=pytest.mark.slow)])
def test_outbox_gives_expired_history_and_joins_kafka_under_live_writes(pipeline, concurrency):
    pipeline.emit_steps(6000, aggregates=7)
    pipeline.relay_once()
    expire_all_records(pipeline)
    pipeline.spawn(TAILBOX, "relay")
    with write_in_background(pipeline, first=6000) as written:
        wait_until(lambda: pipeline.count_records() > 6010, 60)
        pipeline.start_consumer(start="outbox", concurrency=concurrency)
        pipeline.start_consumer(start="outbox", concurrency=concurrency)
        pipeline.wait_for_applied(6000 + len(written) + 50)
    pipeline.wait_for_applied(6000 + len(written))
    pipeline.assert_once_and_in_order(6000 + len(written))
    assert fetch_value(pipeline.sink, "SELECT count(*) FROM tailbox.backfill_pages") == 0


def test_outbox_names_the_setting_that_it_needs(pipeline):
    settings = Settings({name: value for name, value in pipeline.values.items() if name != DATABASE})
    with pytest.raises(SetupError, match=DATABASE):
        make_consumer(start="outbox").run(until_idle=True, settings=settings)


def test_a_new_consumer_of_a_grown_topic_stops_and_outbox_puts_it_in_order(pipeline):
    pipeline.emit_steps(50, aggregates=50)
    pipeline.relay_once()
    topic = pipeline.get_topic_name()
    pipeline.brokers.admin.create_partitions([NewPartitions(topic, 4)])[topic].result()
    wait_until(lambda: len(pipeline.get_watermarks()) == 4)
    pipeline.emit_steps(50, aggregates=50, first=50)
    pipeline.relay_once()
    with pytest.raises(GapError, match='start="outbox"'):
        run_until_idle(pipeline)
    assert pipeline.fetch_applied() == []
    run_until_idle(pipeline, start="outbox")
    pipeline.assert_once_and_in_order(100)


def test_in_order_takes_the_first_version_of_a_late_start_as_the_baseline(pipeline):
    def publish_versions(*versions):
        with pipeline.outbox.transaction():
            for version in versions:
                tailbox.emit(pipeline.outbox, "order", "a", "Step", {"n": version}, version=version)
        pipeline.relay_once()

    publish_versions(1, 2)
    expire_all_records(pipeline)
    publish_versions(3, 5, 4)
    run_until_idle(pipeline, versions="in_order")
    assert pipeline.fetch_applied() == [3, 4, 5]


def test_one_name_in_a_second_database_is_refused(pipeline):
    publish(pipeline, ("a", 0))
    pipeline.run_cli("migrate", **{CONSUMER_DATABASE: pipeline.url})
    with run_in_thread(pipeline, make_consumer()):
        pipeline.wait_for_applied(1)
        with pytest.raises(SetupError, match="another database"):
            make_consumer("Other").run(settings=Settings(pipeline.values | {CONSUMER_DATABASE: pipeline.url}))
        publish(pipeline, *((n, n) for n in range(1, 10)))
        pipeline.wait_for_applied(10)
