"""The small kernels that end a pass of the short convolution: final states, and the filter's gradient."""

import triton
import triton.language as tl

from ssmkernels.ops.causal_conv1d import triton_segments as seg


@triton.jit(do_not_specialize=seg.SIZES + seg.strides_of("x", "initial", "final"))
def conv_final_states(
    x, initial_states, seq_idx, final_states,
    length: tl.int64, segments: tl.int64, all_segments: tl.int64, turns: tl.int32,
    x_batch: tl.int64, x_channel: tl.int64, x_time: tl.int64,
    initial_batch: tl.int64, initial_channel: tl.int64, initial_time: tl.int64,
    final_batch: tl.int64, final_channel: tl.int64, final_time: tl.int64,
    IS_BACKWARD: tl.constexpr, FORM: tl.constexpr,
):  # fmt: skip
    """final_states[j] = x[length - (width - 1) + j]. A segment is one of those steps.

    In the backward pass the tensors are gradients, and that of the final states is added to the others.
    """
    place = seg.locate(length, segments, all_segments, turns, FORM)
    x, final_states = (x, x_batch, x_channel, x_time), (final_states, final_batch, final_channel, final_time)
    initial_strides = initial_batch, initial_channel, initial_time
    for turn in range(turns):
        slot = seg.segment_at(turn, place, FORM)
        final, exists = seg.address(final_states, 0, slot, place), slot.exists & place.live
        segment = seg.Segment(
            slot.batch, slot.time + place.length - (FORM.width - 1), slot.length, slot.exists
        )
        sample = seg.load_sample(x, initial_states, initial_strides, 0, segment, place, FORM)
        value = tl.load(final, exists).to(tl.float32) if IS_BACKWARD else sample
        if seq_idx is not None:
            last_id = seg.load_id(seq_idx, FORM.width - 2 - slot.time, segment, place)
            linked = seg.if_linked(value, last_id, seg.load_id(seq_idx, 0, segment, place))
            value = tl.where(length > 0, linked, value)
        if IS_BACKWARD:
            seg.store_step(x, 0, sample + value, segment, place)
            if initial_states is not None:
                pointer, is_state = seg.state_at((initial_states,) + initial_strides, 0, segment, place, FORM)
                tl.store(pointer, sample + value, is_state)
        else:
            tl.store(final, value, exists)


@triton.jit(do_not_specialize=["groups"])
def conv_add_sums(
    sums, d_weight, d_bias, groups: tl.int32,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Add up `sums`, (groups, width + 1, channels), in a fixed order. A program owns some columns."""
    ALL_COLUMNS: tl.constexpr = (WIDTH + 1) * CHANNELS
    column = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    totals = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, groups, ROWS):
        group = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        inside = (group < groups) & (column < ALL_COLUMNS)[None, :]
        totals += tl.load(sums + group * ALL_COLUMNS + column[None, :], inside, other=0.0)
    total, k, channel = tl.sum(totals, 0), column // CHANNELS, column % CHANNELS
    tl.store(d_weight + channel * WIDTH + k, total, k < WIDTH)
    if d_bias is not None:
        tl.store(d_bias + channel, total, k == WIDTH)
