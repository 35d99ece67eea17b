"""The Triton back end of the selective scan: its launches and their working memory."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from ssmkernels.backends.triton_launch import Launch
from ssmkernels.ops.fused import Outputs
from ssmkernels.ops.selective_scan import triton_plan, triton_single_step
from ssmkernels.ops.selective_scan.problem import Gradients, Problem, count_groups, has_closed_form, varies
from ssmkernels.ops.selective_scan.triton_backward import selective_backward
from ssmkernels.ops.selective_scan.triton_forward import selective_forward
from ssmkernels.ops.selective_scan.triton_spans import (
    CHAIN_NUMBERS,
    selective_chain_spans,
    selective_summarise,
)

CHECKPOINT_STEPS = triton_plan.CHUNK_STEPS

_Strides = tuple[int, ...]
_CONSTANT = (0,) * 5


class _Plan(NamedTuple):
    scan: Launch
    summarise: Launch
    chain_spans: Launch
    spans: int
    blocks: int


def forward(problem: Problem, outputs: Outputs) -> None:
    if has_closed_form(problem, outputs.last_state):
        return triton_single_step.forward(problem, outputs.out)
    inputs = _inputs(problem)
    plan = _plan_for(problem, [*inputs[:3], outputs.out], [problem.B, problem.C], False)
    carries = _enter_spans(plan, problem, problem.u, problem.B, problem.initial_state)
    plan.scan(*inputs, carries, *outputs)


def backward(
    problem: Problem, checkpoints: Tensor, d_out: Tensor, d_last_state: Tensor | None, gradients: Gradients
) -> None:
    if has_closed_form(problem, d_last_state):
        return triton_single_step.backward(problem, d_out, gradients)
    batch, channels, length = problem.u.shape
    groups = count_groups(problem)
    # In the kernels' own order the rates reach their threads with no trip through shared memory.
    problem = problem._replace(A=_as_own_slab(problem.A, groups).contiguous().view_as(problem.A))
    inputs = _inputs(problem)
    tiles = triton_plan.count_tiles(channels // groups)
    d_tokens = gradients.u, gradients.delta, gradients.delta if gradients.z is None else gradients.z
    d_B, d_C = [_sums_for_tiles(gradient, tiles) for gradient in (gradients.B, gradients.C)]
    plan = _plan_for(problem, [*inputs[:3], d_out, *d_tokens], [problem.B, problem.C, d_B, d_C], True)
    carries = _enter_spans(plan, problem, d_out, problem.C, d_last_state)

    # A program that has no chunk to walk writes no sums.
    rows = batch * plan.spans
    allocate = problem.A.new_empty if length else problem.A.new_zeros
    wanted = gradients.A, gradients.B, gradients.C, gradients.D, gradients.delta_bias
    sums = [
        None if gradient is None else tiled if varies(gradient) else allocate(rows, *gradient.shape)
        for gradient, tiled in zip(wanted, (None, d_B, d_C, None, None), strict=True)
    ]
    plan.scan(*inputs, checkpoints, d_out, d_last_state, carries, *d_tokens, *sums, gradients.initial_state)
    for gradient, partial in zip(wanted, sums, strict=True):
        if gradient is not None and partial is not None and partial is not gradient:
            _add_up(partial, gradient, groups)


def _inputs(problem: Problem) -> tuple[Any, ...]:
    """The leading tensors of both kernels. Without a gate, delta stands in for z and lends out its layout."""
    u, delta, A, B, C, D, z, delta_bias, initial_state, seq_idx = problem[:10]
    return u, delta, delta if z is None else z, A, B, C, D, delta_bias, seq_idx, initial_state


def _enter_spans(
    plan: _Plan, problem: Problem, source: Tensor, weights: Tensor, initial: Tensor | None
) -> Tensor:
    """The buffer of carries, which holds the state that enters each span if there are several."""
    _, delta, z, A, *_ = _inputs(problem)
    if plan.spans == plan.blocks == 1:
        # Never read. None in its place would give short and long sequences different kernels.
        return A
    carries = A.new_empty(len(source) * plan.spans * A.numel())
    if plan.spans > 1:
        decays = torch.empty_like(carries)
        plan.summarise(source, delta, z, A, weights, problem.delta_bias, problem.seq_idx, carries, decays)
        plan.chain_spans(carries, decays, initial)
    return carries


def _sums_for_tiles(gradient: Tensor, tiles: int) -> Tensor:
    """Where the kernel writes the gradient of a varying B or C: in place if a group is one tile."""
    if tiles == 1 or not varies(gradient):
        return gradient
    batch, groups, state, length, *parts = gradient.shape
    # Steps lie together whatever the gradient's layout, as the lanes that hold their sums do.
    return gradient.new_empty(batch, groups * tiles, state, length, *parts, dtype=torch.float32)


def _as_own_slab(slab: Tensor, groups: int) -> Tensor:
    return slab.unflatten(0, (groups, len(slab) // groups)).transpose(1, 2)


def _add_up(partial: Tensor, gradient: Tensor, groups: int) -> None:
    """torch's sums have a fixed order."""
    if varies(gradient):
        gradient.copy_(partial.unflatten(1, (groups, partial.shape[1] // groups)).sum(2))
    elif gradient.ndim == 1:
        torch.sum(partial, 0, out=gradient)
    else:
        slab = _as_own_slab(gradient, groups)
        torch.sum(partial.view(len(partial), *slab.shape), 0, out=slab)


def _plan_for(problem: Problem, tokens: list[Tensor], coefficients: list[Tensor], adjoint: bool) -> _Plan:
    options = varies(problem.B), varies(problem.C), problem.z is not None, problem.softplus, problem.reverse
    return make_plan(
        (problem.u.device, *[tensor.dtype for tensor in tokens + coefficients]),
        problem.u.shape,
        problem.A.shape,
        count_groups(problem),
        (*options, adjoint),
        tuple([tensor.stride() for tensor in tokens]),
        tuple([(*tensor.stride(), 0)[:5] if varies(tensor) else _CONSTANT for tensor in coefficients]),
    )


def _is_time_last(rows: int, row_stride: int, time_stride: int) -> bool:
    return rows == 1 or time_stride == 1 or 0 < time_stride <= row_stride


@functools.lru_cache(maxsize=1024)
def make_plan(
    placement: tuple[Any, ...],
    shape: torch.Size,
    modes: torch.Size,
    groups: int,
    options: tuple[bool, bool, bool, bool, bool, bool],
    tokens: Sequence[_Strides],
    coefficients: Sequence[_Strides],
) -> _Plan:
    """The launches of one pass, from the strides of its tensors, inputs first, in the kernel's order."""
    batch, channels, length = shape
    width, state, parts, adjoint = channels // groups, modes[1], len(modes) - 1, options[-1]
    inner = [strides[1:] for strides in tokens] + [strides[2:4] for strides in coefficients]
    time_last = triton_plan.TimeLast(
        *[_is_time_last(width, *strides[1:]) for strides in tokens[:4]],
        *[_is_time_last(state, *strides[2:4]) for strides in coefficients[:2]],
        *[_is_time_last(state, *strides[2:4]) for strides in coefficients[-2:]],
    )

    def form_for(lean: bool) -> triton_plan.Form:
        tiling = triton_plan.choose_tiling(width, state, lean and parts == 1)
        states = tiling.rows * tiling.depth
        reach = max(row * max(states, tiling.channels) + time * CHECKPOINT_STEPS for row, time in inner)
        far = max(reach, (width + tiling.channels) * (state + states) * parts) >= 2**31
        sizes = states, max(1, cdiv(state, states)), triton_plan.count_tiles(width)
        return triton_plan.Form(groups, width, state, parts, *options, time_last, far, *tiling, *sizes)

    form = form_for(not adjoint)
    programs, chunks = batch * groups * form.tiles, cdiv(length, CHECKPOINT_STEPS)
    warps = form.rows * form.channels // 32
    span_chunks = max(1, cdiv(chunks, triton_plan.count_spans(programs * warps, chunks) if state else 1))
    spans = max(1, cdiv(chunks, span_chunks))
    programs, sizes = programs * spans, (length, spans, span_chunks)
    strides = sum([*tokens[:4], *coefficients[:2], *tokens[4:], *coefficients[2:]], ())

    if adjoint:
        summarised = *tokens[3], *tokens[1], *tokens[2], *coefficients[1]
        layout = time_last._replace(u=time_last.d_out, B=time_last.C)
        summary = dataclasses.replace(form_for(True), B_varies=form.C_varies, time_last=layout)
    else:
        summarised = *tokens[0], *tokens[1], *tokens[2], *coefficients[0]
        summary = dataclasses.replace(form, gated=False)
    scan = selective_backward if adjoint else selective_forward
    return _Plan(
        Launch(scan, programs, *sizes, *strides, form, num_warps=warps),
        Launch(selective_summarise, programs, *sizes, *summarised, summary, num_warps=warps),
        Launch(selective_chain_spans, batch * cdiv(channels * state, CHAIN_NUMBERS), spans, form),
        spans,
        form.blocks,
    )
