"""The Triton kernel of `selective_state_update`."""

import triton
import triton.language as tl

from ssmkernels.ops.triton_activations import silu, softplus
from ssmkernels.ops.triton_pools import blank_without_slot, find_slot


@triton.jit
def advance(pointers, mask, decay, drive, B, C):
    """Moves a tile of (channels, states) on in place, and returns each channel's Σ C·h."""
    h = decay * tl.load(pointers, mask, 0.0).to(tl.float32) + drive[:, None] * B[None, :]
    # Several warps may hold the same element of a small tile.
    tl.debug_barrier()
    tl.store(pointers, h, mask)
    return tl.sum(tl.where(mask, h * C[None, :], 0.0), 1)


@triton.jit(do_not_specialize=["slots"])
def state_update(
    state, x, dt, A, B, C, D, z, dt_bias, indices, out,
    state_slot, state_head, state_channel, state_n,
    x_row, x_head, x_channel,
    dt_row, dt_head, dt_channel,
    A_head, A_channel, A_n,
    B_row, B_group, B_n,
    C_row, C_group, C_n,
    D_head, D_channel,
    z_row, z_head, z_channel,
    bias_head, bias_channel,
    indices_row,
    out_row, out_head, out_channel,
    slots,
    HEADS: tl.constexpr, HEADS_PER_GROUP: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr,
    CHANNELS: tl.constexpr, STATES: tl.constexpr, SOFTPLUS: tl.constexpr, ONE_RATE: tl.constexpr,
):  # fmt: skip
    """h ← exp(Δ·A)·h + Δ·x·B and out = (Σ C·h + D·x)·silu(z).

    A program owns CHANNELS channels of one head in one batch row. `tensor_axis` is a stride.
    """
    blocks: tl.constexpr = (WIDTH + CHANNELS - 1) // CHANNELS
    program = tl.program_id(0)
    row, head = (program // blocks // HEADS).to(tl.int64), program // blocks % HEADS
    group, head = (head // HEADS_PER_GROUP).to(tl.int64), head.to(tl.int64)
    channel = (program % blocks).to(tl.int64) * CHANNELS + tl.arange(0, CHANNELS)
    inside = channel < WIDTH
    slot, has_slot = find_slot(indices, indices_row, row, slots)

    value = tl.load(x + row * x_row + head * x_head + channel * x_channel, inside, 0.0).to(tl.float32)
    step = tl.load(dt + row * dt_row + head * dt_head + channel * dt_channel, inside, 0.0).to(tl.float32)
    if dt_bias is not None:
        step += tl.load(dt_bias + head * bias_head + channel * bias_channel, inside, 0.0).to(tl.float32)
    # Loaded before the state is stored, so that all loads are in flight together.
    y = tl.zeros([CHANNELS], tl.float32)
    if D is not None:
        y = value * tl.load(D + head * D_head + channel * D_channel, inside, 0.0).to(tl.float32)
    if z is not None:
        gate = tl.load(z + row * z_row + head * z_head + channel * z_channel, inside, 0.0).to(tl.float32)
    if SOFTPLUS:
        step = softplus(step)[0]

    state += slot * state_slot + head * state_head + channel[:, None] * state_channel
    A += head * A_head + channel[:, None] * A_channel
    for first in range(0, SIZE, STATES):
        n = (first + tl.arange(0, STATES)).to(tl.int64)
        mask = inside[:, None] & (n < SIZE)[None, :]
        if ONE_RATE:
            rate = tl.load(A, inside[:, None], 0.0).to(tl.float32)
        else:
            rate = tl.load(A + n[None, :] * A_n, mask, 0.0).to(tl.float32)
        y += advance(
            state + n[None, :] * state_n,
            mask & has_slot,
            tl.exp2(step[:, None] * 1.44269504 * rate),
            step * value,
            tl.load(B + row * B_row + group * B_group + n * B_n, n < SIZE, 0.0).to(tl.float32),
            tl.load(C + row * C_row + group * C_group + n * C_n, n < SIZE, 0.0).to(tl.float32),
        )

    if z is not None:
        y *= silu(gate)[0]
    y = blank_without_slot(y, slot, has_slot)
    tl.store(out + row * out_row + head * out_head + channel * out_channel, y, inside)
