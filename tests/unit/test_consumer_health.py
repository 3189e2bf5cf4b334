from copy import replace
from datetime import UTC, datetime
from uuid import UUID

import pytest

from snapshots import build_consumer, build_snapshot, get_problem_levels
from tailbox.storage.backfills import Backfill
from tailbox.storage.circuits import Circuit
from tailbox.storage.effects import EffectBacklog
from tailbox.storage.ignored_types import IgnoredType
from tailbox.storage.processes import Process
from tailbox_cli.diagnostics.checks.health import check_health
from tailbox_cli.diagnostics.snapshot import PartitionProgress
from tailbox_cli.monitor.metrics import build_metrics

PROCESS = Process("web-1:7", datetime(2027, 1, 1, tzinfo=UTC), 1.0, ["OrderPlaced"], ["outbox.event.order/0"])
MOVING = PartitionProgress("outbox.event.order", 0, 10, lag=1, seconds_since_moved=1, seconds_since_heartbeat=1)
STALLED = replace(MOVING, seconds_since_moved=61, seconds_since_published=61, oldest_unread_seconds=61)
CALLS = EffectBacklog("charge", 3, stuck_count=0, timed_out_count=0, oldest_seconds=1.0, is_registered=True)
REPLAY = Backfill(UUID(int=1), "replay", "full replay", PROCESS.started_at, 1.0, 100, 40, 0, 0)
IGNORED = IgnoredType("OrderPlaced", 7, PROCESS.started_at, has_handler=False)


def check_consumer(**changes):
    return check_health(build_snapshot(consumers=[build_consumer(**{"processes": [PROCESS]} | changes)]))


CASES = {
    "caught up": ({"partitions": [replace(MOVING, lag=0, seconds_since_moved=9999)]}, {}),
    "without Kafka": ({"partitions": None}, {}),
    "a large but recent backlog": ({"partitions": [replace(MOVING, lag=10**6)]}, {}),
    "first record after an idle hour": ({"partitions": [replace(MOVING, seconds_since_moved=3600)]}, {}),
    "moving through old records": (
        {"partitions": [replace(MOVING, oldest_unread_seconds=301, seconds_since_published=301)]},
        {"consumer lag": "warning"},
    ),
    "no heartbeat": ({"partitions": [replace(MOVING, seconds_since_heartbeat=16)]}, {"consumer lag": "warning"}),
    "one record for a minute": ({"partitions": [STALLED]}, {"consumer lag": "critical"}),
    "one of two partitions stalled": ({"partitions": [MOVING, STALLED]}, {"consumer lag": "critical"}),
    "stalled at a future timestamp": (
        {"partitions": [replace(STALLED, seconds_since_published=-3600)]},
        {"consumer lag": "critical"},
    ),
    "gap": ({"gap": "topic x was deleted", "partitions": [STALLED]}, {"consumer gap": "critical"}),
    "failing circuit": ({"circuits": {"OrderPlaced": Circuit(is_open=False)}}, {"consumer circuit": "warning"}),
    "open circuit": ({"circuits": {"OrderPlaced": Circuit(is_open=True)}}, {"consumer circuit": "critical"}),
    "parked": ({"parked_count": 1}, {"consumer parked": "warning"}),
    "late": ({"parked_count": 1, "late_count": 1}, {"consumer late": "warning"}),
    "offsets wait for a replay": ({"partitions": [STALLED], "backfill": REPLAY}, {}),
    "stalled replay": ({"backfill": replace(REPLAY, seconds_since_moved=61)}, {"consumer backfill": "critical"}),
    "ignored with no handler": ({"ignored_types": [IGNORED], "event_types": ["OrderPaid"]}, {}),
    "ignored before its handler": (
        {"ignored_types": [replace(IGNORED, has_handler=True)]},
        {"consumer ignored": "warning"},
    ),
    "ignored and being replayed": ({"ignored_types": [replace(IGNORED, has_handler=True)], "backfill": REPLAY}, {}),
    "recent effects": ({"effects": [CALLS]}, {}),
    "stuck effect": ({"effects": [replace(CALLS, stuck_count=1)]}, {"consumer effects": "warning"}),
    "timed-out effect": ({"effects": [replace(CALLS, timed_out_count=1)]}, {"consumer effects": "warning"}),
    "old effect": ({"effects": [replace(CALLS, oldest_seconds=301)]}, {"consumer effects": "warning"}),
    "unregistered effect": (
        {"effects": [replace(CALLS, is_registered=False)]},
        {"consumer effect_handler": "critical"},
    ),
    "effect of a stopped consumer": (
        {"effects": [replace(CALLS, is_registered=False)], "processes": []},
        {"consumer effect_handler": "warning"},
    ),
}


@pytest.mark.parametrize(("changes", "expected"), CASES.values(), ids=CASES)
def test_a_consumer_is_judged_by_its_progress(changes, expected):
    report = check_consumer(**changes)
    assert get_problem_levels(report) == expected
    assert all(finding.fix and finding.consumer == "billing" for finding in report.problems)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"processes": []}, "no process is running"),
        ({"processes": [replace(PROCESS, partitions=[])]}, "no running process is assigned"),
        ({"processes": [replace(PROCESS, seconds_since_heartbeat=50)]}, "web-1:7 has sent no heartbeat"),
        ({"circuits": {"OrderPlaced": Circuit(is_open=False)}}, "the handler of OrderPlaced"),
        ({"partitions": [replace(STALLED, crash_count=2)]}, "died 2 times"),
        ({}, "web-1:7 is running but commits nothing"),
    ],
)
def test_a_stall_names_its_cause(changes, cause):
    assert cause in check_consumer(**{"partitions": [STALLED]} | changes).problems[0].found


@pytest.mark.parametrize("aggregate_type", ["orders", "Order", "odrer", "ordr"])
def test_a_mistyped_aggregate_type_names_the_closest_real_one(aggregate_type):
    topics = [f"outbox.event.{aggregate_type}"]
    (finding,) = check_consumer(topics=topics, absent_topics=topics).problems
    assert (finding.check, finding.fix) == ("subscription", "if that is a typo, write order in aggregates=")


@pytest.mark.parametrize("aggregate_types", [["invoice"], ["order_line"], ["order", "orders"]])
def test_an_aggregate_type_with_no_events_yet_is_no_typo(aggregate_types):
    topics = [f"outbox.event.{name}" for name in aggregate_types]
    assert check_consumer(topics=topics, absent_topics=topics[-1:]).problems == []


@pytest.mark.parametrize("handled_type", ["OrderPlcaed", "orderplaced", "order_placed", "OrderPlace"])
def test_a_mistyped_event_type_names_the_closest_real_one(handled_type):
    (finding,) = check_consumer(ignored_types=[IGNORED], event_types=[handled_type]).problems
    assert finding.check == "handler" and "the closest real type is OrderPlaced" in finding.found


def test_a_similar_event_type_that_does_occur_is_no_typo():
    consumer = build_consumer(ignored_types=[IGNORED], event_types=["OrderReplaced"])
    assert check_health(build_snapshot(consumers=[consumer], recent_event_types=["OrderReplaced"])).problems == []


def test_an_unpublished_outbox_in_a_consumers_database_is_critical():
    report = check_health(build_snapshot(unpublished_outboxes=["db:5432/billing"]))
    assert get_problem_levels(report) == {"consumer registered": "critical"}


def test_one_name_in_two_databases_gives_one_series():
    report = check_health(build_snapshot(consumers=[build_consumer(parked_count=count) for count in (7, 2)]))
    families = {
        family.name: family for family in build_metrics(report, checked_at=0, restart_count=0, latency_quantiles={})
    }
    assert [sample.value for sample in families["tailbox_consumer_parked"].samples] == [7]
