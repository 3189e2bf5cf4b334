"""A finding, and the report that combines many."""

from collections.abc import Iterable
from typing import Literal

import msgspec

from tailbox_cli.diagnostics.snapshot import PipelineSnapshot

type Level = Literal["ok", "warning", "unknown", "critical"]

STAGES = ("slot", "connector", "relay", "topic", "consumer")
# The exit codes of monitoring plugins, in order of severity.
EXIT_CODES: frozendict[Level, int] = frozendict({"ok": 0, "warning": 1, "unknown": 3, "critical": 2})


class Finding(msgspec.Struct):
    stage: str
    check: str
    level: Level
    found: str
    fix: str | None = None
    expected: str | None = None  # only where there is a value to state that `found` does not imply
    consumer: str | None = None

    @property
    def summary(self) -> str:
        parts = (self.found, self.expected and f"Expected: {self.expected}", self.fix and f"Fix: {self.fix}")
        return ". ".join(filter(None, parts))


class Report(msgspec.Struct):
    status: Level
    first_broken_stage: str | None
    findings: list[Finding]
    snapshot: PipelineSnapshot

    @property
    def problems(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.level != "ok"]

    @property
    def stage_levels(self) -> dict[str, Level]:
        """The worst level of each stage that has findings, in pipeline order."""
        stages = dict.fromkeys(finding.stage for finding in self.findings)
        return {stage: get_worst_level(f for f in self.findings if f.stage == stage) for stage in stages}

    def get_consumer_level(self, consumer: str) -> Level:
        return get_worst_level(finding for finding in self.findings if finding.consumer == consumer)


def build_finding(
    stage: str, check: str, found: str, *, is_ok: object, level: Level, fix: str, expected: str | None = None
) -> Finding:
    """A finding at `level` with its fix, or one at level ok if `is_ok`."""
    return Finding(stage, check, "ok", found) if is_ok else Finding(stage, check, level, found, fix, expected)


def get_worst_level(findings: Iterable[Finding]) -> Level:
    return max((finding.level for finding in findings), key=list(EXIT_CODES).index, default="ok")


def build_report(snapshot: PipelineSnapshot, findings: Iterable[Finding]) -> Report:
    errors = [Finding(error.stage, "reachable", "unknown", error.message) for error in snapshot.errors]
    ordered = sorted([*errors, *findings], key=lambda finding: STAGES.index(finding.stage))
    status = get_worst_level(ordered)
    # A slot that is filling up is a symptom wherever a later stage has stopped reading it.
    causes_first = sorted(ordered, key=lambda finding: finding.check == "room")
    broken_stage = next((finding.stage for finding in causes_first if finding.level == status != "ok"), None)
    return Report(status, broken_stage, ordered, snapshot)
