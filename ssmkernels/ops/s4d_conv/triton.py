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
    summary_floats: int  # 0 if the kernels take no summaries
    share_counts: tuple[int, ...]  # of the gradients of A, C, step and skip


def forward(problem: Problem, outputs: Outputs) -> None:
    u, first, last = problem.u, problem.initial_state, outputs.last_state
    if not u.numel():
        _fill(last, first)
    elif u.shape[2] == 1:
        triton_single_step.forward(problem, outputs)
    else:
        _scan(_FORWARD, problem, _order_rows(problem), (u, outputs.out, None), first, last)


def backward(
    problem: Problem, checkpoints: Tensor, d_out: Tensor, d_last_state: Tensor | None, gradients: Gradients
) -> None:
    if not d_out.numel():
        _fill(gradients.initial_state, d_last_state)
        for gradient in gradients[1:5]:
            _fill(gradient, None)
        return
    problem, d_out, order = _in_time_last(problem), layout.to_time_last(d_out), _order_rows(problem)
    _differentiate_parameters(problem, order, d_out, d_last_state, gradients)
    if gradients.gate is not None:
        _scan(_FORWARD, problem, order, (problem.u, gradients.gate, d_out), problem.initial_state, None)
    _scan(_REVERSE, problem, order, (d_out, gradients.u, None), d_last_state, gradients.initial_state)


def _fill(target: Tensor | None, values: Tensor | None) -> None:
    if target is None:
        return
    if values is None:
        target.zero_()
    else:
        target.copy_(values)


def _in_time_last(problem: Problem) -> Problem:
    gate = None if problem.gate is None else layout.to_time_last(problem.gate)
    return problem._replace(u=layout.to_time_last(problem.u), gate=gate)


def _order_rows(problem: Problem) -> Tensor | None:
    """Rows at the same rate as neighbours, so that they can share tables. Any order gives right results."""
    if problem.step.ndim == 1 or triton_plan.most_group_rows(*problem.u.shape[:2]) == 1:
        return None
    return torch.argsort(problem.step[:, 0], stable=True)


def _scan(
    job: int,
    problem: Problem,
    order: Tensor | None,
    sequences: tuple[Tensor, Tensor, Tensor | None],
    first: Tensor | None,
    last: Tensor | None,
) -> None:
    """`sequences` has the kernel's source, target and d_out."""
    if problem.A.shape[1] <= MODES.value or all(map(layout.is_time_last, (*sequences, problem.gate))):
        _scan_slab(job, problem, order, sequences, first, last)
        return
    # Whole time-last copies beside the float32 sum over blocks would take twice the memory that is allowed.
    for slab in triton_plan.divide_into_slabs(*problem.u.shape[:2]):
        u, gate, *others = _cut(slab, problem.u, problem.gate, *sequences, first, last)
        A, C, skip = _cut(slab[1], problem.A, problem.C, problem.skip)
        part = Problem(u, A, C, problem.step[slab[-problem.step.ndim :]], skip, gate, None)
        _scan_slab(job, part, _order_rows(part), others[:3], *others[3:])


def _cut(index: slice | tuple[slice, slice], *tensors: Tensor | None) -> list[Any]:
    return [None if tensor is None else tensor[index] for tensor in tensors]


def _scan_slab(
    job: int,
    problem: Problem,
    order: Tensor | None,
    sequences: Sequence[Any],
    first: Tensor | None,
    last: Tensor | None,
) -> None:
    (_, A, C, step, skip, gate, _), (source, target, d_out) = problem, sequences
    source, gate = layout.to_time_last(source), None if gate is None else layout.to_time_last(gate)
    staged = layout.staging_for(target)
    plan = _plan_for(job, problem, (source, gate, staged, d_out))
    summaries = step.new_empty(plan.summary_floats) if plan.summary_floats else None
    partial = step.new_empty(source.shape) if len(plan.blocks) > 1 else None
    for summarise, scan in plan.blocks:
        summarise(source, gate if job == _REVERSE else None, A, step, summaries)
        scan(source, gate, staged, d_out, A, C, step, skip, first, last, order, summaries, partial)
    layout.copy(staged, target)


def _differentiate_parameters(
    problem: Problem, order: Tensor | None, d_out: Tensor, d_last_state: Tensor | None, gradients: Gradients
) -> None:
    u, A, C, step, _, gate, initial_state = problem
    plan = _plan_for(_GRADIENTS, problem, (u, gate, d_out))
    summaries = step.new_empty(plan.summary_floats) if plan.summary_floats else None
    shares = list(map(triton_shares.allocate, gradients[1:5], plan.share_counts))
    for summarise, differentiate in plan.blocks:
        summarise(u, None, A, step, summaries)
        differentiate(u, gate, d_out, A, C, step, initial_state, d_last_state, order, summaries, *shares)
    for share, gradient in zip(shares, gradients[1:5], strict=True):
        triton_shares.add_up(share, gradient)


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
    tiling = triton_plan.choose_tiling(tf32, job == _GRADIENTS and step_for_each_row, length)
    form = triton_plan.Form(tf32, vector, tiling.chunks, tiling.stages, levels=tiling.chunks.bit_length() - 1)

    tiles = cdiv(length, tiling.chunks * STEPS.value)
    group_rows = triton_plan.count_group_rows(batch, channels, length)
    # The length has no say in whether there are summaries, or each length could need a kernel of its own.
    has_summaries = group_rows == 1 and triton_plan.are_few(batch * channels)
    span_tiles = cdiv(tiles, triton_plan.count_spans(batch * channels, tiles) if has_summaries else 1)
    groups, spans = cdiv(batch, group_rows), cdiv(tiles, span_tiles)
    programs = groups * spans * channels

    step_sums = batch if step_for_each_row else groups
    kernel, option = (s4d_gradients, step_sums) if job == _GRADIENTS else (s4d_scan, job == _REVERSE)
    summary_arguments = (*strides[:4], job == _REVERSE, job == _GRADIENTS, form)
    options = {"num_warps": WARPS, "num_stages": 1}
    division = (group_rows, spans, span_tiles, channels * step_for_each_row)
    blocks = []
    for first_mode in range(0, max(modes, 1), MODES.value):
        sizes = (batch, channels, length // vector, modes, first_mode, *division)
        summarise = Launch(s4d_summarise, programs * (spans > 1), *sizes, *summary_arguments, **options)
        blocks.append((summarise, Launch(kernel, programs, *sizes, *strides, option, form, **options)))
    shares = groups * spans
    step_shares = len(blocks) * (spans if step_for_each_row else shares)
    summary_floats = (programs * MODES.value * 4 if spans > 1 else 1) * has_summaries
    return _Plan(blocks, summary_floats, (shares, shares, step_shares, shares))
