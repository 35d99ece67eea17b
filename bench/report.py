"""A record as Markdown tables, with each target beside what was measured."""

import itertools
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tabulate import tabulate

from bench.cases import CASES
from bench.contest import OURS, Target
from bench.record import kernel_hashes

Row = Mapping[str, Any]
PHASES = {"train": "eager", "graph": "in CUDA graphs"}
_MOST_MEMORY = 1.5  # times the inputs, outputs and gradients


def fastest_peer(row: Row, phase: str) -> tuple[str, float] | None:
    """In the graph phase a peer may use a graph or not. JAX cannot, but dispatches a whole call at once."""
    times = {
        name: min(entry["train"], entry.get(phase, entry["train"]))
        for name, entry in row["contenders"].items()
        if name != OURS and "train" in entry
    }
    return min(times.items(), key=lambda item: item[1], default=None)


def speedup(row: Row, phase: str) -> float | None:
    peer = fastest_peer(row, phase)
    return peer and peer[1] / row["contenders"][OURS][phase]


def over_limit(row: Row, phase: str) -> float:
    return row["contenders"][OURS][phase] / row["limit"][phase]


def _time(seconds: float) -> str:
    factor, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{float(f'{seconds * factor:.3g}'):g} {unit}"


def _cells(row: Row, phase: str) -> dict[str, str]:
    ours, peer, ratio = row["contenders"][OURS], fastest_peer(row, phase), over_limit(row, phase)
    cells = {
        f"Shape ({CASES[row['case']].axes})": str(tuple(row["shape"])),
        "Forward": _time(ours["forward"]),
        "With backward": _time(ours[phase]),
        "Fastest peer": f"{peer[0]}, {_time(peer[1])}" if peer else "missing",
        "Ratio": f"{speedup(row, phase):.1f}×" if peer else "",
        "Limit": f"{1 / ratio:.0%} of a copy"
        if row["limit"]["kind"] == "copy"
        else f"{ratio:.2f}× its products",
        "Peak memory": f"{ours['peak_bytes'] / 1e6:.1f} MB",
        "First call": _time(ours["first_call"]),
    }
    eager_only = ("Forward", "Peak memory", "First call")
    return {name: text for name, text in cells.items() if phase == "train" or name not in eager_only}


def _verdicts(rows: Sequence[Row], phase: str, target: Target) -> Iterator[str]:
    def verdict(what: str, value: float, bound: float, form: str, at_most: bool = False) -> str:
        met = value <= bound if at_most else value >= bound
        goal = f"{'at most ' if at_most else ''}{form.format(bound)}"
        return f"- {what}: {form.format(value)}; target {goal}, {'met' if met else '**missed**'}."

    if ratios := [ratio for row in rows if (ratio := speedup(row, phase))]:
        yield verdict("Geometric mean", statistics.geometric_mean(ratios), target.mean, "{:.1f}×")
        if target.each:
            yield verdict("Least ratio", min(ratios), target.each, "{:.1f}×")
    for row in rows:
        shape = tuple(row["shape"])
        if target.most_over_products:
            what = f"Time over its products at {shape}"
            yield verdict(what, over_limit(row, phase), target.most_over_products, "{:.2f}×", at_most=True)
        if share := target.bandwidth_share.get(shape):
            yield verdict(f"Share of copy bandwidth at {shape}", 1 / over_limit(row, phase), share, "{:.0%}")
    if phase == "train" and rows[0]["tensor_bytes"]:
        # The inputs and the output's gradient, half of the tensors' bytes, exist before the call.
        most = max(0.5 + row["contenders"][OURS]["peak_bytes"] / row["tensor_bytes"] for row in rows)
        yield verdict(
            "Most memory over inputs, outputs and gradients", most, _MOST_MEMORY, "{:.2f}×", at_most=True
        )


def _absences(rows: Sequence[Row]) -> Iterator[str]:
    for row in rows:
        for name, entry in row["contenders"].items():
            for key, words in (("missing", "is missing"), ("no_graph", "has no graph")):
                if key in entry:
                    yield f"- {name} {words} at {tuple(row['shape'])}: {entry[key]}"


def markdown(record: Mapping[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in record["versions"].items() if version)
    lines = [f"# {record['device']}", "", f"{record['date']}, commit {record['commit']}; {versions}."]
    if changed := [
        name
        for name, digest in kernel_hashes(record["device_type"]).items()
        if record["kernels"].get(name) != digest
    ]:
        lines.append(f"Changed since this run: {'; '.join(changed)}.")
    if stages := record.get("stages"):
        lines += ["", *(f"- {name}: {outcome}" for name, outcome in stages.items())]
    for (name, dtype), group in itertools.groupby(
        record.get("rows", []), lambda row: (row["case"], row["dtype"])
    ):
        rows = list(group)
        for phase, words in PHASES.items():
            if phase in rows[0]["contenders"][OURS]:
                table = tabulate([_cells(row, phase) for row in rows], "keys", "github")
                verdicts = _verdicts(rows, phase, CASES[name].targets[record["device_type"]])
                lines += ["", f"## {name}, {dtype}, {words}", "", table, "", *verdicts]
        lines += _absences(rows)
    return "\n".join(lines) + "\n"
