"""Every command that reports, triages or prunes, on one pipeline."""

import re
from datetime import UTC, datetime

import psycopg
import pytest

import tailbox
from lab.pipeline import ROOT
from lab.servers import make_unique_name
from triage import FAILING_EVENTS, install_consumer_outbox, run_command, run_json

UNUSUAL_SETTINGS = {
    "DateStyle": "SQL, DMY",
    "IntervalStyle": "iso_8601",
    "TimeZone": "Pacific/Chatham",
    "bytea_output": "escape",
    "extra_float_digits": "-10",
    "default_transaction_isolation": "serializable",
    "search_path": "nowhere",
    "standard_conforming_strings": "off",
    "statement_timeout": "30",
    "lock_timeout": "1",
    "idle_in_transaction_session_timeout": "30",
    "idle_session_timeout": "200",
}


@pytest.fixture
def pipeline(pipeline):
    """With applied, parked and scheduled events, and an unconfirmed effect."""
    install_consumer_outbox(pipeline)
    with pipeline.outbox.transaction():
        for event in [*FAILING_EVENTS, ("d", "OrderPaid", {"cents": 5})]:
            tailbox.emit(pipeline.outbox, "order", *event)
        tailbox.emit(pipeline.outbox, "order", "d", "ReminderDue", {}, deliver_at=datetime(2999, 1, 1, tzinfo=UTC))
    pipeline.register()
    pipeline.run_cli("consume", "apps.orders:consumer", "--until-idle")
    return pipeline


def list_key_paths(value, prefix=""):
    """The leaves of a JSON value, spelled as in docs/json.md."""
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        return {path for item in value for path in list_key_paths(item, prefix and f"{prefix}[]")}
    if isinstance(value, dict) and not prefix.endswith(("counts", "outcomes", "deleted", "example", "ignored")):
        return {path for key, item in value.items() for path in list_key_paths(item, f"{prefix}.{key}".lstrip("."))}
    return {prefix}


def test_the_json_formats_have_exactly_the_documented_keys(pipeline):
    documented = {}
    for section in (ROOT / "docs/json.md").read_text().split("\n## ")[1:]:
        first_cells = re.findall(r"^\| (.*?) \|", section.partition("| outcome |")[0], re.MULTILINE)
        documented[section.partition("\n")[0]] = set(re.findall(r"`(.*?)`", " ".join(first_cells)))
    documented["health"] |= documented["doctor"]
    arguments = {"audit": ["--aggregate", "d"], "prune": ["--yes"]}
    actual = {name: list_key_paths(run_json(pipeline, *name.split(), *arguments.get(name, ()))) for name in documented}
    assert actual == documented


def test_every_command_works_under_unusual_settings_and_an_assumed_role(pipeline):
    def read_results():
        health = run_json(pipeline, "health")
        return {
            "doctor": run_json(pipeline, "doctor")["status"],
            "health": [f["check"] for f in health["findings"] if f["level"] == "unknown"]
            + [health["consumers"][0]["parked"]],
            "audit": run_json(pipeline, "audit")["consumers"][0]["counts"],
            "trace": run_json(pipeline, "audit", "--aggregate", "order/d")["followed"],
            "summary": run_json(pipeline, "parked", "summary"),
            "show": run_json(pipeline, "parked", "show", "--all"),
            "effects": run_json(pipeline, "effects", "list"),
        }

    expected = read_results()
    login = make_unique_name("operator")
    pipeline.outbox.execute(t"CREATE ROLE {login:i} LOGIN NOINHERIT PASSWORD 'secret' IN ROLE postgres")
    for name, value in (UNUSUAL_SETTINGS | {"role": "postgres"}).items():
        pipeline.outbox.execute(t"ALTER ROLE {login:i} SET {name:i} = {value:l}")
    for setting in ("TAILBOX_DATABASE_URL", "TAILBOX_CONSUMER_DATABASE_URL"):
        pipeline.values[setting] = psycopg.conninfo.make_conninfo(
            pipeline.values[setting], user=login, password="secret"
        )
    assert read_results() == expected
    changes = [
        ["parked", "retry", "--error", "KeyError"],
        ["parked", "discard", "--all", "--yes"],
        ["effects", "confirm", expected["effects"][0]["key"]],
        ["retire", "orders", "--yes"],
    ]
    assert [run_command(pipeline, *arguments).exit_code for arguments in changes] == [0] * 4
    assert run_json(pipeline, "prune", "--older-than", "0", "--yes")["deleted"]["outbox"] == 6
