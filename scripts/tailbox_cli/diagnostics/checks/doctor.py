"""`doctor`: whether the database, the Connect cluster and the brokers are configured correctly."""

import re
from collections.abc import Iterator

from tailbox_cli.connector.config import find_changed_keys
from tailbox_cli.diagnostics.checks import database
from tailbox_cli.diagnostics.checks.slot import check_gap
from tailbox_cli.diagnostics.checks.topics import check_topics
from tailbox_cli.diagnostics.findings import Finding, Report, build_finding, build_report
from tailbox_cli.diagnostics.fixes import format_fix
from tailbox_cli.diagnostics.snapshot import PipelineSnapshot

_MIN_DEBEZIUM_VERSION = (3, 7)


def check_debezium_version(version: str | None) -> Finding:
    numbers = tuple(map(int, re.findall(r"\d+", version or "")[:2]))
    is_prerelease = numbers == _MIN_DEBEZIUM_VERSION and ".0.Alpha" in (version or "")
    return build_finding(
        "connector",
        "version",
        f"Debezium {version}" if version else "Connect has no Debezium PostgreSQL connector",
        is_ok=numbers >= _MIN_DEBEZIUM_VERSION and not is_prerelease,
        level="critical",
        expected="3.7 or later; earlier releases can lose events on a restart",
        fix="install debezium-connector-postgres 3.7.1.Final",
    )


def _check_connect(snapshot: PipelineSnapshot) -> Iterator[Finding]:
    yield check_debezium_version(snapshot.debezium_version)
    if (outbox := snapshot.outbox) and outbox.publisher.config and snapshot.connector:
        changed_keys = ", ".join(find_changed_keys(outbox.publisher.config, snapshot.connector.config))
        found = f"differs from the registered one in {changed_keys}" if changed_keys else "is as registered"
        fix = format_fix(outbox.publisher, "register")
        yield build_finding(
            "connector", "drift", f"the config {found}", is_ok=not changed_keys, level="warning", fix=fix
        )


def _check_database(snapshot: PipelineSnapshot, *, for_relay: bool) -> Iterator[Finding]:
    outbox, server, config = snapshot.outbox, snapshot.server, snapshot.outbox_config
    if not (outbox and server and config):
        return
    yield from database.check_outbox_table(server, config)
    yield from database.check_slot_ownership(snapshot.name, outbox)
    if for_relay:
        return
    yield from check_gap(outbox, snapshot.connector)
    yield from database.check_replication_settings(server, outbox.slots, outbox.slot)
    yield from database.check_wal_retention(server)
    if not outbox.slot:
        yield from database.check_blockers(config)
    yield from database.check_connector_login(server, config.connector_login)
    yield database.check_publication(snapshot.name, server, config)
    yield database.check_failover(server, outbox)


def check_setup(snapshot: PipelineSnapshot, retention_seconds: float, *, for_relay: bool) -> Report:
    findings = list(_check_database(snapshot, for_relay=for_relay))
    if snapshot.is_connector_known and not for_relay:
        findings += _check_connect(snapshot)
    if snapshot.cluster:
        findings += check_topics(snapshot.cluster, retention_seconds)
    return build_report(snapshot, findings)
