"""Measuring one row: build the contenders, check that they agree, and time them in turns."""

import gc
import random
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from bench import limits
from bench.contest import OURS, Case, Contender, Setting
from bench.timing import Run, in_cuda_graph, medians, seconds_for, waiter

# Loose, because the peers lose digits in (exp(z) - 1) / Λ. It tells one function from another, no more.
_AGREEMENT = {torch.float32: 5e-3, torch.bfloat16: 5e-2}
_ROUNDS = 7
LIMIT = "limit"


def random_shapes(case: Case, seed: int) -> list[tuple[int, ...]]:
    """Five shapes with each size drawn log-uniformly."""
    draw = random.Random(f"{case.name} {seed}")
    return [
        tuple(round(2 * (most / 2) ** draw.random()) for most in case.largest_random_shape) for _ in range(5)
    ]


def prepare(
    case: Case, setting: Setting, only: str | None = None
) -> tuple[Any, dict[str, Contender], dict[str, Any]]:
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
            if name == OURS:
                raise
            entries[name] = {"missing": f"{type(error).__name__}: {str(error).splitlines()[0][:200]}"}
        else:
            ready[name], entries[name] = contender, {"first_call": first_call}
    return contest, ready, entries


def _largest_gap(results: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    def real(tensor: Tensor) -> Tensor:
        return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor.float()

    pairs = zip(map(real, results), map(real, expected), strict=True)
    return float(torch.stack([(result - ours).norm() / ours.norm() for result, ours in pairs]).max())


def measure(case: Case, setting: Setting, sample_seconds: float) -> dict[str, Any]:
    """One row of the record. Times are in seconds."""
    gc.collect()
    device = setting.device
    contest, ready, entries = prepare(case, setting)
    wait = waiter(device)
    runs = {}
    for name, contender in ready.items():
        runs[name, "forward"] = Run(contender.forward, contender.wait or wait)
        runs[name, "train"] = Run(contender.train, contender.wait or wait)
    ours = ready[OURS]
    seconds_for(runs[OURS, "train"])
    entries[OURS]["peak_bytes"] = limits.peak_bytes(ours.train, device)
    limit = (
        limits.copy_of(contest.moved_bytes, device)
        if contest.moved_bytes
        else limits.products_of(ours.train, device)
    )
    runs[LIMIT, "train"] = Run(limit, wait)
    entries[LIMIT] = {"kind": "copy" if contest.moved_bytes else "products"}

    times = medians(runs, _ROUNDS, sample_seconds)
    if device.type == "cuda":
        # One graph at a time, since each keeps its own pool of memory.
        graphable = {name: contender for name, contender in ready.items() if contender.wait is None}
        for name, contender in {**graphable, LIMIT: Contender(limit, limit, list)}.items():
            try:
                repeats = 10 if times[name, "train"] < 2e-3 else 1
                times |= medians(
                    {(name, "graph"): _graphed(contender, wait, repeats)}, _ROUNDS, sample_seconds
                )
            except RuntimeError as error:
                if name == OURS:
                    raise
                entries[name]["no_graph"] = str(error).splitlines()[0][:200]
    for (name, phase), seconds in times.items():
        entries[name][phase] = seconds
    return {
        "case": case.name,
        "shape": setting.shape,
        "dtype": str(setting.dtype).removeprefix("torch."),
        "moved_bytes": contest.moved_bytes,
        "tensor_bytes": contest.tensor_bytes,
        LIMIT: entries.pop(LIMIT),
        "contenders": entries,
    }


def _graphed(contender: Contender, wait: Callable[[Any], Any], repeats: int) -> Run:
    if contender.graphed is None:
        return in_cuda_graph(contender.train, repeats)
    run = Run(contender.graphed(), wait)
    seconds_for(run, 5)  # past its warm-up and capture
    return run
