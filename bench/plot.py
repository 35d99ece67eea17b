"""The README's plot: each row's speed over its fastest peer."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from bench.report import PHASES, speedup

_COLOURS = {"train": "#3b6ea5", "graph": "#e0a030"}


def draw(records: Sequence[Mapping[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(6 * len(records), 5), layout="constrained")
    for axes, record in zip(figure.subplots(1, len(records), squeeze=False)[0], records, strict=True):
        # The first dtype is the one that the device's targets are for.
        rows = [row for row in record["rows"] if row["dtype"] == record["rows"][0]["dtype"]]
        phases = [phase for phase in PHASES if phase in rows[0]["limit"]]
        height = 0.8 / len(phases)
        for i, phase in enumerate(phases):
            places = [place - 0.4 + (i + 0.5) * height for place in range(len(rows))]
            ratios = [speedup(row, phase) or float("nan") for row in rows]
            bars = axes.barh(
                places, [ratio - 1 for ratio in ratios], height, 1, color=_COLOURS[phase], label=PHASES[phase]
            )
            axes.bar_label(bars, [f"{ratio:.1f}×" for ratio in ratios], padding=2, fontsize=8)
        axes.set_yticks(
            range(len(rows)), [f"{row['case']} {tuple(row['shape'])}" for row in rows], fontsize=9
        )
        axes.set(xscale="log", xlabel="Speed over the fastest peer, forward with backward")
        axes.set_title(f"{record['device']}, {rows[0]['dtype']}", fontsize=10)
        axes.xaxis.set_major_formatter("{x:g}×")
        axes.axvline(1, color="black", linewidth=0.8)
        axes.use_sticky_edges = False
        axes.margins(x=0.15, y=0.02)
        axes.invert_yaxis()
        if len(phases) > 1:
            axes.legend()
    figure.savefig(path, dpi=110)
