"""Timing the Triton kernels under other launch settings. Each op's `triton_plan` holds the winners."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple
from unittest import mock

import torch

import ssmkernels
from bench.cases import s5_scan, selective_scan
from bench.contest import Setting
from bench.suite import in_processes
from bench.timing import Run, in_cuda_graph, medians, waiter
from ssmkernels.ops.s5_scan import triton as s5_launches
from ssmkernels.ops.s5_scan import triton_plan as s5_plan
from ssmkernels.ops.selective_scan import triton as selective_launches
from ssmkernels.ops.selective_scan import triton_plan as selective_plan


class _Op(NamedTuple):
    function: Callable[..., Any]
    case: ModuleType
    launches: ModuleType
    shapes: list[Any]
    tilings: Callable[[tuple[int, ...]], list[Any]]  # worth trying for a shape
    threads_and_tiles: Callable[[tuple[int, ...], Any], tuple[int, int]]  # when time is not shared
    choose_tiling: Callable[..., Any]  # takes a tiling, and then the arguments of the plan's own function


def _s5_tilings(shape: tuple[int, ...]) -> list[s5_plan.Tiling]:
    rows_for = {8: (8, 16, 32), 16: (4, 8, 16), 32: (1, 2, 4, 8, 16)}
    return [s5_plan.Tiling(rows, modes) for modes in rows_for for rows in rows_for[modes]]


def _selective_tilings(shape: tuple[int, ...]) -> list[selective_plan.Tiling]:
    if shape[2] == 1:
        return [selective_plan.Tiling(1, rows) for rows in (32, 64, 128, 256)]
    return [selective_plan.Tiling(32, *sizes) for sizes in ((4, 1), (4, 2), (4, 4), (2, 4), (8, 2))]


_OPS = {
    "s5_scan": _Op(
        ssmkernels.s5_scan,
        s5_scan,
        s5_launches,
        [*s5_scan.SHAPES, (96, 321, 64), (2048, 32, 64), (64, 1024, 256), (8, 4096, 64)],
        _s5_tilings,
        lambda shape, tile: (
            shape[0] * shape[2] * tile.rows,
            -(-shape[1] // (tile.rows * s5_plan.SEGMENT_STEPS)),
        ),
        lambda tiling, *_: tiling,
    ),
    "selective_scan": _Op(
        functools.partial(ssmkernels.selective_scan_fn, delta_softplus=True),
        selective_scan,
        selective_launches,
        [*selective_scan.SHAPES, (2, 2048, 2048, 16), (3, 2048, 2048, 16)],
        _selective_tilings,
        lambda shape, tile: (shape[0] * shape[2] * tile.rows, -(-shape[1] // selective_plan.CHUNK_STEPS)),
        lambda tiling, width, state, lean: tiling if lean else tiling._replace(depth=1),
    ),
}


@contextlib.contextmanager
def _launched_as(op: _Op, tiling: Any, spans: int) -> Iterator[None]:
    choices = {"choose_tiling": functools.partial(op.choose_tiling, tiling), "count_spans": lambda *_: spans}
    with mock.patch.dict(vars(op.launches.triton_plan), choices), ssmkernels.backend("triton"):
        op.launches.make_plan.cache_clear()
        yield
    op.launches.make_plan.cache_clear()


def _passes(op: _Op, setting: Setting) -> dict[str, Callable[[], Any]]:
    inputs, d_out = op.case.make_inputs(setting)
    leaves = [tensor.requires_grad_() for tensor in inputs]
    return {
        "forward": lambda: op.function(*leaves),
        "train": lambda: torch.autograd.grad(op.function(*leaves), leaves, d_out),
    }


def _compile_ahead(name: str, setting: Setting, tiling: Any) -> None:
    with _launched_as(_OPS[name], tiling, 2):
        _passes(_OPS[name], setting)["train"]()


def _span_choices(threads: int, tiles: int) -> list[int]:
    return [1, *(2**n for n in range(1, 9) if 2**n <= tiles and 16_384 <= threads * 2**n <= 131_072)]


def _fastest(op: _Op, setting: Setting, tiny: bool, keep: int) -> dict[str, Any]:
    def as_run(call: Callable[[], Any]) -> Run:
        return in_cuda_graph(call, 10) if setting.device.type == "cuda" else Run(call, waiter(setting.device))

    passes = _passes(op, setting)
    forward, backward = {}, {}
    for tiling in op.tilings(setting.shape)[: 1 if tiny else None]:
        for spans in _span_choices(*op.threads_and_tiles(setting.shape, tiling)):
            with _launched_as(op, tiling, spans):
                times = medians(
                    {name: as_run(call) for name, call in passes.items()}, 3, 0 if tiny else 0.001
                )
            label = f"{tuple(tiling)}, {spans} spans"
            forward[label], backward[label] = times["forward"], times["train"] - times["forward"]
    best = [dict(sorted(times.items(), key=lambda item: item[1])[:keep]) for times in (forward, backward)]
    return {"shape": setting.shape, "dtype": str(setting.dtype), "forward": best[0], "backward": best[1]}


def run(device: torch.device, tiny: bool = False, keep: int = 3) -> list[dict[str, Any]]:
    """For each shape, the `keep` fastest settings of the forward and of the backward pass, in CUDA graphs."""
    trials = [
        (name, Setting(shape, device, torch.bfloat16))
        for name, op in _OPS.items()
        for shape in ([op.case.CASE.tiny_shape] if tiny else op.shapes)
    ]
    if not tiny:
        trials.append(("s5_scan", Setting(s5_scan.SHAPES[3], device, torch.float32)))
        # The batch and the length choose no kernel.
        examples = {(name, setting._replace(shape=(1, 1024, *setting.shape[2:]))) for name, setting in trials}
        in_processes(
            _compile_ahead,
            [
                (name, example, tiling)
                for name, example in examples
                for tiling in _OPS[name].tilings(example.shape)
            ],
        )
    return [{"op": name, **_fastest(_OPS[name], setting, tiny, keep)} for name, setting in trials]
