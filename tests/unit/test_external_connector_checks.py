import pytest

from snapshots import build_connector, build_server, build_slot, build_snapshot, get_problem_levels
from tailbox_cli.diagnostics.checks.external import check_external
from tailbox_cli.diagnostics.snapshot import ExternalSlot

SAFE_CONFIG = {"database.dbname": "shop", "heartbeat.interval.ms": "1000", "heartbeat.action.query": "SELECT 1"}


def run_check(config=(), slot=(), wal_bytes_per_second=1.0, **changes):
    slots = [] if slot is None else [build_slot(name="debezium", **dict(slot))]
    parts = {
        "connector": build_connector(config=SAFE_CONFIG | dict(config)),
        "external_slot": ExternalSlot("debezium", slots, wal_bytes_per_second),
    }
    return check_external(build_snapshot(outbox=None, **parts | changes))


CASES = {
    "safe": ({}, {}),
    "slot alone": ({"connector": None}, {}),
    "no heartbeat": ({"config": {"heartbeat.interval.ms": "0"}}, {"connector heartbeat": "warning"}),
    "no heartbeat query": ({"config": {"heartbeat.action.query": ""}}, {"connector heartbeat": "warning"}),
    "slot dropped on stop": ({"config": {"slot.drop.on.stop": "True"}}, {"connector config": "critical"}),
    "errors tolerated": ({"config": {"errors.tolerance": "all"}}, {"connector config": "critical"}),
    "slot trusted": ({"config": {"offset.mismatch.strategy": "trust_slot"}}, {"connector config": "warning"}),
    "old release": ({"debezium_version": "2.7.3.Final"}, {"connector version": "critical"}),
    "no WAL limit": ({"server": build_server({"max_slot_wal_keep_size": "-1"})}, {"slot wal_retention": "warning"}),
    "failed task": (
        {"connector": build_connector(config=SAFE_CONFIG, task_state="FAILED")},
        {"connector state": "critical"},
    ),
    "no slot": ({"slot": None}, {"slot gap": "critical"}),
    "lost slot": ({"slot": {"wal_status": "lost"}}, {"slot gap": "critical"}),
    "another database": ({"config": {"database.dbname": "crm"}}, {"slot reachable": "unknown"}),
    "active under a high WAL rate": ({"wal_bytes_per_second": 1e7}, {}),
    "inactive under a high WAL rate": (
        {"wal_bytes_per_second": 1e7, "slot": {"active": False}},
        {"slot room": "critical", "connector progress": "critical"},
    ),
}


@pytest.mark.parametrize(("changes", "expected"), CASES.values(), ids=CASES)
def test_each_risk_of_an_external_connector_is_reported(changes, expected):
    assert get_problem_levels(run_check(**changes)) == expected
