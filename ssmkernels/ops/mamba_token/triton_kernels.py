"""The Triton kernels of a Mamba layer's token."""

import triton
import triton.language as tl

from ssmkernels.ops.selective_state_update.triton_kernels import advance
from ssmkernels.ops.triton_activations import silu, softplus


@triton.jit
def _share(TOTAL: tl.constexpr, BLOCK: tl.constexpr):
    """This program's batch row, its BLOCK indices out of TOTAL, and which of those exist."""
    blocks: tl.constexpr = (TOTAL + BLOCK - 1) // BLOCK
    index = (tl.program_id(0) % blocks).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    return (tl.program_id(0) // blocks).to(tl.int64), index, index < TOTAL


@triton.jit
def _multiply(weight, bias, output, inside, x, x_stride, INPUTS: tl.constexpr, COLUMNS: tl.constexpr):
    """The elements `output` of weight·x + bias."""
    products = tl.zeros([output.shape[0], COLUMNS], tl.float32)
    for first in range(0, INPUTS, COLUMNS):
        column = (first + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
        rows = tl.load(weight + output[:, None] * INPUTS + column, inside[:, None] & (column < INPUTS), 0.0)
        if x.dtype != weight.dtype:
            # Loaded at their shape, x shares the rows' layout, so neither passes through shared memory.
            column = column.broadcast_to(rows.shape)
        products += rows.to(tl.float32) * tl.load(x + column * x_stride, column < INPUTS, 0.0).to(tl.float32)
    total = tl.sum(products, 1)
    if bias is not None:
        total += tl.load(bias + output, inside, 0.0).to(tl.float32)
    return total


@triton.jit
def token_project(
    x,
    weight,
    bias,
    out,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """out = weight·x + bias. A program owns ROWS outputs of one batch row."""
    row, output, inside = _share(OUTPUTS, ROWS)
    total = _multiply(weight, bias, output, inside, x + row * INPUTS, 1, INPUTS, COLUMNS)
    tl.store(out + row * OUTPUTS + output, total, inside)


@triton.jit
def token_enter(
    state, token, in_weight, in_bias, conv_weight, conv_bias, u, gate,
    state_row, state_channel, state_place, token_row, token_feature,
    FEATURES: tl.constexpr, CHANNELS: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, TAPS: tl.constexpr,
):  # fmt: skip
    """x, z = in_proj(token), u = silu(conv(x)) and gate = silu(z). A program owns ROWS channels of a row."""
    row, channel, inside = _share(CHANNELS, ROWS)
    k = tl.arange(0, TAPS).to(tl.int64)[None, :]
    mask = inside[:, None] & (k < WIDTH)
    state += row * state_row + channel[:, None] * state_channel + k * state_place
    old = tl.load(state + state_place, mask & (k < WIDTH - 1), 0.0).to(tl.float32)
    taps = tl.load(conv_weight + channel[:, None] * WIDTH + k, mask, 0.0).to(tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    if conv_bias is not None:
        total = tl.load(conv_bias + channel, inside, 0.0).to(tl.float32)

    # One product for both halves, whose rows alternate.
    pair = tl.reshape(tl.join(channel, channel + CHANNELS), [2 * ROWS])
    both = tl.reshape(tl.join(inside, inside), [2 * ROWS])
    xz = _multiply(in_weight, in_bias, pair, both, token + row * token_row, token_feature, FEATURES, COLUMNS)
    x, z = tl.split(tl.reshape(xz, [ROWS, 2]))

    samples = tl.where(k == WIDTH - 1, x[:, None], old)
    # Other threads read the places that are about to be written.
    tl.debug_barrier()
    tl.store(state, samples, mask)
    tl.store(u + row * CHANNELS + channel, silu(total + tl.sum(taps * samples, 1))[0], inside)
    tl.store(gate + row * CHANNELS + channel, silu(z)[0], inside)


@triton.jit
def token_scan(
    state, u, gate, selection, dt_weight, dt_bias, A_log, D, y,
    state_row, state_channel, state_n,
    CHANNELS: tl.constexpr, RANK: tl.constexpr, SIZE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STATES: tl.constexpr,
):  # fmt: skip
    """The update with Δ = softplus(dt_proj(low_rank)) and A = -exp(A_log), for ROWS channels of a row."""
    row, channel, inside = _share(CHANNELS, ROWS)
    selection += row * (RANK + 2 * SIZE)
    value = tl.load(u + row * CHANNELS + channel, inside, 0.0)
    factor = tl.load(gate + row * CHANNELS + channel, inside, 0.0)
    total = tl.zeros([ROWS], tl.float32)
    if D is not None:
        total = value * tl.load(D + channel, inside, 0.0).to(tl.float32)
    step = softplus(_multiply(dt_weight, dt_bias, channel, inside, selection, 1, RANK, COLUMNS))[0]
    for first in range(0, SIZE, STATES):
        n = (first + tl.arange(0, STATES)).to(tl.int64)
        mask = inside[:, None] & (n < SIZE)[None, :]
        log_rate = tl.load(A_log + channel[:, None] * SIZE + n[None, :], mask, 0.0).to(tl.float32)
        total += advance(
            state + row * state_row + channel[:, None] * state_channel + n[None, :] * state_n,
            mask,
            tl.exp2(step[:, None] * -1.44269504 * tl.exp(log_rate)),
            step * value,
            tl.load(selection + RANK + n, n < SIZE, 0.0),
            tl.load(selection + RANK + SIZE + n, n < SIZE, 0.0),
        )
    tl.store(y + row * CHANNELS + channel, total * factor, inside)
