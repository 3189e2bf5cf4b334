import pytest

from snapshots import GB, build_connector, build_outbox, build_slot, build_snapshot, get_problem_levels
from tailbox.storage.outbox import Backlog
from tailbox.storage.scheduled_events import ScheduledBacklog
from tailbox_cli.diagnostics.checks.health import check_health
from tailbox_cli.diagnostics.snapshot import CollectionError
from tailbox_cli.monitor.restarts import RestartPolicy, needs_restart

STALLED = {"seconds_since_confirm": 100.0, "heartbeat_age_seconds": 100.0}
RELAY = {"mode": "relay", "lease_holder": "host:1", "lease_seconds_left": 5.0}
PAUSED = build_connector(state="PAUSED", task_state="PAUSED")
FAILED = build_connector(task_state="FAILED", cause="boom")
KAFKA_DOWN = [CollectionError("topic", "Kafka is not available")]


def build_outbox_with_standby(*standby_slots, **changes):
    return build_outbox(
        slot={"failover": True}, synchronized_standby_slots=["standby"], other_slots=standby_slots, **changes
    )


def build_standby_slot(**changes):
    return build_slot(name="standby", database=None, is_in_current_database=False, **changes)


OUTBOX_CASES = {
    "healthy": (build_outbox(), {}),
    "no publisher": (build_outbox(publisher={"mode": None}, slot=None), {"slot registered": "critical"}),
    "stored gap": (build_outbox(gap="the slot is lost"), {"slot gap": "critical"}),
    "slot ahead of the offset": (build_outbox(slot={"confirmed_lsn": 101}), {"slot gap": "critical"}),
    "interrupted register": (build_outbox(publisher={"pending_step": "slot"}), {"slot gap": "critical"}),
    "inactive slot": (build_outbox(slot={"active": False}), {"connector progress": "critical"}),
    "stalled slot": (build_outbox(publisher=STALLED), {"connector progress": "critical"}),
    "untuned flush interval": (
        build_outbox(publisher={"seconds_since_confirm": 100.0, "confirm_interval_seconds": 60.0}),
        {},
    ),
    "half of the room used": (build_outbox(slot={"retained_bytes": 11 * GB}), {"slot room": "warning"}),
    "nearly no room": (build_outbox(slot={"retained_bytes": 100 * GB}), {"slot room": "critical"}),
    "small and unlimited": (build_outbox(slot={"safe_wal_bytes": None}), {}),
    "large and unlimited": (
        build_outbox(slot={"safe_wal_bytes": None, "retained_bytes": 11 * GB}),
        {"slot room": "warning"},
    ),
    "lost within an hour": (
        build_outbox(publisher=STALLED | {"wal_bytes_since_confirm": GB}),
        {"slot room": "critical", "connector progress": "critical"},
    ),
    "moving under a high WAL rate": (build_outbox(publisher={"wal_bytes_since_confirm": GB}), {}),
    "recent backlog": (build_outbox(backlog=Backlog(5, 59.0)), {}),
    "old backlog": (build_outbox(backlog=Backlog(5, 61.0)), {"connector backlog": "warning"}),
    "standby in step": (build_outbox_with_standby(build_standby_slot()), {}),
    "standby slot absent": (build_outbox_with_standby(), {"slot standby": "critical"}),
    "standby down": (build_outbox_with_standby(build_standby_slot(active=False)), {"slot standby": "critical"}),
    "standby behind": (
        build_outbox_with_standby(build_standby_slot(), publisher=STALLED),
        {"slot standby": "critical", "connector progress": "critical"},
    ),
    "orphan here": (build_outbox(other_slots=[build_slot(name="old", active=False)]), {"slot orphan": "warning"}),
    "small orphan elsewhere": (
        build_outbox(other_slots=[build_slot(name="old", active=False, is_in_current_database=False)]),
        {},
    ),
    "large orphan elsewhere": (
        build_outbox(
            other_slots=[build_slot(name="old", active=False, is_in_current_database=False, retained_bytes=2 * GB)]
        ),
        {"slot orphan": "warning"},
    ),
    "config of release 0.1.0": (build_outbox(publisher={"drops_metadata": True}), {"connector metadata": "warning"}),
    "healthy relay": (build_outbox(publisher=RELAY, slot=None), {}),
    "no relay worker": (build_outbox(publisher={"mode": "relay"}, slot=None), {"relay lease": "critical"}),
    "expired lease": (
        build_outbox(publisher=RELAY | {"lease_seconds_left": -9.0}, slot=None),
        {"relay lease": "critical"},
    ),
    "failing relay": (build_outbox(publisher=RELAY | {"last_error": "x"}, slot=None), {"relay sending": "critical"}),
}


@pytest.mark.parametrize(("outbox", "expected"), OUTBOX_CASES.values(), ids=OUTBOX_CASES)
def test_the_outbox_state_decides_the_findings(outbox, expected):
    report = check_health(build_snapshot(outbox=outbox))
    assert get_problem_levels(report) == expected
    assert all(finding.fix for finding in report.problems)


@pytest.mark.parametrize(
    ("connector", "level", "fix"),
    [(FAILED, "critical", "tailbox restart"), (PAUSED, "warning", "tailbox resume")],
    ids=["failed", "paused"],
)
def test_a_connector_that_is_not_running_gets_the_matching_command(connector, level, fix):
    (finding,) = check_health(build_snapshot(connector=connector)).problems
    assert (finding.check, finding.level, finding.fix) == ("state", level, fix)


@pytest.mark.parametrize(("overdue_seconds", "status"), [(0, "ok"), (2, "ok"), (11, "warning"), (61, "critical")])
def test_overdue_scheduled_events_are_reported(overdue_seconds, status):
    assert check_health(build_snapshot(scheduled=ScheduledBacklog(5, 1, overdue_seconds))).status == status


def test_a_deleted_connector_orphans_its_slot():
    report = check_health(build_snapshot(connector=None))
    assert get_problem_levels(report) == {"slot orphan": "critical", "connector state": "critical"}


def test_without_the_connect_api_an_unknown_connector_is_no_problem():
    assert check_health(build_snapshot(connector=None, has_connect_api=False)).status == "ok"


def test_a_failed_connector_behind_a_gap_is_not_to_be_restarted():
    report = check_health(build_snapshot(connector=FAILED, outbox=build_outbox(gap="the slot is lost")))
    assert {finding.fix for finding in report.problems} == {"tailbox recover"}


def test_an_operator_owned_connector_is_fixed_where_it_is_managed():
    snapshot = build_snapshot(connector=PAUSED, outbox=build_outbox(publisher={"operator_owned": True}))
    assert "spec.state: running" in check_health(snapshot).problems[0].fix


def test_a_stall_without_kafka_is_the_topic_stage():
    snapshot = build_snapshot(outbox=build_outbox(publisher=STALLED), errors=KAFKA_DOWN, record_counts=None)
    assert check_health(snapshot).first_broken_stage == "topic"


def test_a_filling_slot_is_attributed_to_the_stage_that_stopped_reading():
    snapshot = build_snapshot(outbox=build_outbox(slot={"retained_bytes": 100 * GB}), connector=FAILED)
    assert check_health(snapshot).first_broken_stage == "connector"


@pytest.mark.parametrize(("connector", "status"), [(PAUSED, "unknown"), (FAILED, "critical")])
def test_an_unreachable_server_outranks_a_warning_but_not_a_critical_finding(connector, status):
    assert check_health(build_snapshot(connector=connector, errors=KAFKA_DOWN)).status == status


RESTART_CASES = {
    "running": ({}, False),
    "failed": ({"connector": FAILED}, True),
    "hung": ({"outbox": build_outbox(publisher=STALLED, slot={"active": False})}, True),
    "stalled but reading": ({"outbox": build_outbox(publisher=STALLED)}, False),
    "failed behind a gap": ({"connector": FAILED, "outbox": build_outbox(gap="the slot is lost")}, False),
    "failed during a repair": (
        {"connector": FAILED, "outbox": build_outbox(publisher={"pending_step": "slot"})},
        False,
    ),
    "failed with no database": ({"connector": FAILED, "outbox": None}, False),
    "operator-owned": ({"connector": FAILED, "outbox": build_outbox(publisher={"operator_owned": True})}, False),
}


@pytest.mark.parametrize(("changes", "expected"), RESTART_CASES.values(), ids=RESTART_CASES)
def test_the_monitor_restarts_only_a_broken_task_with_no_gap(changes, expected):
    assert needs_restart(build_snapshot(**changes)) == expected


def test_restarts_back_off_exponentially_and_reset_after_a_healthy_minute():
    policy, failed = RestartPolicy(), build_snapshot(connector=FAILED)
    assert [now for now in range(40) if policy.should_restart(failed, now)] == [0, 5, 15, 35]
    assert not policy.should_restart(build_snapshot(), 200)
    assert [now for now in range(201, 210) if policy.should_restart(failed, now)] == [201, 206]
