"""Ignoring an event type that has no handler is reversible."""

import pytest

from history_support import (
    count_outcomes,
    expire_all_records,
    fetch_late,
    make_consumer,
    publish,
    run_in_thread,
    run_until_idle,
    stage_replay,
)
from lab.servers import wait_until
from support import fetch_value
from tailbox.storage import ignored_types
from tailbox.storage.consumer_connection import ConsumerConnection


def list_ignored(pipeline):
    db = ConsumerConnection(pipeline.sink, "steps")
    return [(t.event_type, t.event_count, t.has_handler) for t in ignored_types.list_ignored_types(db)]


def ignore_two_events(pipeline, **options):
    """Event 0 is ignored and then overtaken. Event 2 is ignored, and is the last of its aggregate."""
    publish(pipeline, ("a", 0, "New"), ("a", 1), ("b", 2, "New"))
    if options:
        expire_all_records(pipeline)
    run_until_idle(pipeline, **options)
    assert list_ignored(pipeline) == [("New", 2, False)]


def ignore_two_events_for_days(pipeline):
    ignore_two_events(pipeline)
    pipeline.sink.execute("UPDATE tailbox.ignored_types SET first_seen_at = now() - interval '25 hours'")
    run_until_idle(pipeline, make_consumer("Step", "New"))
    assert (pipeline.fetch_applied(), list_ignored(pipeline)) == ([1], [("New", 2, True)])


@pytest.mark.parametrize("options", [{}, {"start": "outbox", "concurrency": 8}], ids=["from Kafka", "from the outbox"])
def test_a_new_handler_gets_the_events_that_arrived_before_it(pipeline, options):
    ignore_two_events(pipeline, **options)
    publish(pipeline, ("b", 3))
    run_until_idle(pipeline, make_consumer("Step", "New", **options))
    assert (pipeline.fetch_applied(), fetch_late(pipeline), list_ignored(pipeline)) == ([1, 2, 3], [0], [])


def test_events_ignored_for_over_a_day_run_only_by_replay(pipeline):
    ignore_two_events_for_days(pipeline)
    stage_replay(pipeline, only_ignored=True)
    run_until_idle(pipeline, make_consumer("Step", "New"))
    assert (pipeline.fetch_applied(), fetch_late(pipeline), list_ignored(pipeline)) == ([1, 2], [0], [])


def test_events_ignored_for_over_a_day_can_be_dismissed(pipeline):
    ignore_two_events_for_days(pipeline)
    pipeline.run_cli("replay", "steps", "--ignored", "--dismiss")
    assert (list_ignored(pipeline), count_outcomes(pipeline)) == ([], {"applied": 1, "ignored": 2})


def test_a_type_in_ignore_is_neither_parked_nor_tracked(pipeline):
    publish(pipeline, ("a", 0, "Note"), ("a", 1))
    run_until_idle(pipeline, ignore=["Note"], unhandled="park")
    assert (pipeline.fetch_applied(), pipeline.fetch_parked(), list_ignored(pipeline)) == ([1], [], [])


def test_two_versions_of_a_consumer_together_apply_every_event_in_order(pipeline):
    publish(pipeline, (0, 0))
    owner_count_query = "SELECT count(*) FROM tailbox.processes WHERE partitions <> '{}'"
    with run_in_thread(pipeline, make_consumer()), run_in_thread(pipeline, make_consumer("Step", "New")):
        wait_until(lambda: fetch_value(pipeline.sink, owner_count_query) == 2, 60)
        publish(pipeline, *((n % 10, n, "New" if n // 10 % 2 else "Step") for n in range(1, 40)))
        pipeline.wait_for_applied(40)
    pipeline.assert_once_and_in_order(40)
    assert (pipeline.fetch_parked(), list_ignored(pipeline)) == ([], [])
