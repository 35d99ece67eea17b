"""The Triton kernel of `causal_conv1d_update`."""

import triton
import triton.language as tl

from ssmkernels.ops.triton_activations import silu
from ssmkernels.ops.triton_pools import blank_without_slot, find_slot


@triton.jit
def _wrap(place, KEPT: tl.constexpr):
    """`place` mod KEPT, for places from -KEPT to 2·KEPT."""
    return tl.where(place < 0, place + KEPT, tl.where(place >= KEPT, place - KEPT, place))


@triton.jit
def _sample(x, x_time, state, state_place, oldest, time, mask, KEPT: tl.constexpr):
    """The sample at `time`, which lies in the state if that is negative."""
    new = tl.load(x + time * x_time, mask & (time >= 0), 0.0).to(tl.float32)
    old = tl.load(state + _wrap(oldest + time, KEPT) * state_place, mask & (time < 0), 0.0).to(tl.float32)
    return tl.where(time >= 0, new, old)


@triton.jit(do_not_specialize=["slots"])
def conv_update(
    state, x, weight, bias, counts, indices, out,
    state_slot, state_channel, state_place,
    x_row, x_channel, x_time,
    weight_channel, weight_tap,
    bias_channel, counts_row, indices_row,
    out_row, out_channel, out_time,
    slots, channels, length,
    KEPT: tl.constexpr, WIDTH: tl.constexpr, CHANNELS: tl.constexpr, SAMPLES: tl.constexpr,
    SILU: tl.constexpr,
):  # fmt: skip
    """out[t] = activation(bias + Σ weight[k]·sample[t - (WIDTH - 1) + k]), and then the state takes in x.

    A program owns CHANNELS channels of one batch row, one for each thread. `tensor_axis` is a stride.
    """
    blocks = tl.cdiv(channels, CHANNELS)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    channel = (tl.program_id(0) % blocks).to(tl.int64) * CHANNELS + tl.arange(0, CHANNELS)
    inside = channel < channels
    slot, has_slot = find_slot(indices, indices_row, row, slots)
    live = inside & has_slot
    state += slot * state_slot + channel * state_channel
    x += row * x_row + channel * x_channel
    weight += channel * weight_channel
    out += row * out_row + channel * out_channel

    zero = tl.zeros([], tl.int64)
    oldest = zero  # the place of the state's oldest sample
    if counts is not None and KEPT > 0:
        oldest = _wrap(tl.load(counts + row * counts_row).to(tl.int64) % KEPT, KEPT)
    offset = tl.zeros([CHANNELS], tl.float32)
    if bias is not None:
        offset = tl.load(bias + channel * bias_channel, inside, 0.0).to(tl.float32)

    for t in range(length):
        total = offset
        for first in range(0, WIDTH, SAMPLES):
            for i in tl.static_range(SAMPLES):
                k = zero + first + i
                mask = live & (k < WIDTH)
                tap = tl.load(weight + k * weight_tap, mask, 0.0).to(tl.float32)
                total += tap * _sample(x, x_time, state, state_place, oldest, k + t - (WIDTH - 1), mask, KEPT)
        if SILU:
            total = silu(total)[0]
        tl.store(out + (zero + t) * out_time, blank_without_slot(total, slot, has_slot), inside)

    # The last KEPT samples move to their places. In a ring, the old ones are there already.
    if KEPT > 0:
        start, new_oldest = zero, zero
        if counts is not None:
            start, new_oldest = tl.maximum(zero + KEPT - length, 0), (oldest + length) % KEPT
        for first in range(start, KEPT, SAMPLES):
            age = zero + first + tl.arange(0, SAMPLES)[None, :]
            mask = live[:, None] & (age < KEPT)
            kept = _sample(
                x[:, None], x_time, state[:, None], state_place, oldest, age + length - KEPT, mask, KEPT
            )
            # Other threads read the places that are about to be written.
            tl.debug_barrier()
            tl.store(state[:, None] + _wrap(new_oldest + age, KEPT) * state_place, kept, mask)
