"""Wall-clock timing of several runs side by side."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch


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


def medians(runs: Mapping[Any, Run], rounds: int, sample_seconds: float) -> dict[Any, float]:
    """Each run's median time. The runs take turns, so that a drift in speed reaches them all."""
    calls = {}
    for name, run in runs.items():
        once = seconds_for(run)
        once = min(once, seconds_for(run)) if once < 0.5 else once
        calls[name] = max(1, round(sample_seconds / (once * run.repeats)))
    samples = [{name: seconds_for(run, calls[name]) for name, run in runs.items()} for _ in range(rounds)]
    return {name: statistics.median(sample[name] for sample in samples) for name in runs}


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
