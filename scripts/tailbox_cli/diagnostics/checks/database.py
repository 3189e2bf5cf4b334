"""Configuration of PostgreSQL: server settings, the connector's role and the publication."""

import re
from collections.abc import Iterator

from psycopg import sql

from tailbox.settings import CONNECTOR_DATABASE
from tailbox.storage.outbox import Outbox
from tailbox.storage.slots import Slot
from tailbox_cli.diagnostics.findings import Finding, build_finding
from tailbox_cli.diagnostics.snapshot import Blocker, ConnectorLogin, OutboxConfig, ServerConfig
from tailbox_cli.formatting import format_duration

_WAL_LEVEL_FIXES = frozendict(
    rds="set rds.logical_replication = 1 in the parameter group, and reboot",
    cloudsql="set the flag cloudsql.logical_decoding to on",
    azure="set the server parameter wal_level to logical, and restart",
)
_ADMIN_ROLES = frozendict(cloudsql="cloudsqlsuperuser", azure="azure_pg_admin")
_MIN_BLOCKER_SECONDS = 5


def _quote_identifier(name: str) -> str:
    return name if re.fullmatch(r"[a-z_][a-z0-9_]*", name) else sql.Identifier(name).as_string()


def describe_blockers(blockers: list[Blocker]) -> str:
    ages = ("of unknown age" if b.seconds is None else f"open for {format_duration(b.seconds)}" for b in blockers)
    return ", ".join(f"pid {blocker.pid} ({age})" for blocker, age in zip(blockers, ages, strict=True))


def check_outbox_table(server: ServerConfig, config: OutboxConfig) -> Iterator[Finding]:
    """What both publishers need."""
    version = server.major_version
    yield build_finding(
        "slot", "version", f"PostgreSQL {version}", is_ok=version >= 14, level="critical", fix="upgrade to 14 or later"
    )
    encoding = server.settings["server_encoding"]
    yield build_finding(
        "slot",
        "encoding",
        f"the database's encoding is {encoding}",
        is_ok=encoding == "UTF8",
        level="warning",
        expected="UTF8, which records use; other encodings cannot hold every payload",
        fix="dump the database, and restore it into one made with CREATE DATABASE ... ENCODING 'UTF8'",
    )
    yield build_finding(
        "slot",
        "triggers",
        f"the outbox's triggers are {'enabled' if config.has_triggers else 'disabled, so rows are not stamped'}",
        is_ok=config.has_triggers,
        level="critical",
        fix="ALTER TABLE tailbox.outbox ENABLE ALWAYS TRIGGER publishable, ENABLE ALWAYS TRIGGER stamp_commit;",
    )


def check_replication_settings(server: ServerConfig, slots: list[Slot], slot: Slot | None) -> Iterator[Finding]:
    wal_level = server.settings["wal_level"]
    fix = _WAL_LEVEL_FIXES.get(server.provider or "", "ALTER SYSTEM SET wal_level = logical; then restart")
    yield build_finding(
        "slot",
        "wal_level",
        f"wal_level is {wal_level}",
        is_ok=wal_level == "logical",
        level="critical",
        expected="logical",
        fix=f"{fix}; or publish without a slot: tailbox relay",
    )
    for setting, used_count, has_own in (
        ("max_replication_slots", len(slots), slot),
        ("max_wal_senders", server.sender_count, slot and slot.active),
    ):
        limit = int(server.settings[setting])
        found, fix = f"{used_count} of {limit} in use", f"ALTER SYSTEM SET {setting} = {limit + 5}; then restart"
        yield build_finding("slot", setting, found, is_ok=has_own or used_count < limit, level="critical", fix=fix)


def check_wal_retention(server: ServerConfig) -> Iterator[Finding]:
    megabytes = int(server.settings["max_slot_wal_keep_size"])
    limit = f"{megabytes} MB" if megabytes >= 0 else "unlimited: a stuck slot can fill the disk"
    yield build_finding(
        "slot",
        "wal_retention",
        f"max_slot_wal_keep_size is {limit}",
        is_ok=megabytes >= 0,
        level="warning",
        expected="a limit below the free disk space",
        fix="ALTER SYSTEM SET max_slot_wal_keep_size = '50GB'; SELECT pg_reload_conf();",
    )
    if 0 < (timeout := int(server.settings.get("idle_replication_slot_timeout", 0))) < 86400:
        found = f"idle_replication_slot_timeout invalidates the slot after {format_duration(timeout)} without a reader"
        fix = "ALTER SYSTEM SET idle_replication_slot_timeout = 0; SELECT pg_reload_conf();"
        yield Finding("slot", "idle_timeout", "warning", found, fix, "0, or longer than any outage of Connect")


def check_blockers(config: OutboxConfig) -> Iterator[Finding]:
    if blockers := [blocker for blocker in config.blockers if (blocker.seconds or 0) > _MIN_BLOCKER_SECONDS]:
        found = f"creating the slot would wait for {describe_blockers(blockers)}"
        fix = f"let it finish, or SELECT pg_terminate_backend({blockers[0].pid});"
        yield Finding("slot", "blockers", "warning", found, fix)


def check_failover(server: ServerConfig, outbox: Outbox) -> Finding:
    workaround = "until then, run `tailbox recover` after a failover"
    if not server.standby_count:
        return Finding("slot", "failover", "ok", "no standby, so no failover to prepare for")
    if server.major_version < 17:
        found = "before PostgreSQL 17, a failover loses the slot"
        return Finding("slot", "failover", "warning", found, f"upgrade; {workaround}")
    if outbox.slot and not outbox.slot.failover:
        found = "the slot is not a failover slot, so a failover loses it"
        return Finding("slot", "failover", "warning", found, "tailbox recover --force")
    awaited = ", ".join(outbox.synchronized_standby_slots)
    physical_slot = next((slot.name for slot in outbox.slots if slot.database is None), "STANDBY_SLOT")
    fix = (
        f"ALTER SYSTEM SET synchronized_standby_slots = '{physical_slot}'; SELECT pg_reload_conf(); "
        f"on the standby, set sync_replication_slots and hot_standby_feedback to on; {workaround}"
    )
    found = f"synchronized_standby_slots is {awaited or 'empty, so a failover may lose the slot'}"
    return build_finding("slot", "failover", found, is_ok=awaited, level="warning", fix=fix)


def check_connector_login(server: ServerConfig, login: ConnectorLogin | None) -> Iterator[Finding]:
    if login is None:
        fix = "set it to the database's URL as Connect reaches it"
        yield Finding("slot", "role", "critical", f"{CONNECTOR_DATABASE} is not set", fix)
        return
    name, role = _quote_identifier(login.user), login.role
    if role is None:
        fix = f"CREATE ROLE {name} LOGIN REPLICATION PASSWORD '...'; then tailbox migrate --grant connector={name}"
        yield Finding("slot", "role", "critical", f"role {name} does not exist", fix)
        return
    fix = f"GRANT rds_replication TO {name};" if server.provider == "rds" else f"ALTER ROLE {name} WITH REPLICATION;"
    if admin_role := _ADMIN_ROLES.get(server.provider or ""):
        fix += f" (as a member of {admin_role})"
    found = f"role {name} {'may' if role.can_replicate else 'may not'} replicate"
    yield build_finding("slot", "role", found, is_ok=role.can_replicate, level="critical", fix=fix)
    found = f"role {name} " + (f"lacks {', '.join(role.missing_grants)}" if role.missing_grants else "has its grants")
    fix = " ".join(f"GRANT {grant} TO {name};" for grant in role.missing_grants)
    yield build_finding("slot", "grants", found, is_ok=not role.missing_grants, level="critical", fix=fix)
    if login.database != server.database:
        found = f"{CONNECTOR_DATABASE} names database {login.database}"
        yield Finding("slot", "database", "critical", found, f"correct {CONNECTOR_DATABASE}", server.database)
    found = {
        True: "the connector's address is a connection pooler",
        False: "the connector's address is PostgreSQL itself",
        None: "not checked: the connector's login does not work from here, though it may from Connect",
    }[login.is_pooled]
    fix = f"point {CONNECTOR_DATABASE} at the server's own port"
    yield build_finding("slot", "pooler", found, is_ok=not login.is_pooled, level="critical", fix=fix)


def check_publication(name: str, server: ServerConfig, config: OutboxConfig) -> Finding:
    publication = config.publication
    if publication is None:
        permission = "may" if config.can_publish else "may not"
        found = f"publication {name} does not exist yet, and {server.user} {permission} create it"
        fix = (
            "as the owner of tailbox.outbox, after: GRANT CREATE ON DATABASE "
            f"{_quote_identifier(server.database)} TO {_quote_identifier(server.user)};"
        )
        return build_finding("slot", "publication", found, is_ok=config.can_publish, level="critical", fix=fix)
    if config.is_partitioned and not publication.via_root:
        found = "tailbox.outbox is partitioned, and its rows are published under the partitions' names"
        fix = f"ALTER PUBLICATION {name} SET (publish_via_partition_root = true); then tailbox recover"
        return Finding("slot", "publication", "critical", found, fix)
    if "tailbox.outbox" not in publication.tables or not publication.publishes_inserts or publication.is_filtered:
        found = f"publication {name} does not carry every insert into tailbox.outbox"
        return Finding("slot", "publication", "critical", found, "tailbox recover")
    found = f"publication {name} carries {', '.join(sorted(publication.tables)[:5])}"
    fix = f"ALTER PUBLICATION {name} SET TABLE tailbox.outbox;"
    return build_finding("slot", "publication", found, is_ok=len(publication.tables) == 1, level="warning", fix=fix)


def check_slot_ownership(name: str, outbox: Outbox) -> Iterator[Finding]:
    publisher, slot = outbox.publisher, outbox.slot
    if slot and not slot.is_in_current_database:
        found = f"slot {name} belongs to {f'database {slot.database}' if slot.database else 'a standby'}"
        yield Finding("slot", "name", "critical", found, "choose another TAILBOX_NAME")
    elif slot and publisher.mode != "connector":
        found = f"slot {name} was not made by tailbox; if it is older than its publication, it skips or fails on events"
        yield Finding("slot", "gap", "critical", found, "tailbox recover")
    adopted_slot = next((other for other in outbox.slots if other.name == publisher.adopted_slot), None)
    if adopted_slot and (adopted_slot.confirmed_lsn or 0) < (publisher.adopted_lsn or 0):
        found = f"the old connector's slot {adopted_slot.name} has not passed the adoption yet"
        fix = "leave the old connector running, with heartbeat.interval.ms set, until it has"
        yield Finding("slot", "adoption", "critical", found, fix)
