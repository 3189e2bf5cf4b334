"""The drill's results as Markdown, for docs/guarantees.md."""

import statistics

from drill.checker import Counts
from drill.environment import RunResult
from drill.schedule import LASTING_FAULTS
from lab.markdown import format_table


def _format_counts(results: list[RunResult]) -> str:
    def build_row(title: str, results: list[RunResult]) -> list[str]:
        counts = sum((result.counts for result in results), Counts())
        fault_count = sum(len(seconds) for result in results for seconds in result.recovery_seconds.values())
        numbers = (counts.expected, counts.lost, counts.doubled, counts.out_of_order, counts.applied_but_rolled_back)
        return [title, *(f"{number:,}" for number in (fault_count, *numbers))]

    header = ["run", "faults", "events", "lost", "doubled", "out of order", "applied although rolled back"]
    return format_table(header, [*(build_row(str(r.config), [r]) for r in results), build_row("all", results)])


def _format_recovery_times(results: list[RunResult]) -> str:
    rows = []
    for name in LASTING_FAULTS:
        if seconds := [value for result in results for value in result.recovery_seconds.get(name, [])]:
            rows.append([name, str(len(seconds)), f"{statistics.median(seconds):.0f}", f"{max(seconds):.0f}"])
    return format_table(["lasting fault", "times", "median recovery, s", "longest, s"], rows)


def _format_healthy_waits(results: list[RunResult]) -> str:
    names = dict.fromkeys(name for result in results for name in result.healthy_wait_seconds)
    rows = [[name, f"{max(result.healthy_wait_seconds.get(name, 0) for result in results):.1f}"] for name in names]
    return format_table(["during", "longest wait of a healthy aggregate, s"], rows) if rows else ""


def format_report(results: list[RunResult]) -> str:
    total = sum((result.counts for result in results), Counts())
    reminders = (
        f"Of {total.scheduled:,} scheduled events, {total.cancelled:,} were cancelled. {total.early} were delivered "
        f"early, and {total.delivered_but_cancelled} after a successful cancellation."
    )
    sections = (_format_counts(results), reminders, _format_recovery_times(results), _format_healthy_waits(results))
    return "\n\n".join(filter(None, sections))
