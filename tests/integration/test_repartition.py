"""Adding partitions while producers, the publisher and consumers run."""

import json

import confluent_kafka
import pytest

import tailbox
from lab.pipeline import TAILBOX
from lab.servers import wait_until
from support import write_in_background
from tailbox.storage.slots import read_slot
from tailbox_cli.connector import registration
from tailbox_cli.connector.config import build_config
from tailbox_cli.connector.repartition import apply_repartition, plan_repartition
from tailbox_cli.connector.rest_client import Connect


def repartition(pipeline, count, timeout_seconds=60, **options):
    apply_repartition(pipeline.settings, plan_repartition(pipeline.settings, count, **options), timeout_seconds)


def commit_as_other_group(pipeline, group, offsets):
    consumer = pipeline.brokers.create_client(confluent_kafka.Consumer, {"group.id": group})
    partitions = [confluent_kafka.TopicPartition(pipeline.get_topic_name(), n, at) for n, at in enumerate(offsets)]
    consumer.commit(offsets=partitions, asynchronous=False)
    consumer.close()


@pytest.mark.parametrize("publisher", ["relay", "connector"])
def test_each_aggregate_stays_in_order_and_never_returns_to_its_old_partition(pipeline, publisher):
    pipeline.register() if publisher == "connector" else pipeline.spawn(TAILBOX, "relay")
    consumer = pipeline.start_consumer()
    with write_in_background(pipeline) as event_ids:
        pipeline.wait_for_applied(50)
        pipeline.run_cli("repartition", "5", "--yes")
        first_new_step = len(event_ids) + 1
        pipeline.wait_for_applied(first_new_step + 100)
    pipeline.wait_for_applied(len(event_ids))
    pipeline.assert_once_and_in_order(len(event_ids))
    new_records = [record for record in pipeline.read_records() if json.loads(record.value())["n"] >= first_new_step]
    assignments = {(record.key(), record.partition()) for record in new_records}
    assert len(assignments) == len(dict(assignments)) and max(dict(assignments).values()) >= 2
    assert consumer.poll() is None


def test_a_consumer_that_was_down_but_had_caught_up_continues(pipeline):
    pipeline.emit_steps(20)
    pipeline.relay_once()
    pipeline.consume()
    repartition(pipeline, 5)
    pipeline.emit_steps(20, first=20)
    pipeline.relay_once()
    pipeline.consume()
    pipeline.assert_once_and_in_order(40)


def test_a_retired_consumer_is_not_waited_for(pipeline):
    pipeline.emit("a", 0)
    pipeline.relay_once()
    pipeline.consume()
    pipeline.run_cli("retire", "steps", "--yes")
    plan = plan_repartition(pipeline.settings, 5)
    assert (plan.consumers, plan.other_groups) == ([], [])


def test_unread_records_prevent_it_and_publishing_resumes(pipeline):
    pipeline.spawn(TAILBOX, "relay")
    pipeline.emit_steps(10)
    pipeline.wait_for_records(10)
    pipeline.consume()
    pipeline.emit_steps(3, first=10)
    pipeline.wait_for_records(13)
    with pytest.raises(tailbox.TailboxError, match=r"consumer steps \(3 records\)"):
        repartition(pipeline, 5, timeout_seconds=0.3)
    pipeline.emit("a", 13)
    pipeline.wait_for_records(14)
    assert len(pipeline.get_watermarks()) == 2


def test_it_waits_for_a_group_that_is_not_a_tailbox_consumer(pipeline):
    pipeline.emit_steps(10)
    pipeline.relay_once()
    commit_as_other_group(pipeline, group := f"analytics-{pipeline.name}", [0, 0])
    with pytest.raises(tailbox.TailboxError, match=rf"group {group} \(10 records\)"):
        repartition(pipeline, 5, timeout_seconds=0.3)
    commit_as_other_group(pipeline, group, [high for _, high in pipeline.get_watermarks()])
    repartition(pipeline, 5)
    assert len(pipeline.get_watermarks()) == 5


def test_a_tailbox_consumer_whose_database_is_unknown_is_named(pipeline):
    pipeline.emit_steps(10)
    pipeline.relay_once()
    commit_as_other_group(pipeline, group := f"{pipeline.settings.topic_prefix}.billing", [0, 0])
    with pytest.raises(tailbox.SetupError, match=group):
        plan_repartition(pipeline.settings, 5)
    assert plan_repartition(pipeline.settings, 5, ignored_groups=[group]).other_groups == []


@pytest.mark.parametrize(
    ("arguments", "message"), [((1,), "must be >= 2, got 1"), ((5, ["ordr"]), r"no topic .*ordr\. Known: .*order")]
)
def test_an_impossible_request_is_refused(pipeline, arguments, message):
    pipeline.emit("a", 0)
    pipeline.relay_once()
    with pytest.raises(tailbox.SetupError, match=message):
        plan_repartition(pipeline.settings, *arguments)


def test_an_operators_connector_must_be_stopped_first(pipeline):
    pipeline.emit("a", 0)
    registration.register(pipeline.settings, registration.Options(database_only=True))
    connect = Connect(pipeline.settings)
    connect.put_config(build_config(pipeline.settings))
    wait_until(lambda: read_slot(pipeline.outbox, pipeline.name).active)
    plan = plan_repartition(pipeline.settings, 5)
    with pytest.raises(tailbox.SetupError, match="state: stopped"):
        apply_repartition(pipeline.settings, plan, 60)
    connect.stop()
    wait_until(lambda: not read_slot(pipeline.outbox, pipeline.name).active)
    assert "state: running" in apply_repartition(pipeline.settings, plan, 60)
    assert len(pipeline.get_watermarks()) == 5
