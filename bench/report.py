"""A record as Markdown tables, with each target beside what was measured."""

import itertools
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tabulate import tabulate

from bench.cases import CASES
from bench.contest import OURS, Target, is_peer, variant
from bench.record import changed_kernels, installed_versions
from bench.runner import GRAPH_PHASES

Row = Mapping[str, Any]
PHASES = {
    "forward": "forward",
    "train": "with backward",
    "forward_graph": "forward, in CUDA graphs",
    "graph": "with backward, in CUDA graphs",
}
_EAGER = {graph: eager for eager, graph in GRAPH_PHASES.items()}


def targets_of(row: Row, device_type: str) -> dict[str, Target]:
    """The phases that are reported for a row, each with its target."""
    target, ours = CASES[row["case"]].targets[device_type], row["contenders"][OURS]
    eager = {"forward": target.forward, "train": target} if "train" in ours else {"forward": target}
    targets = {phase: goal for phase, goal in eager.items() if goal}
    in_graphs = {GRAPH_PHASES[phase]: goal for phase, goal in targets.items() if GRAPH_PHASES[phase] in ours}
    return {phase: Target() if goal.graphs_only else goal for phase, goal in targets.items()} | in_graphs


def fastest_peer(row: Row, phase: str, family: str = "") -> tuple[str, float] | None:
    """In a graph phase a peer may use a graph or not. JAX cannot, but dispatches a whole call at once."""
    eager = _EAGER.get(phase, phase)
    times = {
        name: min(entry[eager], entry.get(phase, entry[eager]))
        for name, entry in row["contenders"].items()
        if is_peer(name) and name.startswith(family) and eager in entry
    }
    return min(times.items(), key=lambda item: item[1], default=None)


def speedup(row: Row, phase: str, name: str = OURS, family: str = "") -> float | None:
    peer, ours = fastest_peer(row, phase, family), row["contenders"].get(name, {}).get(phase)
    return peer[1] / ours if peer and ours else None


def over_limit(row: Row, phase: str) -> float:
    return row["contenders"][OURS][phase] / row["limit"][phase]


def _ratio(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.{2 if ratio < 2 else 1}f}×"


def _time(seconds: float) -> str:
    factor, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{float(f'{seconds * factor:.3g}'):g} {unit}"


def _cells(row: Row, phase: str, target: Target, with_forward: bool) -> dict[str, str]:
    ours, peer = row["contenders"][OURS], fastest_peer(row, phase)
    cells = {f"Shape ({CASES[row['case']].axes})": str(tuple(row["shape"]))}
    if with_forward:
        cells["Forward alone"] = _time(ours["forward"])
    cells["Time"] = _time(ours[phase])
    cells["Fastest peer"] = f"{peer[0]}, {_time(peer[1])}" if peer else "missing"
    cells["Ratio"] = _ratio(speedup(row, phase))
    for family in target.against:
        rival = fastest_peer(row, phase, family)
        cells[family] = f"{_time(rival[1])}, {_ratio(rival[1] / ours[phase])}" if rival else "missing"
    for words, entry in row.get("yardsticks", {}).items():
        if phase in entry:
            cells[f"Time over that {words}"] = _ratio(ours[phase] / entry[phase])
    for name, entry in row["contenders"].items():
        if name != OURS and not is_peer(name):
            parts = (_time(entry[phase]), _ratio(speedup(row, phase, name)))
            cells[name.removeprefix(variant(""))] = ", ".join(filter(None, parts))
    if phase in row["limit"]:
        ratio, by_memory = over_limit(row, phase), row["limit"]["kind"] == "copy"
        cells["Limit"] = f"{1 / ratio:.0%} of a copy" if by_memory else f"{ratio:.2f}× its products"
        if phase not in _EAGER:
            cells["Peak memory"] = f"{ours['peak_bytes'] / 1e6:.1f} MB"
            cells["First call"] = _time(ours["first_call"])
    return cells


def _verdict(
    what: str, value: float, bound: float, form: Callable[[float], str], at_most: bool = False
) -> str:
    met = value <= bound if at_most else value >= bound
    goal = f"{'at most ' if at_most else ''}{form(bound)}"
    return f"- {what}: {form(value)}; target {goal}, {'met' if met else '**missed**'}."


def _ratio_verdicts(rows: Sequence[Row], phase: str, target: Target, family: str = "") -> Iterator[str]:
    against = f" against {family}" if family else ""
    for name, mean in {OURS: target.mean, **target.variants}.items():
        ratios = [ratio for row in rows if (ratio := speedup(row, phase, name, family))]
        if ratios and mean:
            what = f"Geometric mean{against}{name.removeprefix(OURS)}"
            yield _verdict(what, statistics.geometric_mean(ratios), mean, _ratio)
        if ratios and name == OURS and target.each:
            yield _verdict(f"Least ratio{against}", min(ratios), target.each, _ratio)


def _speed_verdicts(rows: Sequence[Row], phase: str, target: Target) -> Iterator[str]:
    for family, goal in {"": target, **target.against}.items():
        yield from _ratio_verdicts(rows, phase, goal, family)
    if most := target.mean_over_products:
        mean = statistics.geometric_mean(over_limit(row, phase) for row in rows)
        yield _verdict("Geometric mean of time over its products", mean, most, _ratio, at_most=True)
    for row in rows:
        shape = tuple(row["shape"])
        if most := target.most_over_products:
            what = f"Time over its products at {shape}"
            yield _verdict(what, over_limit(row, phase), most, _ratio, at_most=True)
        if share := target.bandwidth_share.get(shape):
            what = f"Share of copy bandwidth at {shape}"
            yield _verdict(what, 1 / over_limit(row, phase), share, "{:.0%}".format)
        if (most := target.most_seconds.get(shape)) and row["dtype"] == "bfloat16":
            yield _verdict(f"Time at {shape}", row["contenders"][OURS][phase], most, _time, at_most=True)


def _memory_verdicts(rows: Sequence[Row], target: Target) -> Iterator[str]:
    if not rows[0]["tensor_bytes"]:
        return
    # The inputs and the output's gradient, half of the tensors' bytes, exist before the call.
    extras = [(row["contenders"][OURS]["peak_bytes"] - row["tensor_bytes"] / 2, row) for row in rows]
    if bound := target.most_bytes_per_update:
        for extra, row in extras:
            what = f"Extra bytes for each state update at {tuple(row['shape'])}"
            yield _verdict(what, extra / row["state_updates"], bound, "{:.2f}".format, at_most=True)
    else:
        most = max(1 + extra / row["tensor_bytes"] for extra, row in extras)
        yield _verdict(
            "Most memory over inputs, outputs and gradients", most, target.most_memory, _ratio, at_most=True
        )


def _absences(rows: Sequence[Row]) -> Iterator[str]:
    for row in rows:
        for name, entry in row["contenders"].items():
            for key, words in (("missing", "is missing"), ("no_graph", "has no graph")):
                if key in entry:
                    yield f"- {name} {words} at {tuple(row['shape'])}: {entry[key]}"


def _paragraph(lines: list[str]) -> list[str]:
    return ["", *lines] if lines else []


def markdown(record: Mapping[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in installed_versions(record).items())
    lines = [f"# {record['device']}", "", f"{record['date']}, commit {record['commit']}; {versions}."]
    if changed := changed_kernels(record):
        lines.append(f"Changed since this run: {'; '.join(changed)}.")
    if stages := record.get("stages"):
        lines += ["", *(f"- {name}: {outcome}" for name, outcome in stages.items())]
    for (name, dtype), group in itertools.groupby(
        record.get("rows", []), lambda row: (row["case"], row["dtype"])
    ):
        rows = list(group)
        targets = targets_of(rows[0], record["device_type"])
        for phase, target in targets.items():
            with_forward = phase == "train" and "forward" not in targets
            table = tabulate([_cells(row, phase, target, with_forward) for row in rows], "keys", "github")
            verdicts = list(_speed_verdicts(rows, phase, target))
            if phase == "train":
                verdicts += _memory_verdicts(rows, target)
            lines += ["", f"## {name}, {dtype}, {PHASES[phase]}", "", table, *_paragraph(verdicts)]
        lines += _paragraph(list(_absences(rows)))
        if note := CASES[name].notes.get(record["device_type"]):
            lines += ["", note]
    return "\n".join(lines) + "\n"
