"""Upgrading from release 0.1.0 gives the schema of a new installation."""

import hashlib
import subprocess

import pytest

import released
from lab.pipeline import ROOT
from lab.servers import make_unique_name
from tailbox_cli.stack import downloads


@pytest.mark.parametrize(("name", "digest"), released.MIGRATION_DIGESTS.items(), ids=released.MIGRATION_DIGESTS)
def test_a_released_migration_is_unchanged(name, digest):
    assert hashlib.sha256((ROOT / "sql" / name).read_bytes()).hexdigest() == digest


def dump_schema(url):
    """The definitions in order, and the grants as a set, since their order depends on when each was given."""
    command = [downloads.install_postgres() / "pg_dump", "--schema-only", "--schema=tailbox", "--restrict-key=x", url]
    lines = [line for line in subprocess.check_output(command, text=True).splitlines() if line and line[:2] != "--"]
    grants = {line for line in lines if line.startswith(("GRANT", "REVOKE"))}
    return [line for line in lines if line not in grants], grants


def test_upgrading_equals_installing_with_grants(pipeline):
    roles = {kind: make_unique_name(kind) for kind in ("producer", "connector", "relay", "consumer")}
    for role in roles.values():
        pipeline.outbox.execute(t"CREATE ROLE {role:i}")
    one_database = {"TAILBOX_CONSUMER_DATABASE_URL": pipeline.url}

    pipeline.outbox.execute("DROP SCHEMA tailbox CASCADE")
    pipeline.run_cli("migrate", *(f"--grant={kind}={role}" for kind, role in roles.items()), **one_database)
    installed_definitions, installed_grants = dump_schema(pipeline.url)

    released.install_schema(pipeline.outbox, roles)
    released.emit_event(pipeline.outbox, "a", 0)
    pipeline.run_cli("migrate", **one_database)
    upgraded_definitions, upgraded_grants = dump_schema(pipeline.url)

    assert upgraded_definitions == installed_definitions
    assert upgraded_grants == installed_grants
    assert all(any(role in grant for grant in upgraded_grants) for role in roles.values())
