"""The Triton back end of the S5 scan: its launches and their working memory."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from ssmkernels.backends.triton_launch import Launch
from ssmkernels.ops.fused import Outputs
from ssmkernels.ops.s5_scan import triton_plan
from ssmkernels.ops.s5_scan.problem import Gradients, Problem, count_groups, count_scans, five_strides
from ssmkernels.ops.s5_scan.triton_backward import s5_add_sums, s5_backward
from ssmkernels.ops.s5_scan.triton_forward import s5_forward, s5_summarise

CHECKPOINT_STEPS = triton_plan.SEGMENT_STEPS
_SUM_COLUMNS, _SUM_TOKENS = 8, 128


# Five strides, and whether the tensor is contiguous and aligned to a whole complex number.
_Layout = tuple[tuple[int, ...], bool]


class _Plan(NamedTuple):
    scan: Launch
    summarise: Launch
    add_sums: Launch
    summary_floats: int  # 0 if each sequence has one program
    mode_sum_floats: int
    scale_sum_floats: int


def forward(problem: Problem, outputs: Outputs) -> None:
    x, Lambda, step, step_scale, initial_state, seq_idx = problem[:6]
    plan = _plan_for(problem, None)
    summaries = _summarise(plan, x, problem)
    plan.scan(x, Lambda, step, step_scale, seq_idx, initial_state, summaries, *outputs)


def backward(
    problem: Problem, checkpoints: Tensor, d_out: Tensor, d_last_state: Tensor | None, gradients: Gradients
) -> None:
    x, Lambda, step, step_scale, _, seq_idx = problem[:6]
    plan = _plan_for(problem, d_out)
    summaries = _summarise(plan, d_out, problem)
    mode_sums = step.new_empty(plan.mode_sum_floats)
    scale_sums = None if step_scale is None else step.new_empty(plan.scale_sum_floats)
    plan.scan(
        x, Lambda, step, step_scale, seq_idx, checkpoints, d_out, d_last_state, summaries,
        gradients.x, gradients.initial_state, mode_sums, scale_sums,
    )  # fmt: skip
    plan.add_sums(mode_sums, scale_sums, gradients.Lambda, gradients.step, gradients.step_scale)


def _summarise(plan: _Plan, source: Tensor, problem: Problem) -> Tensor:
    if not plan.summary_floats:
        # Never read. None in its place would give short and long sequences different kernels.
        return problem.step
    summaries = problem.step.new_empty(plan.summary_floats)
    plan.summarise(source, problem.Lambda, problem.step, problem.step_scale, problem.seq_idx, summaries)
    return summaries


def _layout(tensor: Tensor) -> _Layout:
    return five_strides(tensor), tensor.is_contiguous() and tensor.data_ptr() % (2 * tensor.itemsize) == 0


def _plan_for(problem: Problem, d_out: Tensor | None) -> _Plan:
    x = problem.x
    return make_plan(
        (x.device, x.dtype, None if d_out is None else d_out.dtype),
        x.shape,
        count_groups(x),
        tuple(problem.directions),
        problem.bilinear,
        problem.step_scale is not None,
        _layout(x),
        None if d_out is None else _layout(d_out),
    )


@functools.lru_cache(maxsize=1024)
def make_plan(
    placement: tuple[torch.device, torch.dtype, torch.dtype | None],
    shape: torch.Size,
    groups: int,
    directions: tuple[int, ...],
    bilinear: bool,
    scaled: bool,
    x_layout: _Layout,
    d_out_layout: _Layout | None,
) -> _Plan:
    """The launches of a forward pass, or of a backward pass if there is a `d_out_layout`."""
    batch, length, state = shape[0], shape[1], shape[-2]
    is_backward = d_out_layout is not None
    x_strides, dense_x = x_layout
    d_out_strides, dense_d_out = d_out_layout or ((), True)
    tiling = triton_plan.choose_tiling(batch * groups * state, state)
    form = triton_plan.Form(
        groups, state, directions, bilinear, scaled, dense_x, dense_d_out, *tiling,
        scans=count_scans(groups, directions), blocks=cdiv(state, tiling.modes),
    )  # fmt: skip

    programs = batch * groups * form.blocks
    tiles = cdiv(length, form.rows * CHECKPOINT_STEPS)
    span_tiles = max(1, cdiv(tiles, triton_plan.count_spans(max(programs, 1), tiles, tiling)))
    spans = max(1, cdiv(tiles, span_tiles))
    sizes = (length, spans, span_tiles * form.rows)

    all_modes, tokens = groups * state, length * groups
    sum_programs = cdiv(3 * all_modes, _SUM_COLUMNS) + scaled * batch * cdiv(tokens, _SUM_TOKENS)
    programs *= spans
    kernel, summarised_strides = (s5_backward, d_out_strides) if is_backward else (s5_forward, x_strides)
    sum_sizes = (batch * spans, tokens, all_modes, form.blocks, _SUM_COLUMNS, _SUM_TOKENS)
    return _Plan(
        Launch(kernel, programs, *sizes, *x_strides, *d_out_strides, form, num_warps=tiling.warps),
        Launch(
            s5_summarise, programs, *sizes, *summarised_strides, form, is_backward, num_warps=tiling.warps
        ),
        Launch(s5_add_sums, sum_programs, *sum_sizes),
        summary_floats=0 if spans == 1 else batch * spans * form.scans * state * 4,
        mode_sum_floats=batch * spans * 3 * all_modes,
        scale_sum_floats=batch * form.blocks * tokens,
    )
