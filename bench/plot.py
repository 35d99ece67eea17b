"""The README's plot: each row's speed over its fastest peer."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.report import PHASES, speedup, targets_of

_COLOURS = {"forward": "#8fb8de", "train": "#3b6ea5", "forward_graph": "#f0d090", "graph": "#e0a030"}


def draw(records: Sequence[Mapping[str, Any]], path: Path) -> None:
    # The first dtype is the one that the device's targets are for.
    tables = [[row for row in each["rows"] if row["dtype"] == each["rows"][0]["dtype"]] for each in records]
    figure = Figure(figsize=(8 * len(records), 1.2 + 0.28 * max(map(len, tables))), layout="constrained")
    for axes, record, rows in zip(
        figure.subplots(1, len(records), squeeze=False)[0], records, tables, strict=True
    ):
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
