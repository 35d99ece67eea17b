"""The Triton back end of S4D's scan: its launches and their working memory."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from ssmkernels.backends.triton_launch import Launch
from ssmkernels.ops.fused import Outputs
from ssmkernels.ops.s4d_conv import triton_layout as layout
from ssmkernels.ops.s4d_conv import triton_plan, triton_single_step
from ssmkernels.ops.s4d_conv.problem import Gradients, Problem
from ssmkernels.ops.s4d_conv.triton_gradients import s4d_gradients
from ssmkernels.ops.s4d_conv.triton_scan import s4d_scan, s4d_summarise
from ssmkernels.ops.s4d_kernel import triton_shares
from ssmkernels.ops.s4d_kernel.triton_modes import MODES, STEPS
from ssmkernels.ops.s4d_kernel.triton_plan import WARPS

# Longer than any sequence: neither pass of the backward needs a checkpoint.
CHECKPOINT_STEPS = 2**40

_FORWARD, _REVERSE, _GRADIENTS = range(3)


class _Plan(NamedTuple):
    blocks: list[tuple[Launch, Launch]]  # for each block of modes, the summarising launch and the main one
    summary_floats: int  # 0 if each sequence has one program
    share_counts: tuple[int, ...]  # of the gradients of A, C, step and skip


def forward(problem: Problem, outputs: Outputs) -> None:
    u, first, last = problem.u, problem.initial_state, outputs.last_state
    if not u.numel():
        _pass_state(first, last)
    elif u.shape[2] == 1:
        triton_single_step.forward(problem, outputs)
    else:
        _scan(_FORWARD, _with_time_last_gate(problem), layout.to_time_last(u), outputs.out, first, last)


def backward(
    problem: Problem, checkpoints: Tensor, d_out: Tensor, d_last_state: Tensor | None, gradients: Gradients
) -> None:
    if not d_out.numel():
        _pass_state(d_last_state, gradients.initial_state)
        for gradient in gradients[1:5]:
            _pass_state(None, gradient)
        return
    problem, d_out = _with_time_last_gate(problem), layout.to_time_last(d_out)
    _differentiate_parameters(problem, d_out, d_last_state, gradients)
    _scan(_REVERSE, problem, d_out, gradients.u, d_last_state, gradients.initial_state)


def _pass_state(first: Tensor | None, last: Tensor | None) -> None:
    if last is not None:
        last.zero_() if first is None else last.copy_(first)


def _with_time_last_gate(problem: Problem) -> Problem:
    return problem if problem.gate is None else problem._replace(gate=layout.to_time_last(problem.gate))


def _scan(
    job: int, problem: Problem, source: Tensor, target: Tensor, first: Tensor | None, last: Tensor | None
) -> None:
    _, A, C, step, skip, gate, _ = problem
    staged = layout.staging_for(target)
    plan = _plan_for(job, problem, (source, gate, staged))
    summaries, partial = _working_memory(plan, problem, True)
    for summarise, scan in plan.blocks:
        summarise(source, gate if job == _REVERSE else None, A, step, summaries)
        scan(source, gate, staged, A, C, step, skip, first, last, summaries, partial)
    layout.copy(staged, target)


def _differentiate_parameters(
    problem: Problem, d_out: Tensor, d_last_state: Tensor | None, gradients: Gradients
) -> None:
    u, A, C, step, skip, gate, initial_state = problem
    u = layout.to_time_last(u)
    d_gate = None if gradients.gate is None else layout.staging_for(gradients.gate)
    plan = _plan_for(_GRADIENTS, problem, (u, gate, d_out, d_gate))
    summaries, partial = _working_memory(plan, problem, gate is not None)
    shares = list(map(triton_shares.allocate, gradients[1:5], plan.share_counts))
    for summarise, differentiate in plan.blocks:
        summarise(u, None, A, step, summaries)
        differentiate(
            u, gate, d_out, d_gate, A, C, step, skip, initial_state, d_last_state, summaries, partial, *shares
        )
    for share, gradient in zip(shares, gradients[1:5], strict=True):
        triton_shares.add_up(share, gradient)
    if d_gate is not None and gradients.gate is not None:
        layout.copy(d_gate, gradients.gate)


def _working_memory(plan: _Plan, problem: Problem, reads_out: bool) -> tuple[Tensor | None, Tensor | None]:
    """The spans' summaries, and the sum over the blocks of modes so far."""
    return (
        problem.step.new_empty(plan.summary_floats) if plan.summary_floats else None,
        problem.step.new_empty(problem.u.shape) if reads_out and len(plan.blocks) > 1 else None,
    )


def _plan_for(job: int, problem: Problem, sequences: Sequence[Tensor | None]) -> _Plan:
    u = problem.u
    layouts = tuple([None if tensor is None else (tensor.dtype, tensor.stride()) for tensor in sequences])
    return make_plan(job, u.device, u.shape, problem.A.shape[1], problem.step.ndim == 2, layouts)


@functools.lru_cache(maxsize=1024)
def make_plan(
    job: int,
    device: torch.device,
    shape: torch.Size,
    modes: int,
    step_for_each_row: bool,
    layouts: tuple[Any, ...],
) -> _Plan:
    """`layouts` has the dtype and strides of each sequence that the job's kernel takes, or None."""
    batch, channels, length = shape
    tf32 = layouts[0][0] == torch.float32
    # The stride of an axis of size 1 means nothing, and must not narrow the accesses.
    strides = [entry[1][axis] if entry and shape[axis] > 1 else 0 for entry in layouts for axis in (0, 1)]
    vector = 8 if math.gcd(length, *strides) % 8 == 0 else 1
    strides = [stride // vector for stride in strides]
    tiling = triton_plan.choose_tiling(tf32, job == _GRADIENTS)
    form = triton_plan.Form(tf32, vector, tiling.chunks, tiling.chunks.bit_length() - 1)

    tiles = cdiv(length, tiling.chunks * STEPS.value)
    span_tiles = cdiv(tiles, triton_plan.count_spans(batch * channels, tiles))
    spans = cdiv(tiles, span_tiles)
    group_rows = 1
    if spans == 1 and not step_for_each_row:
        group_rows = triton_plan.count_group_rows(batch, channels, length, tiling)
    groups = cdiv(batch, group_rows)
    programs = groups * spans * channels

    kernel, last_arguments = s4d_scan, (job == _REVERSE, form)
    if job == _GRADIENTS:
        kernel, last_arguments = s4d_gradients, (groups * channels, programs, form)  # type: ignore[assignment]
    summary_arguments = (*strides[:4], job == _REVERSE, job == _GRADIENTS, form)
    options = {"num_warps": WARPS, "num_stages": 1}
    blocks = []
    for first_mode in range(0, max(modes, 1), MODES.value):
        sizes = (batch, channels, length // vector, modes, first_mode, group_rows, spans, span_tiles)
        sizes += (channels * step_for_each_row,)  # type: ignore[assignment]
        summarise = Launch(s4d_summarise, programs * (spans > 1), *sizes, *summary_arguments, **options)
        blocks.append((summarise, Launch(kernel, programs, *sizes, *strides, *last_arguments, **options)))
    shares = groups * spans
    step_shares = len(blocks) * (spans if step_for_each_row else shares)
    return _Plan(blocks, (spans > 1) * programs * MODES.value * 4, (shares, shares, step_shares, shares))
