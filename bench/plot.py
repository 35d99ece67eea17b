"""The README's plot: each row's speed over its fastest peer."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.report import PHASES, speedup, targets_of

_COLOURS = {"forward": "#8fb8de", "train": "#3b6ea5", "forward_graph": "#f0d090", "graph": "#e0a030"}


def draw(records: Sequence[Mapping[str, Any]], path: Path) -> None:
    """Two panels side by side for each record."""
    panels = [(record, rows) for record in records for rows in _halves(record["rows"])]
    height = 1.2 + 0.28 * max(len(rows) for _, rows in panels)
    figure = Figure(figsize=(14, height * len(records)), layout="constrained")
    grid = figure.subplots(len(records), 2, sharex=True, squeeze=False)
    for axes, (record, rows) in zip(grid.flat, panels, strict=True):
        if not rows:
            axes.remove()
            continue
        _draw_bars(axes, rows, record["device_type"])
        labels = [f"{row['case']} {tuple(row['shape'])}" for row in rows]
        axes.set_yticks(range(len(rows)), labels, fontsize=9)
        axes.set(xscale="log", xlabel="Speed over the fastest peer")
        axes.set_title(f"{record['device']}, {rows[0]['dtype']}", fontsize=10)
        axes.xaxis.set_major_formatter("{x:g}×")
        axes.axvline(1, color="black", linewidth=0.8)
        axes.use_sticky_edges = False
        axes.margins(x=0.15, y=0.01)
        axes.invert_yaxis()
        axes.legend(fontsize=8)
    figure.savefig(path, dpi=110)


def _halves(rows: Sequence[Mapping[str, Any]]) -> list[Sequence[Mapping[str, Any]]]:
    """The rows in the first dtype, which the device's targets are for, divided between two cases."""
    rows = [row for row in rows if row["dtype"] == rows[0]["dtype"]]
    starts = [i for i in range(1, len(rows)) if rows[i]["case"] != rows[i - 1]["case"]]
    cut = min(starts, key=lambda start: abs(2 * start - len(rows)), default=len(rows))
    return [rows[:cut], rows[cut:]]


def _draw_bars(axes: Axes, rows: Sequence[Mapping[str, Any]], device_type: str) -> None:
    labels = dict(PHASES)
    for place, row in enumerate(rows):
        phases = targets_of(row, device_type)
        height = 0.86 / len(phases)
        for i, phase in enumerate(phases):
            middle = place - 0.43 + (i + 0.5) * height
            if (ratio := speedup(row, phase)) is None:
                axes.text(1.05, middle, "no peer ran", va="center", fontsize=7)
                continue
            bar = axes.barh(middle, ratio - 1, height, 1, color=_COLOURS[phase], label=labels.pop(phase, ""))
            axes.bar_label(bar, [f"{ratio:.1f}×"], padding=2, fontsize=7)
