"""The short convolution's kernels for filters of any width. Taps are a loop, and a segment is one step."""

import triton
import triton.language as tl

from ssmkernels.ops.causal_conv1d import triton_segments as seg
from ssmkernels.ops.triton_activations import silu


@triton.jit(do_not_specialize=seg.SIZES + seg.strides_of("x", "initial", "d_out", "out"))
def conv_wide_filter(
    x, weight, bias, initial_states, seq_idx, d_out, out,
    length: tl.int64, segments: tl.int64, all_segments: tl.int64, turns: tl.int32,
    x_batch: tl.int64, x_channel: tl.int64, x_time: tl.int64,
    initial_batch: tl.int64, initial_channel: tl.int64, initial_time: tl.int64,
    d_out_batch: tl.int64, d_out_channel: tl.int64, d_out_time: tl.int64,
    out_batch: tl.int64, out_channel: tl.int64, out_time: tl.int64,
    X: tl.constexpr, D_OUT: tl.constexpr, OUT: tl.constexpr, FORM: tl.constexpr,
):  # fmt: skip
    """out[t] = activation(bias + Σ weight[k]·x[t - (width - 1) + k]), or with `d_out`, g = d_out·activation'.

    A thread owns a few outputs in each turn.
    """
    place = seg.locate(length, segments, all_segments, turns, FORM)
    x, out = seg.view(x, x_batch, x_channel, x_time, X), seg.view(out, out_batch, out_channel, out_time, OUT)
    initial_strides = initial_batch, initial_channel, initial_time
    for turn in range(turns):
        segment = seg.segment_at(turn, place, FORM)
        result = seg.load_bias(bias, place)
        if d_out is None or FORM.silu:
            for k in range(FORM.width):
                tap = _load_tap(x, initial_states, initial_strides, seq_idx, k, segment, place, FORM)
                result += seg.load_weight(weight, k, place, FORM) * tap
        if d_out is not None:
            source = seg.view(d_out, d_out_batch, d_out_channel, d_out_time, D_OUT)
            incoming = seg.load_step(source, 0, segment, place)
            result = incoming * silu(result)[1] if FORM.silu else incoming
        elif FORM.silu:
            result = silu(result)[0]
        if seq_idx is not None:
            result = tl.where(seg.load_id(seq_idx, 0, segment, place) >= 0, result, 0.0)
        seg.store_step(out, 0, result, segment, place)


@triton.jit(do_not_specialize=seg.SIZES + seg.strides_of("g", "d_x", "d_initial"))
def conv_wide_d_samples(
    g, weight, seq_idx, d_x, d_initial_states,
    length: tl.int64, segments: tl.int64, all_segments: tl.int64, turns: tl.int32,
    g_batch: tl.int64, g_channel: tl.int64, g_time: tl.int64,
    d_x_batch: tl.int64, d_x_channel: tl.int64, d_x_time: tl.int64,
    d_initial_batch: tl.int64, d_initial_channel: tl.int64, d_initial_time: tl.int64,
    G: tl.constexpr, D_X: tl.constexpr, FORM: tl.constexpr,
):  # fmt: skip
    """d_x[s] = Σ weight[k]·g[s + (width - 1) - k]. Segments begin with any initial states."""
    STEP: tl.constexpr = 0 if d_initial_states is None else 1 - FORM.width
    place = seg.locate(length, segments, all_segments, turns, FORM)
    g, d_x = seg.view(g, g_batch, g_channel, g_time, G), seg.view(d_x, d_x_batch, d_x_channel, d_x_time, D_X)
    for turn in range(turns):
        segment = seg.segment_at(turn, place, FORM)
        total = seg.zeros(place)
        for k in range(FORM.width):
            output = STEP + FORM.width - 1 - k
            term = _if_linked(seg.load_step(g, output, segment, place), seq_idx, output, STEP, segment, place)
            total += seg.load_weight(weight, k, place, FORM) * term
        seg.store_step(d_x, STEP, total, segment, place)
        if d_initial_states is not None:
            d_states = d_initial_states, d_initial_batch, d_initial_channel, d_initial_time
            pointer, is_state = seg.state_at(d_states, STEP, segment, place, FORM)
            tl.store(pointer, total, is_state)


@triton.jit(do_not_specialize=seg.SIZES + seg.strides_of("x", "initial", "g"))
def conv_wide_d_filter(
    x, initial_states, seq_idx, g, sums,
    length: tl.int64, segments: tl.int64, all_segments: tl.int64, turns: tl.int32,
    x_batch: tl.int64, x_channel: tl.int64, x_time: tl.int64,
    initial_batch: tl.int64, initial_channel: tl.int64, initial_time: tl.int64,
    g_batch: tl.int64, g_channel: tl.int64, g_time: tl.int64,
    X: tl.constexpr, G: tl.constexpr, FORM: tl.constexpr,
):  # fmt: skip
    """A group's share of d_weight[k] = Σ g[t]·x[t - (width - 1) + k] and of d_bias = Σ g[t]."""
    place = seg.locate(length, segments, all_segments, turns, FORM)
    x, g = seg.view(x, x_batch, x_channel, x_time, X), seg.view(g, g_batch, g_channel, g_time, G)
    initial_strides = initial_batch, initial_channel, initial_time
    for k in range(FORM.width + 1):
        total = seg.zeros(place)
        for turn in range(turns):
            segment = seg.segment_at(turn, place, FORM)
            term = seg.load_step(g, 0, segment, place)
            if k < FORM.width:
                term *= _load_tap(x, initial_states, initial_strides, seq_idx, k, segment, place, FORM)
            total += term
        seg.store_sum(sums, k, total, place, FORM)


@triton.jit
def _load_tap(x, initial_states, initial_strides, seq_idx, k, segment, place, FORM: tl.constexpr):
    step = k - (FORM.width - 1)
    sample = seg.load_sample(x, initial_states, initial_strides, step, segment, place, FORM)
    return _if_linked(sample, seq_idx, 0, step, segment, place)


@triton.jit
def _if_linked(value, seq_idx, output, sample, segment, place):
    if seq_idx is not None:
        output_id = seg.load_id(seq_idx, output, segment, place)
        value = seg.if_linked(value, output_id, seg.load_id(seq_idx, sample, segment, place))
    return value
