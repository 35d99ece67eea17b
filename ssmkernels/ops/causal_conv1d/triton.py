"""The Triton back end of the short convolution: its launches and their working memory."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from ssmkernels.backends.triton_launch import Launch
from ssmkernels.ops.causal_conv1d.problem import Gradients, Problem
from ssmkernels.ops.causal_conv1d.triton_ends import conv_add_sums, conv_final_states
from ssmkernels.ops.causal_conv1d.triton_looped import (
    conv_wide_d_filter,
    conv_wide_d_samples,
    conv_wide_filter,
)
from ssmkernels.ops.causal_conv1d.triton_plan import (
    WARPS,
    WIDEST_UNROLLED,
    Form,
    Grid,
    Layout,
    choose_form,
    choose_grid,
    describe,
    turns_between_sums,
)
from ssmkernels.ops.causal_conv1d.triton_unrolled import conv_backward, conv_forward
from ssmkernels.ops.fused import Outputs

_SUM_ROWS, _SUM_COLUMNS = 64, 32
_ABSENT = (0, 0, 0)

_Strides = tuple[int, ...]


class _Call(NamedTuple):
    """All of a problem that its launches depend on."""

    shape: torch.Size
    width: int
    silu: bool
    packed: bool
    x: _Strides
    initial_states: _Strides
    has_initial_states: bool
    itemsize: int
    placement: tuple[Any, ...]  # the device and the dtypes, since a `Launch` serves one set of them

    def describe(self, strides: _Strides) -> tuple[Layout, _Strides]:
        return describe(self.shape, strides, self.itemsize)

    def form(self, unrolled: bool) -> Form:
        layout = self.describe(self.x)[0]
        return choose_form(self.shape, self.width, self.silu, self.packed, layout, self.itemsize, unrolled)

    def grid(self, form: Form, fewest_turns: int = 1, steps: int | None = None) -> Grid:
        batch, _, length = self.shape
        return choose_grid(batch, length, length if steps is None else steps, form, fewest_turns)


def forward(problem: Problem, outputs: Outputs) -> None:
    x, _, _, initial_states, seq_idx, _ = problem
    call, (out, final_states, _) = _call_of(problem), outputs
    if call.width <= WIDEST_UNROLLED:
        _forward(call, out.stride())(*problem[:5], out)
    else:
        _wide_filter(call, None, out.stride())(*problem[:5], None, out)
    if final_states is not None and call.width > 1:
        launch = _final_states(call, call.x, call.initial_states, final_states.stride(), False)
        launch(x, initial_states, seq_idx, final_states)


def backward(
    problem: Problem, checkpoints: Tensor, d_out: Tensor, d_final_states: Tensor | None, gradients: Gradients
) -> None:
    x, weight, _, initial_states, seq_idx, _ = problem
    d_x, d_weight, d_bias, d_initial_states = gradients
    call, d_strides = _call_of(problem), (d_x.stride(), _strides(d_initial_states))
    if call.width <= WIDEST_UNROLLED:
        launch, groups = _backward(call, d_out.stride(), *d_strides)
        sums = x.new_empty(groups, call.width + 1, call.shape[1], dtype=torch.float32)
        launch(*problem[:5], d_out, d_x, d_initial_states, sums)
    else:
        g = torch.empty_like(x, dtype=torch.float32)
        _wide_filter(call, d_out.stride(), g.stride())(*problem[:5], d_out, g)
        to_samples, to_filter, groups = _wide_backward(call, g.stride(), *d_strides)
        sums = g.new_empty(groups, call.width + 1, call.shape[1])
        to_samples(g, weight, seq_idx, d_x, d_initial_states)
        to_filter(x, initial_states, seq_idx, g, sums)
    _add_sums(call, groups)(sums, d_weight, d_bias)
    if d_final_states is not None and call.width > 1:
        launch = _final_states(call, *d_strides, d_final_states.stride(), True)
        launch(d_x, d_initial_states, seq_idx, d_final_states)


def _strides(tensor: Tensor | None) -> _Strides:
    return _ABSENT if tensor is None else tensor.stride()


def _call_of(problem: Problem) -> _Call:
    x, weight, _, states, seq_idx, silu = problem
    placement = (x.device, *[None if tensor is None else tensor.dtype for tensor in problem[:5]])
    return _Call(
        x.shape,
        weight.shape[1],
        silu,
        seq_idx is not None,
        x.stride(),
        _strides(states),
        states is not None,
        x.itemsize,
        placement,
    )


def _launch(kernel: Any, form: Form, grid: Grid, *constants: Any) -> Launch:
    return Launch(kernel, grid.groups * form.blocks, *grid.sizes, *constants, form, num_warps=WARPS)


@functools.lru_cache(maxsize=1024)
def _forward(call: _Call, out: _Strides) -> Launch:
    (X, x), (OUT, out), form = call.describe(call.x), call.describe(out), call.form(unrolled=True)
    return _launch(conv_forward, form, call.grid(form), *x, *call.initial_states, *out, X, OUT)


@functools.lru_cache(maxsize=1024)
def _backward(call: _Call, d_out: _Strides, d_x: _Strides, d_initial_states: _Strides) -> tuple[Launch, int]:
    """The launch, and the number of its sums for each weight."""
    (X, x), (D_OUT, d_out), (D_X, d_x) = map(call.describe, (call.x, d_out, d_x))
    form = call.form(unrolled=True)
    grid = call.grid(form, turns_between_sums(form))
    strides = (*x, *call.initial_states, *d_out, *d_x, *d_initial_states)
    return _launch(conv_backward, form, grid, *strides, X, D_OUT, D_X), grid.groups


@functools.lru_cache(maxsize=1024)
def _wide_filter(call: _Call, d_out: _Strides | None, out: _Strides) -> Launch:
    (X, x), (D_OUT, d_out), (OUT, out) = map(call.describe, (call.x, d_out or _ABSENT, out))
    form, strides = call.form(unrolled=False), (*x, *call.initial_states, *d_out, *out)
    return _launch(conv_wide_filter, form, call.grid(form), *strides, X, D_OUT, OUT)


@functools.lru_cache(maxsize=1024)
def _wide_backward(
    call: _Call, g: _Strides, d_x: _Strides, d_initial_states: _Strides
) -> tuple[Launch, Launch, int]:
    (X, x), (G, g), (D_X, d_x) = map(call.describe, (call.x, g, d_x))
    form = call.form(unrolled=False)
    samples = call.grid(form, steps=call.shape[2] + call.has_initial_states * (call.width - 1))
    outputs = call.grid(form, turns_between_sums(form))
    return (
        _launch(conv_wide_d_samples, form, samples, *g, *d_x, *d_initial_states, G, D_X),
        _launch(conv_wide_d_filter, form, outputs, *x, *call.initial_states, *g, X, G),
        outputs.groups,
    )


@functools.lru_cache(maxsize=1024)
def _final_states(call: _Call, x: _Strides, initial: _Strides, final: _Strides, is_backward: bool) -> Launch:
    form = choose_form(call.shape, call.width, False, call.packed, Layout(), call.itemsize, unrolled=False)
    return _launch(
        conv_final_states, form, call.grid(form, steps=call.width - 1), *x, *initial, *final, is_backward
    )


@functools.lru_cache(maxsize=1024)
def _add_sums(call: _Call, groups: int) -> Launch:
    channels = call.shape[1]
    programs = cdiv((call.width + 1) * channels, _SUM_COLUMNS)
    return Launch(conv_add_sums, programs, groups, channels, call.width, _SUM_ROWS, _SUM_COLUMNS)
