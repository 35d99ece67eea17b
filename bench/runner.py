"""Measuring one row: build the contenders, check that they agree, and time them in turns."""

import gc
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from bench import limits
from bench.contest import OURS, Case, Contender, Contest, Setting, Target, is_peer, variant
from bench.timing import Run, in_cuda_graph, medians, seconds_for, waiter

# Loose, because the peers lose digits in (exp(z) - 1) / Λ. It tells one function from another, no more.
_AGREEMENT = {torch.float32: 5e-3, torch.bfloat16: 5e-2}
_ROUNDS, _BRIEF_ROUNDS = 7, 5
# A peer's call that takes this long, and this many times the fastest peer's, is timed only once.
_HOPELESS_SECONDS, _HOPELESS_RATIO = 0.2, 2.5
# A peer with a target of its own is spared that, up to this time.
_LONGEST_REPEATED_SECONDS = 3
LIMIT = "limit"
GRAPH_PHASES = {"forward": "forward_graph", "train": "graph"}


def random_shapes(case: Case, seed: int) -> list[tuple[int, ...]]:
    """Five shapes with each size drawn log-uniformly. A size of 1 stays 1."""
    draw = random.Random(f"{case.name} {seed}")
    shapes = [
        tuple(min(most, round(2 * (most / 2) ** draw.random())) for most in case.largest_random_shape)
        for _ in range(5)
    ]
    return list(map(case.make_possible, shapes))


def prepare(
    case: Case, setting: Setting, only: str | None = None
) -> tuple[Contest, dict[str, Contender], dict[str, Any]]:
    """The contest, the contenders that run and agree with ours, and an entry for every contender."""
    torch.manual_seed(0)
    torch.compiler.reset()
    contest = case.build(setting)
    ready: dict[str, Contender] = {}
    entries: dict[str, Any] = {}
    expected: Sequence[Tensor] = ()
    for name, make in contest.contenders.items():
        if only not in (None, name):
            continue
        try:
            contender = make()
            start = time.perf_counter()
            results = [tensor.detach() for tensor in contender.results()]
            waiter(setting.device)(None)
            first_call = time.perf_counter() - start
            expected = expected or results
            if not (gap := _largest_gap(results, expected)) <= _AGREEMENT[setting.dtype]:
                raise ArithmeticError(f"its results differ from ours by {gap:.1e}")
        except Exception as error:
            if not is_peer(name):
                raise
            entries[name] = {"missing": _summary(error)}
        else:
            ready[name], entries[name] = contender, {"first_call": first_call}
    return contest, ready, entries


def _summary(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"


def _largest_gap(results: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    def real(tensor: Tensor) -> Tensor:
        return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor.float()

    pairs = zip(map(real, results), map(real, expected), strict=True)
    # At length 1, the gradient of the scan's A is zero.
    gaps = [(result - ours).norm() / ours.norm().clamp(min=1e-30) for result, ours in pairs]
    return float(torch.stack(gaps).max())


def measure(case: Case, setting: Setting, sample_seconds: float) -> dict[str, Any]:
    """One row of the record. Times are in seconds. With no `sample_seconds`, one round rehearses it."""
    gc.collect()
    device = setting.device
    contest, ready, entries = prepare(case, setting)
    runs = {
        (name, phase): Run(call, contender.wait or waiter(device))
        for name, contender in ready.items()
        for phase, call in (("forward", contender.forward), ("train", contender.train))
        if call
    }
    whole = "train" if ready[OURS].train else "forward"
    target = case.targets.get(device.type, Target())
    if case.brief and not target.forward:
        runs = {key: run for key, run in runs.items() if key[1] == whole or not is_peer(key[0])}
    ours = runs[OURS, whole]
    seconds_for(ours)
    entries[OURS]["peak_bytes"] = limits.peak_bytes(ours.call, device)
    limit = (
        limits.copy_of(contest.moved_bytes, device)
        if contest.moved_bytes
        else limits.products_of(contest.products or ours.call, device)
    )
    runs[LIMIT, whole] = Run(limit, waiter(device))
    entries[LIMIT] = {"kind": "copy" if contest.moved_bytes else "products"}
    for words, call in contest.yardsticks.items():
        runs[variant(words), whole], entries[variant(words)] = Run(call, waiter(device)), {}

    times = _time_once(runs, entries)
    runs = {key: runs[key] for key in times}
    rivals = set(_rivals(target, whole, times))
    contending = {key: run for key, run in runs.items() if key in rivals or not _is_hopeless(*key, times)}
    rounds = 1 if not sample_seconds else _BRIEF_ROUNDS if case.brief else _ROUNDS
    times |= medians(contending, rounds, sample_seconds, times)
    for (name, phase), seconds in times.items():
        entries[name][phase] = seconds

    if device.type == "cuda":
        phases = {whole, "forward"} if target.forward else {whole}
        # One graph at a time, since each keeps its own pool of memory.
        for (name, phase), run in runs.items():
            contender = ready.get(name, Contender(limit, limit, list))
            if phase not in phases or contender.wait:
                continue
            try:
                own_graph = contender.graphed if phase == "train" else None
                seconds = _seconds_in_graph(run, own_graph, times[name, phase], sample_seconds)
                entries[name][GRAPH_PHASES[phase]] = seconds
            except RuntimeError as error:
                if name == LIMIT or not is_peer(name):
                    raise
                entries[name]["no_graph"] = _summary(error)
    return {
        "case": case.name,
        "shape": setting.shape,
        "dtype": str(setting.dtype).removeprefix("torch."),
        "moved_bytes": contest.moved_bytes,
        "tensor_bytes": contest.tensor_bytes,
        "state_updates": contest.state_updates,
        LIMIT: entries.pop(LIMIT),
        "yardsticks": {words: entries.pop(variant(words)) for words in contest.yardsticks},
        "contenders": entries,
    }


def _time_once(runs: Mapping[tuple[str, str], Run], entries: dict[str, Any]) -> dict[tuple[str, str], float]:
    """A peer that had room for its check may have none beside the later contenders. It is then missing."""
    times = {}
    for (name, phase), run in runs.items():
        try:
            times[name, phase] = seconds_for(run)
        except torch.OutOfMemoryError as error:
            if name == LIMIT or not is_peer(name):
                raise
            entries[name] = {"missing": _summary(error)}
    return {key: seconds for key, seconds in times.items() if "missing" not in entries[key[0]]}


def _rivals(target: Target, phase: str, times: Mapping[tuple[str, str], float]) -> Iterator[tuple[str, str]]:
    """The fastest peer of each family that has a target of its own."""
    for family in target.against:
        keys = [key for key in times if key[0].startswith(family) and key[1] == phase]
        if keys and times[fastest := min(keys, key=times.__getitem__)] < _LONGEST_REPEATED_SECONDS:
            yield fastest


def _is_hopeless(name: str, phase: str, times: Mapping[tuple[str, str], float]) -> bool:
    peers = {key[0]: seconds for key, seconds in times.items() if key[1] == phase and is_peer(key[0])}
    peers.pop(LIMIT, None)
    return name in peers and peers[name] > max(_HOPELESS_SECONDS, _HOPELESS_RATIO * min(peers.values()))


def _seconds_in_graph(
    eager: Run, own_graph: Callable[[], Callable[[], Any]] | None, eager_seconds: float, sample_seconds: float
) -> float:
    if own_graph:
        run = Run(own_graph(), eager.wait)
        seconds_for(run, 5)  # past its warm-up and capture
    else:
        run = in_cuda_graph(eager.call, repeats=10 if eager_seconds < 2e-3 else 1)
    return medians({run: run}, _ROUNDS, sample_seconds)[run]
