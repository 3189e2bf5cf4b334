"""The chart that --chart draws."""

import statistics
from pathlib import Path

import matplotlib.pyplot as plt

PANELS = ("insert a row", "upsert a balance", "read, then write")


def draw_chart(samples: dict[str, dict[str, list[float]]], path: Path) -> None:
    figure, panels = plt.subplots(1, len(PANELS), figsize=(12, 3.2), layout="constrained")
    for panel, title in zip(panels, PANELS, strict=True):
        rates = sorted(
            (statistics.median(values), name) for name, values in samples[title].items() if "baseline" not in name
        )
        colours = ["#0b7285" if name.startswith("tailbox") else "#adb5bd" for _, name in rates]
        bars = panel.barh([name for _, name in rates], [rate for rate, _ in rates], color=colours)
        panel.bar_label(bars, fmt="{:,.0f}", padding=3)
        panel.set(title=f"{title}, events/s", xticks=[], xlim=(0, rates[-1][0] * 1.25))
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)
