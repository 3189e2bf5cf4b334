import math

import pytest

from snapshots import (
    build_cluster,
    build_connector,
    build_login,
    build_outbox,
    build_outbox_config,
    build_publication,
    build_server,
    build_slot,
    build_snapshot,
    get_problem_levels,
)
from tailbox_cli.diagnostics.checks.doctor import check_setup
from tailbox_cli.diagnostics.collectors.topics import parse_broker_defaults, parse_topic_config
from tailbox_cli.diagnostics.snapshot import Blocker, ClusterConfig, Role

UNREGISTERED = build_outbox(publisher={"mode": None}, slot=None)
BLOCKED = build_outbox_config(blockers=[Blocker(4242, 600.0)])
CANNOT_REPLICATE = build_outbox_config(connector_login=build_login(role=Role("debezium", False, [])))


def run_doctor(retention_seconds=14 * 86400, for_relay=False, **changes):
    return check_setup(build_snapshot(**changes), retention_seconds, for_relay=for_relay)


def change_settings(**settings):
    return {"server": build_server(settings)}


def change_login(**changes):
    return {"outbox_config": build_outbox_config(connector_login=build_login(**changes))}


def change_publication(is_partitioned=False, **changes):
    return {
        "outbox_config": build_outbox_config(is_partitioned=is_partitioned, publication=build_publication(**changes))
    }


PROBLEM_CASES = [
    ("slot version", "critical", change_settings(server_version_num="130010")),
    ("slot encoding", "warning", change_settings(server_encoding="LATIN1")),
    ("slot encoding", "warning", change_settings(server_encoding="SQL_ASCII")),
    ("slot wal_level", "critical", change_settings(wal_level="replica")),
    ("slot max_replication_slots", "critical", change_settings(max_replication_slots="0") | {"outbox": UNREGISTERED}),
    ("slot max_wal_senders", "critical", change_settings(max_wal_senders="1") | {"outbox": UNREGISTERED}),
    ("slot wal_retention", "warning", change_settings(max_slot_wal_keep_size="-1")),
    ("slot idle_timeout", "warning", change_settings(idle_replication_slot_timeout="600")),
    ("slot triggers", "critical", {"outbox_config": build_outbox_config(has_triggers=False)}),
    ("slot blockers", "warning", {"outbox_config": BLOCKED, "outbox": UNREGISTERED}),
    ("slot failover", "warning", {"server": build_server({"server_version_num": "160004"}, standby_count=1)}),
    ("slot failover", "warning", {"server": build_server(standby_count=1)}),
    (
        "slot failover",
        "warning",
        {"server": build_server(standby_count=1), "outbox": build_outbox(slot={"failover": True})},
    ),
    ("slot role", "critical", {"outbox_config": build_outbox_config(connector_login=None)}),
    ("slot role", "critical", change_login(role=None)),
    ("slot role", "critical", {"outbox_config": CANNOT_REPLICATE}),
    ("slot grants", "critical", change_login(role=Role("debezium", True, ["SELECT ON tailbox.outbox"]))),
    ("slot database", "critical", change_login(database="other")),
    ("slot pooler", "critical", change_login(is_pooled=True)),
    ("slot publication", "critical", {"outbox_config": build_outbox_config(publication=None, can_publish=False)}),
    ("slot publication", "critical", change_publication(is_partitioned=True, via_root=False)),
    ("slot publication", "critical", change_publication(tables=[])),
    ("slot publication", "critical", change_publication(publishes_inserts=False)),
    ("slot publication", "critical", change_publication(is_filtered=True)),
    ("slot publication", "warning", change_publication(tables=["tailbox.outbox", "public.orders"])),
    ("slot name", "critical", {"outbox": build_outbox(slot={"is_in_current_database": False})}),
    ("slot gap", "critical", {"outbox": build_outbox(publisher={"mode": None})}),
    ("slot gap", "critical", {"outbox": build_outbox(gap="the slot is lost")}),
    (
        "slot adoption",
        "critical",
        {
            "outbox": build_outbox(
                publisher={"adopted_slot": "old", "adopted_lsn": 101}, other_slots=[build_slot(name="old")]
            )
        },
    ),
    ("connector version", "critical", {"debezium_version": "3.6.4.Final"}),
    ("connector version", "critical", {"debezium_version": "3.7.0.Alpha2"}),
    ("connector version", "critical", {"debezium_version": None}),
    ("connector drift", "warning", {"connector": build_connector(config={"a": "2"})}),
    ("topic size", "critical", {"cluster": build_cluster(max_message_bytes=500_000)}),
    ("topic cleanup", "critical", {"cluster": build_cluster(cleanup_policy="compact,delete")}),
    ("topic replication", "warning", {"cluster": build_cluster(replicas=1)}),
    ("topic replication", "warning", {"cluster": build_cluster(min_in_sync=1)}),
    ("topic unclean_election", "warning", {"cluster": build_cluster(allows_unclean_election=True)}),
    ("topic retention", "warning", {"cluster": build_cluster(retention_ms=-1)}),
    ("topic retention", "warning", {"cluster": build_cluster(retention_ms=15 * 86_400_000)}),
    ("topic config", "warning", {"cluster": ClusterConfig(3, [], denied_topics=["outbox.event.order"])}),
]


@pytest.mark.parametrize(("check", "level", "changes"), PROBLEM_CASES, ids=[case[0] for case in PROBLEM_CASES])
def test_one_misconfiguration_gives_one_finding_with_a_fix(check, level, changes):
    report = run_doctor(**changes)
    assert get_problem_levels(report) == {check: level}
    assert report.problems[0].fix


HEALTHY_CASES = {
    "default": {},
    "own slot is the last one": change_settings(max_replication_slots="1", max_wal_senders="1"),
    "blockers of an existing slot": {"outbox_config": BLOCKED},
    "connector's address unreachable": change_login(is_pooled=None),
    "publication not created yet": {"outbox_config": build_outbox_config(publication=None)},
    "single broker": {"cluster": build_cluster(1, replicas=1, min_in_sync=1)},
    "unlimited retention": {"cluster": build_cluster(retention_ms=-1), "retention_seconds": math.inf},
    "relay without logical WAL": change_settings(wal_level="replica") | {"for_relay": True},
    "synchronized failover slot": {
        "server": build_server(standby_count=1),
        "outbox": build_outbox(slot={"failover": True}, synchronized_standby_slots=["standby"]),
    },
}


@pytest.mark.parametrize("changes", HEALTHY_CASES.values(), ids=HEALTHY_CASES)
def test_a_safe_configuration_has_no_problem(changes):
    assert run_doctor(**changes).problems == []


def test_fixes_on_rds_use_its_own_role_and_parameter():
    report = run_doctor(server=build_server({"wal_level": "replica"}, provider="rds"), outbox_config=CANNOT_REPLICATE)
    fixes = {finding.check: finding.fix for finding in report.problems}
    assert fixes["role"] == "GRANT rds_replication TO debezium;"
    assert "rds.logical_replication" in fixes["wal_level"]


def test_the_fix_for_a_blocker_names_its_pid():
    assert "pg_terminate_backend(4242)" in run_doctor(outbox_config=BLOCKED, outbox=UNREGISTERED).problems[0].fix


def test_redpanda_needs_no_min_insync_replicas():
    topic = {"max.message.bytes": "1048576", "retention.ms": "604800000", "cleanup.policy": "delete"}
    broker = {"default.replication.factor": "3", "log.retention.ms": "604800000"}
    cluster = ClusterConfig(3, [parse_topic_config("outbox.event.order", 3, topic), parse_broker_defaults(broker)])
    assert run_doctor(cluster=cluster).problems == []


def test_the_default_unclean_leader_election_of_msk_is_reported_for_new_topics():
    broker = {"unclean.leader.election.enable": "true", "log.retention.ms": None, "log.retention.hours": "168"}
    (finding,) = run_doctor(cluster=ClusterConfig(3, [parse_broker_defaults(broker)])).problems
    assert finding.fix.endswith("--entity-default --add-config unclean.leader.election.enable=false")
