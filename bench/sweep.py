"""Timing the S5 kernels under other launch settings. `triton_plan` holds the winners."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

import ssmkernels
from bench.cases.s5_scan import CASE, SHAPES, make_inputs
from bench.contest import Setting
from bench.suite import in_processes
from bench.timing import Run, in_cuda_graph, medians, waiter
from ssmkernels.ops.s5_scan import triton as launches
from ssmkernels.ops.s5_scan import triton_plan
from ssmkernels.ops.s5_scan.triton_plan import Tiling

TILINGS = [
    *(Tiling(rows, 8) for rows in (8, 16, 32)),
    *(Tiling(rows, 16) for rows in (4, 8, 16)),
    *(Tiling(rows, 32) for rows in (1, 2, 4, 8, 16)),
]
_SHAPES = [*SHAPES, (96, 321, 64), (2048, 32, 64), (64, 1024, 256), (8, 4096, 64)]


@contextlib.contextmanager
def _launched_as(tiling: Tiling, spans: int) -> Iterator[None]:
    with (
        mock.patch.multiple(triton_plan, choose_tiling=lambda *_: tiling, count_spans=lambda *_: spans),
        ssmkernels.backend("triton"),
    ):
        launches.make_plan.cache_clear()
        yield
    launches.make_plan.cache_clear()


def _passes(setting: Setting) -> dict[str, Callable[[], Any]]:
    inputs, d_out = make_inputs(setting)
    leaves = [tensor.requires_grad_() for tensor in inputs]
    return {
        "forward": lambda: ssmkernels.s5_scan(*leaves),
        "train": lambda: torch.autograd.grad(ssmkernels.s5_scan(*leaves), leaves, d_out),
    }


def _compile_ahead(setting: Setting, tiling: Tiling) -> None:
    with _launched_as(tiling, 2):
        _passes(setting)["train"]()


def _span_choices(setting: Setting, tiling: Tiling) -> list[int]:
    batch, length, state = setting.shape
    threads, tiles = batch * state * tiling.rows, -(-length // (tiling.rows * triton_plan.SEGMENT_STEPS))
    return [
        1,
        *(n for n in (2, 4, 8, 16, 32, 64, 128, 256) if n <= tiles and 16_384 <= threads * n <= 131_072),
    ]


def run(device: torch.device, tiny: bool = False, keep: int = 3) -> list[dict[str, Any]]:
    """For each shape, the `keep` fastest settings of the forward and of the backward pass, in CUDA graphs."""
    settings = [Setting(shape, device, torch.bfloat16) for shape in ([CASE.tiny_shape] if tiny else _SHAPES)]
    tilings = TILINGS[:1] if tiny else TILINGS
    if not tiny:
        settings.append(Setting(SHAPES[3], device, torch.float32))
        kinds = {(setting.shape[2], setting.dtype) for setting in settings}
        examples = [Setting((1, 1024, state), device, dtype) for state, dtype in kinds]
        in_processes(_compile_ahead, itertools.product(examples, tilings))

    def as_run(call: Callable[[], Any]) -> Run:
        return in_cuda_graph(call, 10) if device.type == "cuda" else Run(call, waiter(device))

    results = []
    for setting in settings:
        passes = _passes(setting)
        forward, backward = {}, {}
        for tiling in tilings:
            for spans in _span_choices(setting, tiling):
                with _launched_as(tiling, spans):
                    times = medians(
                        {name: as_run(call) for name, call in passes.items()}, 3, 0 if tiny else 0.001
                    )
                label = f"{tuple(tiling)}, {spans} spans"
                forward[label], backward[label] = times["forward"], times["train"] - times["forward"]
        best = [dict(sorted(times.items(), key=lambda item: item[1])[:keep]) for times in (forward, backward)]
        results.append(
            {"shape": setting.shape, "dtype": str(setting.dtype), "forward": best[0], "backward": best[1]}
        )
    return results
