"""Wall-clock timing of several runs side by side."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

_SLOW_SECONDS = 0.5  # Longer runs need no warming, and take part in every third round only.


class Run(NamedTuple):
    """Something to time. `wait` takes the last result and returns when all the work is done."""

    call: Callable[[], Any]
    wait: Callable[[Any], Any]
    repeats: int = 1  # how many times one call does the work


def waiter(device: torch.device) -> Callable[[Any], None]:
    return lambda _: torch.cuda.synchronize(device) if device.type == "cuda" else None


def seconds_for(run: Run, calls: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(calls - 1):
        run.call()
    run.wait(run.call())
    return (time.perf_counter() - start) / (calls * run.repeats)


def medians(
    runs: Mapping[Any, Run], rounds: int, sample_seconds: float, estimates: Mapping[Any, float] | None = None
) -> dict[Any, float]:
    """Each run's median time. The runs take turns, so that a drift in speed reaches them all.

    `estimates` are the times of one call of each, if those are already known.
    """
    once = dict(estimates or {name: seconds_for(run) * run.repeats for name, run in runs.items()})
    slow = {name for name in runs if once[name] > _SLOW_SECONDS}
    samples = {name: [once[name] / run.repeats] if name in slow else [] for name, run in runs.items()}
    for turn in range(rounds):
        for name, run in runs.items():
            if name not in slow:
                # Not counted: it refills the caches and the heap that the run before it emptied.
                once[name] = seconds_for(run) * run.repeats
            elif turn % 3 < 2:
                continue
            samples[name].append(seconds_for(run, math.ceil(sample_seconds / once[name]) or 1))
    return {name: statistics.median(times) for name, times in samples.items()}


def in_cuda_graph(call: Callable[[], Any], repeats: int = 1) -> Run:
    """`call` as a graph replay, which leaves out the cost of Python and of launches."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(repeats):
            call()
    return Run(graph.replay, lambda _: torch.cuda.synchronize(), repeats)
