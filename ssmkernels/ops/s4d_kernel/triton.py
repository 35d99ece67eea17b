"""The Triton back end of S4D's filter: its launches and their working memory."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from ssmkernels.backends.triton_launch import Launch
from ssmkernels.ops.fused import Outputs
from ssmkernels.ops.s4d_kernel import triton_plan, triton_shares
from ssmkernels.ops.s4d_kernel.problem import Gradients, Problem
from ssmkernels.ops.s4d_kernel.triton_kernels import s4d_filter, s4d_filter_gradients
from ssmkernels.ops.s4d_kernel.triton_modes import MODES, STEPS


class _Plan(NamedTuple):
    launch: Launch
    share_counts: tuple[int, int, int]  # of the gradients of A, C and step


def forward(problem: Problem, outputs: Outputs) -> None:
    if _is_empty(problem):
        outputs.out.zero_()
        return
    _plan_for(problem, None).launch(problem.step, problem.A, problem.C, outputs.out)


def backward(
    problem: Problem, checkpoints: Tensor, d_out: Tensor, d_last_state: Tensor | None, gradients: Gradients
) -> None:
    if _is_empty(problem):
        for gradient in gradients:
            gradient.zero_()
        return
    plan = _plan_for(problem, (0, *d_out.stride())[-3:])
    shares = list(map(triton_shares.allocate, gradients, plan.share_counts))
    plan.launch(problem.step, problem.A, problem.C, d_out, *shares)
    for share, gradient in zip(shares, gradients, strict=True):
        triton_shares.add_up(share, gradient)


def _is_empty(problem: Problem) -> bool:
    return not (problem.length and problem.step.numel() and problem.A.numel())


def _plan_for(problem: Problem, d_out_strides: tuple[int, ...] | None) -> _Plan:
    step = problem.step
    return make_plan(step.device, step.numel(), *problem.A.shape[:2], problem.length, d_out_strides)


@functools.lru_cache(maxsize=1024)
def make_plan(
    device: torch.device,
    rows: int,
    channels: int,
    modes: int,
    length: int,
    d_out_strides: tuple[int, ...] | None,
) -> _Plan:
    """The launch of a forward pass over `rows` = filters · channels, or with strides of a backward pass."""
    chunks = triton_plan.choose_tiling().chunks
    tiles, blocks = cdiv(length, chunks * STEPS.value), cdiv(modes, MODES.value)
    span_tiles = cdiv(tiles, triton_plan.count_spans(rows, tiles))
    spans = cdiv(tiles, span_tiles)
    sizes = (channels, modes, length, spans, span_tiles * chunks * STEPS.value)
    options = {"num_warps": triton_plan.WARPS, "num_stages": 1}
    if d_out_strides is None:
        launch = Launch(s4d_filter, rows * spans, *sizes, chunks, **options)
    else:
        programs = blocks * spans * rows
        launch = Launch(s4d_filter_gradients, programs, *sizes, rows, *d_out_strides, chunks, **options)
    mode_shares = spans * rows // channels
    return _Plan(launch, (mode_shares, mode_shares, blocks * spans))
