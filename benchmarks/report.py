"""Running contenders in turn, and reporting their medians and ratios."""

import statistics
from collections.abc import Callable, Mapping

from lab.markdown import format_table


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.2f}"


def _format_samples(values: list[float]) -> str:
    spread = f" [{_format_number(min(values))}, {_format_number(max(values))}]" if len(values) > 1 else ""
    return _format_number(statistics.median(values)) + spread


class Report:
    def __init__(self, round_count: int) -> None:
        self.round_count = round_count
        self.samples: dict[str, dict[str, list[float]]] = {}  # by title, then by contender
        self.missed_targets: list[str] = []
        self._title = self._unit = ""
        self._comparisons: list[list[str]] = []

    def record(self, title: str, unit: str, samples: dict[str, list[float]]) -> dict[str, float]:
        """Print the samples, and return their medians. Comparisons that follow refer to them."""
        self.samples[title], self._title, self._unit = samples, title, unit
        print(f"\n{title} ({unit}): median [lowest, highest]")
        for name, values in samples.items():
            print(f"  {name:36} {_format_samples(values)}", flush=True)
        return {name: statistics.median(values) for name, values in samples.items()}

    def alternate(self, title: str, unit: str, runs: Mapping[str, Callable[[], float]]) -> dict[str, float]:
        samples: dict[str, list[float]] = {name: [] for name in runs}
        for round_index in range(self.round_count):
            for name in reversed(runs) if round_index % 2 else runs:
                samples[name].append(runs[name]())
        return self.record(title, unit, samples)

    def check_target(
        self, description: str, value: float, *, at_least: float = 0, at_most: float | None = None
    ) -> None:
        if not at_least and at_most is None:
            print(f"         {description}: {value:.2f}", flush=True)
            return
        is_met = value >= at_least if at_most is None else value <= at_most
        self.missed_targets += [] if is_met else [f"{self._title}: {description}"]
        target = f"at least {at_least:g}" if at_most is None else f"at most {at_most:g}"
        print(f"  {'met   ' if is_met else 'MISSED'} {description}: {value:.2f} ({target})", flush=True)

    def compare(self, name: str, *other_names: str, **target: float) -> None:
        """Compare one contender with the highest of the others that were run."""
        samples = self.samples[self._title]
        if measured_names := [other for other in other_names if other in samples]:
            other = max(measured_names, key=lambda other: statistics.median(samples[other]))
            ratio = statistics.median(samples[name]) / statistics.median(samples[other])
            self.check_target(f"{name} over {other}", ratio, **target)
            title = self._title if name == "tailbox" else f"{self._title}, {name}"
            against = f"{_format_samples(samples[other])} {other}"
            self._comparisons.append([title, self._unit, _format_samples(samples[name]), against, f"{ratio:.2f}"])

    def format_summary(self) -> str:
        table = format_table(["row", "unit", "tailbox", "against", "ratio"], self._comparisons)
        missed = "".join(f"\n  {target}" for target in self.missed_targets)
        return f"{table}\n\n{f'Missed:{missed}' if missed else 'Every target that was measured is met.'}"
