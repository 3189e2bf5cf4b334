"""`doctor` and `health` for people: the list of findings, and the live view."""

import time
from collections.abc import Callable, Sequence
from itertools import groupby

from rich.console import Group, RenderableType
from rich.live import Live
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from tailbox_cli.diagnostics.findings import Finding, Report
from tailbox_cli.diagnostics.history import MetricHistory
from tailbox_cli.terminal.output import build_text, print_renderable

_LEVEL_STYLES = frozendict(ok="green", warning="yellow", unknown="magenta", critical="bold red")
_BARS = "▁▂▃▄▅▆▇█"
_SPARKLINE_LENGTH = 36


def _render_finding(finding: Finding) -> Text:
    text = Text.assemble(build_text(f"{finding.check}: ", "bold"), build_text(finding.found))
    if finding.expected:
        text.append(build_text(f"\nexpected: {finding.expected}", "dim"))
    if finding.fix:
        text.append(build_text(f"\nfix: {finding.fix}", "cyan"))
    return text


def _render_findings(findings: list[Finding]) -> Group:
    sections: list[RenderableType] = []
    for (stage, consumer), members in groupby(findings, lambda finding: (finding.stage, finding.consumer)):
        grid = Table.grid(padding=(0, 2))
        grid.add_column(width=10)
        grid.add_column(overflow="fold")
        for finding in members:
            grid.add_row(Text(f"  {finding.level}", _LEVEL_STYLES[finding.level]), _render_finding(finding))
        sections += [build_text(f"{stage} {consumer or ''}".strip(), "bold"), grid]
    return Group(*sections)


def _render_status(report: Report) -> Text:
    suffix = f": the first broken stage is the {report.first_broken_stage}" if report.first_broken_stage else ""
    return Text(report.status.upper() + suffix, _LEVEL_STYLES[report.status])


def print_report(report: Report) -> None:
    print_renderable(Group(_render_findings(report.findings), "", _render_status(report)))


def _format_sparkline(values: Sequence[float]) -> str:
    peak = max(values, default=0) or 1
    return "".join(_BARS[round(max(0, value) / peak * (len(_BARS) - 1))] for value in values).rjust(_SPARKLINE_LENGTH)


def _render_dashboard(report: Report, history: MetricHistory) -> Panel:
    stages = [Text(f"● {stage}", _LEVEL_STYLES[level]) for stage, level in report.stage_levels.items()]
    charts = Table.grid(padding=(0, 2))
    for justify in ("left", "left", "right"):
        charts.add_column(justify=justify)
    for series in history.list_series():
        sparkline = Text(_format_sparkline(series.values), "cyan")
        charts.add_row(build_text(series.label), sparkline, series.format_value(series.values[-1]))
    parts: list[RenderableType] = [Text("  ──▶  ").join(stages), "", charts, ""]
    if report.problems:
        parts += [_render_findings(report.problems), ""]
    title = build_text(f"{report.snapshot.name} · {time.strftime('%H:%M:%S')}")
    return Panel(Group(*parts, _render_status(report)), title=title, title_align="left", padding=(1, 2))


def watch_health(get_report: Callable[[], Report], interval_seconds: float) -> None:
    history = MetricHistory(_SPARKLINE_LENGTH)
    with Live(auto_refresh=False) as live:
        while True:
            report = get_report()
            history.add_snapshot(report.snapshot, time.monotonic())
            live.update(_render_dashboard(report, history), refresh=True)
            time.sleep(interval_seconds)
