"""Timing the Triton kernels under other launch settings. Each op's `triton_plan` holds the winners."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

import ssmkernels
from bench.cases import fft_conv, s4d_conv, s5_scan, selective_scan
from bench.contest import Setting
from bench.suite import in_processes
from bench.timing import Run, in_cuda_graph, medians, waiter
from ssmkernels.ops.s4d_conv import triton as s4d_launches
from ssmkernels.ops.s4d_conv import triton_plan as s4d_plan
from ssmkernels.ops.s4d_kernel import triton as filter_launches
from ssmkernels.ops.s4d_kernel import triton_plan as filter_plan
from ssmkernels.ops.s4d_kernel.triton_modes import STEPS, THREADS
from ssmkernels.ops.s5_scan import triton as s5_launches
from ssmkernels.ops.s5_scan import triton_plan as s5_plan
from ssmkernels.ops.selective_scan import triton as selective_launches
from ssmkernels.ops.selective_scan import triton_plan as selective_plan


class _Op(NamedTuple):
    function: Callable[..., Any]
    make_inputs: Callable[[Setting], tuple[Any, Tensor]]  # the arguments, and the output's gradient
    tiny_shape: tuple[int, ...]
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


def _s4d_inputs(setting: Setting) -> tuple[Any, Tensor]:
    u, gate, d_out = fft_conv.make_sequences(setting)
    return [u, gate, *s4d_conv.make_modes(setting.shape[2], setting.shape[3], setting.device)], d_out


def _filter_inputs(setting: Setting) -> tuple[Any, Tensor]:
    (filters, length, channels, modes), device, _ = setting
    A, C, step = s4d_conv.make_modes(channels, modes, device)
    return [A, C, step.repeat(filters, 1), length], torch.randn(filters, channels, length, device=device)


def _s4d_threads_and_tiles(shape: tuple[int, ...], tiling: Any) -> tuple[int, int]:
    return shape[0] * shape[2] * THREADS.value, -(-shape[1] // (tiling.chunks * STEPS.value))


_OPS = {
    "s5_scan": _Op(
        ssmkernels.s5_scan,
        s5_scan.make_inputs,
        s5_scan.CASE.tiny_shape,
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
        selective_scan.make_inputs,
        selective_scan.CASE.tiny_shape,
        selective_launches,
        [*selective_scan.SHAPES, (2, 2048, 2048, 16), (3, 2048, 2048, 16)],
        _selective_tilings,
        lambda shape, tile: (shape[0] * shape[2] * tile.rows, -(-shape[1] // selective_plan.CHUNK_STEPS)),
        lambda tiling, width, state, lean: tiling if lean else tiling._replace(depth=1),
    ),
    "s4d_conv": _Op(
        lambda u, gate, *modes: ssmkernels.s4d_conv(u, *modes, gate=gate),
        _s4d_inputs,
        (1, 37, 2, 4),
        s4d_launches,
        [(128, 1280, 384, 32), (64, 1024, 768, 32), (64, 4096, 768, 32), (1, 65536, 16, 32)],
        lambda _: [s4d_plan.Tiling(*sizes) for sizes in ((32, 3), (32, 2), (16, 3), (16, 4), (64, 2))],
        _s4d_threads_and_tiles,
        lambda tiling, *_: tiling,
    ),
    "s4d_kernel": _Op(
        ssmkernels.s4d_kernel,
        _filter_inputs,
        (1, 37, 2, 4),
        filter_launches,
        [(12, 1280, 384, 32), (1, 16384, 64, 32)],
        lambda _: [filter_plan.Tiling(chunks) for chunks in (32, 16, 64)],
        _s4d_threads_and_tiles,
        lambda tiling: tiling,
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
    inputs, d_out = op.make_inputs(setting)
    leaves = [tensor.requires_grad_() for tensor in inputs if isinstance(tensor, Tensor)]
    return {
        "forward": lambda: op.function(*inputs),
        "train": lambda: torch.autograd.grad(op.function(*inputs), leaves, d_out),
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
        for shape in ([op.tiny_shape] if tiny else op.shapes)
    ]
    if not tiny:
        trials.append(("s5_scan", Setting(s5_scan.SHAPES[3], device, torch.float32)))
        # These compile the same kernels as the trials.
        examples = {(name, setting._replace(shape=(1, 4096, *setting.shape[2:]))) for name, setting in trials}
        in_processes(
            _compile_ahead,
            [
                (name, example, tiling)
                for name, example in examples
                for tiling in _OPS[name].tilings(example.shape)
            ],
        )
    return [{"op": name, **_fastest(_OPS[name], setting, tiny, keep)} for name, setting in trials]
