import io
import math
import re
import sys
import uuid

import click
import pytest
from click.testing import CliRunner

from snapshots import build_consumer, build_snapshot
from tailbox.errors import SetupError
from tailbox.settings import Settings
from tailbox_cli.diagnostics.checks.health import check_health
from tailbox_cli.diagnostics.findings import Finding, build_report
from tailbox_cli.diagnostics.history import MetricHistory
from tailbox_cli.main import cli
from tailbox_cli.maintenance.retention import get_retention_seconds
from tailbox_cli.terminal.output import print_line
from tailbox_cli.terminal.reports import print_report

IDS = [str(uuid.UUID(int=n)) for n in range(5)]


class Terminal(io.StringIO):
    def isatty(self):
        return True


def capture_80_columns(monkeypatch, print_output):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(sys, "stdout", terminal := Terminal())
    print_output()
    return click.unstyle(terminal.getvalue())


def read_help(*arguments):
    return CliRunner().invoke(cli, [*arguments, "--help"], terminal_width=80).output


@pytest.mark.parametrize(
    "print_text",
    [print_line, lambda text: print_report(build_report(build_snapshot(), [Finding("slot", "gap", "critical", text)]))],
    ids=["line", "finding"],
)
def test_output_fits_80_columns_and_breaks_no_id(monkeypatch, print_text):
    screen = capture_80_columns(monkeypatch, lambda: print_text("such as " + ", ".join(IDS)))
    assert max(map(len, screen.splitlines())) <= 80
    assert [event_id for event_id in IDS if event_id in screen] == IDS


def test_a_report_has_no_line_for_an_implied_expectation(capsys):
    print_report(check_health(build_snapshot(consumers=[build_consumer(parked_count=3)])))
    screen = capsys.readouterr().out
    assert "fix: tailbox parked" in screen and "expected:" not in screen


def test_a_finding_is_text_even_with_markup_and_escape_codes(capsys):
    print_report(build_report(build_snapshot(), [Finding("slot", "gap", "critical", "[bold]x\x1b[2J")]))
    assert r"[bold]x\x1b[2J" in capsys.readouterr().out


def test_help_lists_every_command_in_a_section_with_its_whole_summary():
    sections = read_help().partition("Set up:")[2]
    assert sorted(re.findall(r"^  (\w+) ", sections, re.MULTILINE)) == sorted(cli.commands)
    assert "..." not in sections


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (["parked", "list"], {"--consumer-database-url"}),
        (["relay"], {"--database-url", "--bootstrap-servers"}),
        (["doctor"], {"--database-url", "--bootstrap-servers", "--connect-url", "--connector-database-url"}),
    ],
)
def test_help_shows_only_the_addresses_that_a_command_uses(command, expected):
    assert set(re.findall(r"--[\w-]+-(?:url|servers)", read_help(*command))) == expected


def test_a_flag_that_help_omits_is_still_accepted():
    context = cli.commands["relay"].make_context("relay", ["--connect-url", "localhost:1"])
    assert context.params["TAILBOX_CONNECT_URL"] == "localhost:1"


@pytest.mark.parametrize(("text", "seconds"), [("36h", 129_600), ("unlimited", math.inf), (" Forever", math.inf)])
def test_retention_is_a_duration_or_unlimited(text, seconds):
    assert get_retention_seconds(Settings({"TAILBOX_RETENTION": text})) == seconds


@pytest.mark.parametrize("text", ["-1", "14", "never"])
def test_an_ambiguous_retention_is_refused_with_both_spellings(text):
    with pytest.raises(SetupError, match=r"14d.*unlimited"):
        get_retention_seconds(Settings({"TAILBOX_RETENTION": text}))


def test_history_keeps_the_latest_rates_and_drops_a_metric_that_is_gone():
    history = MetricHistory(length=2)
    for now, total in [(0, 0), (1, 5), (3, 25), (4, 26)]:
        history.add_snapshot(build_snapshot(record_counts={"order": total}), now)
    assert {series.label: series.values for series in history.list_series()}["published per second"] == (10, 1)
    history.add_snapshot(build_snapshot(record_counts=None), 5)
    assert "published per second" not in [series.label for series in history.list_series()]
