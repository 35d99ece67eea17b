"""The selective scan at length 1 with no state: out = u·(Δ·⟨B, C⟩ + D)·silu(z), and its gradients."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ssmkernels.backends.triton_launch import Launch
from ssmkernels.ops.selective_scan.problem import Gradients, Problem
from ssmkernels.ops.triton_activations import silu, softplus

_TILE_ELEMENTS, _MOST_COLUMNS = 2048, 1024


def forward(problem: Problem, out: Tensor) -> None:
    _launch(problem, [out] * 4, [problem.B, problem.C], None)


def backward(problem: Problem, d_out: Tensor, gradients: Gradients) -> None:
    batch, channels, _ = problem.u.shape
    rows, _ = _choose_tile(channels // problem.B.shape[1], problem.A.shape[1])
    sums = problem.A.new_empty(2, triton.cdiv(batch, rows), channels)
    d_z = gradients.delta if gradients.z is None else gradients.z
    _launch(problem, [d_out, gradients.u, gradients.delta, d_z], [gradients.B, gradients.C], sums)
    gradients.A.zero_()
    for partial, gradient in zip(sums, (gradients.D, gradients.delta_bias), strict=True):
        if gradient is not None:
            torch.sum(partial, 0, out=gradient)


def _choose_tile(width: int, state: int) -> tuple[int, int]:
    columns = min(triton.next_power_of_2(max(width, state, 16)), _MOST_COLUMNS)
    return _TILE_ELEMENTS // columns, columns


def _launch(problem: Problem, tokens: list[Tensor], coefficients: list[Tensor], sums: Tensor | None) -> None:
    u, delta, _, B, C, D, z, delta_bias = problem[:8]
    tensors = [u, delta, delta if z is None else z, *tokens, B, C, *coefficients]
    layouts = tuple([(tensor.dtype, tensor.stride()[:-1]) for tensor in tensors])
    launch = _prepare(u.device, u.shape[1], B.shape, layouts, z is not None, problem.softplus)
    launch(*tensors, D, delta_bias, sums)


@functools.lru_cache(maxsize=1024)
def _prepare(
    device: torch.device, channels: int, shape: torch.Size, layouts: tuple[Any, ...], *options: bool
) -> Launch:
    batch, groups, state, _ = shape
    rows, columns = _choose_tile(channels // groups, state)
    strides = [stride for _, strides in layouts for stride in strides]
    sizes = groups, channels // groups, state, rows, columns
    return Launch(selective_single_step, triton.cdiv(batch, rows) * groups, batch, *strides, *sizes, *options)


@triton.jit(do_not_specialize=["batch"])
def selective_single_step(
    u, delta, z, out, d_u, d_delta, d_z, B, C, d_B, d_C, D, delta_bias, sums, batch: tl.int64,
    u_batch, u_channel, delta_batch, delta_channel, z_batch, z_channel, out_batch, out_channel,
    d_u_batch, d_u_channel, d_delta_batch, d_delta_channel, d_z_batch, d_z_channel,
    B_batch, B_group, B_state, C_batch, C_group, C_state,
    d_B_batch, d_B_group, d_B_state, d_C_batch, d_C_group, d_C_state,
    GROUPS: tl.constexpr, WIDTH: tl.constexpr, STATE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    GATED: tl.constexpr, SOFTPLUS: tl.constexpr,
):  # fmt: skip
    """Fills `out`. Given `sums`, reads the output's gradient from `out` instead, and fills the gradients.

    A program owns ROWS batch rows of one group. `sums` is (2, tiles of rows, channels), for D and the bias.
    """
    tile, group = (tl.program_id(0) // GROUPS).to(tl.int64), (tl.program_id(0) % GROUPS).to(tl.int64)
    row, column = tile * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS).to(tl.int64)[None, :]
    B += row * B_batch + group * B_group
    C += row * C_batch + group * C_group

    products = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, STATE, COLUMNS):
        state = first + column
        mask = (row < batch) & (state < STATE)
        products += _load(B + state * B_state, mask) * _load(C + state * C_state, mask)
    product = tl.sum(products, 1, keep_dims=True)

    d_products = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, WIDTH, COLUMNS):
        channel, live = group * WIDTH + first + column, first + column < WIDTH
        mask = (row < batch) & live
        inputs = _load(u + row * u_batch + channel * u_channel, mask)
        step, slope = _load(delta + row * delta_batch + channel * delta_channel, mask), 1.0
        if delta_bias is not None:
            step += _load(delta_bias + channel, live)
        if SOFTPLUS:
            step, slope = softplus(step)
        gain, gate = step * product, 1.0
        if D is not None:
            gain += _load(D + channel, live)
        if GATED:
            gate, gate_slope = silu(_load(z + row * z_batch + channel * z_channel, mask))

        if sums is None:
            tl.store(out + row * out_batch + channel * out_channel, inputs * gain * gate, mask)
        else:
            d_out = _load(out + row * out_batch + channel * out_channel, mask)
            if GATED:
                tl.store(
                    d_z + row * d_z_batch + channel * d_z_channel, d_out * inputs * gain * gate_slope, mask
                )
            tl.store(d_u + row * d_u_batch + channel * d_u_channel, d_out * gate * gain, mask)
            d_gain = d_out * gate * inputs
            d_step = d_gain * product * slope
            tl.store(d_delta + row * d_delta_batch + channel * d_delta_channel, d_step, mask)
            d_products += d_gain * step
            at = sums + tile * (GROUPS * WIDTH) + channel
            tl.store(at, tl.sum(d_gain, 0, keep_dims=True), live)
            tl.store(at + tl.cdiv(batch, ROWS) * (GROUPS * WIDTH), tl.sum(d_step, 0, keep_dims=True), live)

    if sums is not None:
        d_product = tl.sum(d_products, 1, keep_dims=True)
        d_B += row * d_B_batch + group * d_B_group
        d_C += row * d_C_batch + group * d_C_group
        for first in range(0, STATE, COLUMNS):
            state = first + column
            mask = (row < batch) & (state < STATE)
            tl.store(d_B + state * d_B_state, d_product * _load(C + state * C_state, mask), mask)
            tl.store(d_C + state * d_C_state, d_product * _load(B + state * B_state, mask), mask)


@triton.jit
def _load(pointers, mask):
    return tl.load(pointers, mask, other=0.0).to(tl.float32)
