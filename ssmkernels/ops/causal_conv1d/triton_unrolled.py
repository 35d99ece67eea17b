"""The short convolution's kernels for narrow filters, whose taps and samples all lie in registers."""

import triton
import triton.language as tl

from ssmkernels.ops.causal_conv1d import triton_segments as seg
from ssmkernels.ops.triton_activations import silu


@triton.jit(do_not_specialize=seg.SIZES + seg.strides_of("x", "initial", "out"))
def conv_forward(
    x, weight, bias, initial_states, seq_idx, out,
    length: tl.int64, segments: tl.int64, all_segments: tl.int64, turns: tl.int32,
    x_batch: tl.int64, x_channel: tl.int64, x_time: tl.int64,
    initial_batch: tl.int64, initial_channel: tl.int64, initial_time: tl.int64,
    out_batch: tl.int64, out_channel: tl.int64, out_time: tl.int64,
    X: tl.constexpr, OUT: tl.constexpr, FORM: tl.constexpr,
):  # fmt: skip
    """out[t] = activation(bias + Σ weight[k]·x[t - (width - 1) + k]). A thread owns a segment a turn."""
    place = seg.locate(length, segments, all_segments, turns, FORM)
    x, out = seg.view(x, x_batch, x_channel, x_time, X), seg.view(out, out_batch, out_channel, out_time, OUT)
    initial_strides = initial_batch, initial_channel, initial_time
    weights = _load_weights(weight, bias, place, FORM)
    for turn in range(turns):
        segment = seg.segment_at(turn, place, FORM)
        samples = _load_history(x, initial_states, initial_strides, 0, segment, place, FORM)
        samples += seg.load_segment(x, segment, place, X, FORM)
        ids = _load_ids(seq_idx, 1 - FORM.width, FORM.steps, segment, place)
        results = ()
        for i in tl.static_range(tl.constexpr(FORM.steps)):
            result = _weigh(weights, _taps(samples, ids, i, FORM), FORM)
            if FORM.silu:
                result = silu(result)[0]
            results += (_unless_padding(result, ids, i, FORM),)
        seg.store_segment(out, results, segment, place, OUT, FORM)


@triton.jit(do_not_specialize=seg.SIZES + seg.strides_of("x", "initial", "d_out", "d_x", "d_initial"))
def conv_backward(
    x, weight, bias, initial_states, seq_idx, d_out, d_x, d_initial_states, sums,
    length: tl.int64, segments: tl.int64, all_segments: tl.int64, turns: tl.int32,
    x_batch: tl.int64, x_channel: tl.int64, x_time: tl.int64,
    initial_batch: tl.int64, initial_channel: tl.int64, initial_time: tl.int64,
    d_out_batch: tl.int64, d_out_channel: tl.int64, d_out_time: tl.int64,
    d_x_batch: tl.int64, d_x_channel: tl.int64, d_x_time: tl.int64,
    d_initial_batch: tl.int64, d_initial_channel: tl.int64, d_initial_time: tl.int64,
    X: tl.constexpr, D_OUT: tl.constexpr, D_X: tl.constexpr, FORM: tl.constexpr,
):  # fmt: skip
    """With g = d_out·activation': d_x[s] = Σ weight[k]·g[s + (width - 1) - k], and d_weight[k] = Σ g·tap k.

    A thread owns a segment in each turn, and needs g for the width - 1 steps after it too. So the turns go
    back through time, and only the first has to compute those for itself.
    """
    HISTORY: tl.constexpr = FORM.width - 1
    place = seg.locate(length, segments, all_segments, turns, FORM)
    x = seg.view(x, x_batch, x_channel, x_time, X)
    d_out = seg.view(d_out, d_out_batch, d_out_channel, d_out_time, D_OUT)
    d_x = seg.view(d_x, d_x_batch, d_x_channel, d_x_time, D_X)
    initial_strides = initial_batch, initial_channel, initial_time
    weights = _load_weights(weight, bias, place, FORM)
    totals = (seg.zeros(place),) * (FORM.width + 1)
    last = seg.segment_at(turns - 1, place, FORM)
    carried = _g_after(x, initial_states, initial_strides, d_out, seq_idx, weights, last, place, FORM)

    for turn in range(turns):
        segment = seg.segment_at(turns - 1 - turn, place, FORM)
        samples = _load_history(x, initial_states, initial_strides, 0, segment, place, FORM)
        samples += seg.load_segment(x, segment, place, X, FORM)
        incoming = seg.load_segment(d_out, segment, place, D_OUT, FORM)
        ids = _load_ids(seq_idx, -HISTORY, FORM.steps + HISTORY, segment, place)
        g = ()
        for i in tl.static_range(tl.constexpr(FORM.steps)):
            taps = _taps(samples, ids, i, FORM)
            g += (_unless_padding(_through_activation(incoming[i], weights, taps, FORM), ids, i, FORM),)
            totals = _add_to_totals(totals, g[i], taps, FORM)
        kept = ()
        for i in tl.static_range(HISTORY):
            later, onward = seg.shift_rows(g[i], carried[i], FORM)
            g += (tl.where(seg.has_step(segment, FORM.steps), later, 0.0),)
            kept += (onward,)
        carried = kept

        d_samples = ()
        for i in tl.static_range(tl.constexpr(FORM.steps)):
            d_samples += (_d_sample(g, ids, weights, i, FORM),)
        seg.store_segment(d_x, d_samples, segment, place, D_X, FORM)
        if d_initial_states is not None:
            d_states = d_initial_states, d_initial_batch, d_initial_channel, d_initial_time
            for i in tl.static_range(-HISTORY, 0):
                pointer, is_state = seg.state_at(d_states, i, segment, place, FORM)
                tl.store(pointer, _d_sample(g, ids, weights, i, FORM), is_state & (segment.time == 0))

    for k in tl.static_range(FORM.width + 1):
        seg.store_sum(sums, k, totals[k], place, FORM)


@triton.jit
def _load_weights(weight, bias, place, FORM: tl.constexpr):
    """The taps' weights, and then the bias."""
    weights = ()
    for k in tl.static_range(tl.constexpr(FORM.width)):
        weights += (seg.load_weight(weight, k, place, FORM),)
    return weights + (seg.load_bias(bias, place),)


@triton.jit
def _load_history(x, initial_states, initial_strides, STEP: tl.constexpr, segment, place, FORM: tl.constexpr):
    """The width - 1 samples before a step."""
    samples = ()
    for i in tl.static_range(STEP + 1 - FORM.width, STEP):
        samples += (seg.load_sample(x, initial_states, initial_strides, i, segment, place, FORM),)
    return samples


@triton.jit
def _load_ids(seq_idx, FIRST: tl.constexpr, END: tl.constexpr, segment, place):
    """None at all unless the call is packed. Functions below take ids that begin where their samples do."""
    ids = ()
    if seq_idx is not None:
        for i in tl.static_range(FIRST, END):
            ids += (seg.load_id(seq_idx, i, segment, place),)
    return ids


@triton.jit
def _taps(samples, ids, STEP: tl.constexpr, FORM: tl.constexpr):
    taps = ()
    for k in tl.static_range(tl.constexpr(FORM.width)):
        tap = samples[STEP + k]
        if len(ids) > 0:
            tap = seg.if_linked(tap, ids[STEP + FORM.width - 1], ids[STEP + k])
        taps += (tap,)
    return taps


@triton.jit
def _weigh(weights, taps, FORM: tl.constexpr):
    total = weights[FORM.width]
    for k in tl.static_range(tl.constexpr(FORM.width)):
        total += weights[k] * taps[k]
    return total


@triton.jit
def _unless_padding(value, ids, STEP: tl.constexpr, FORM: tl.constexpr):
    if len(ids) > 0:
        value = tl.where(ids[STEP + FORM.width - 1] >= 0, value, 0.0)
    return value


@triton.jit
def _through_activation(d_out, weights, taps, FORM: tl.constexpr):
    if FORM.silu:
        d_out *= silu(_weigh(weights, taps, FORM))[1]
    return d_out


@triton.jit
def _g_after(x, initial_states, initial_strides, d_out, seq_idx, weights, segment, place, FORM: tl.constexpr):
    """g for the width - 1 steps after a segment."""
    samples = _load_history(x, initial_states, initial_strides, FORM.steps, segment, place, FORM)
    ids = _load_ids(seq_idx, FORM.steps + 1 - FORM.width, FORM.steps + FORM.width - 1, segment, place)
    g = ()
    for i in tl.static_range(FORM.width - 1):
        samples += (seg.load_step(x, FORM.steps + i, segment, place),)
        incoming = seg.load_step(d_out, FORM.steps + i, segment, place)
        g += (_through_activation(incoming, weights, _taps(samples, ids, i, FORM), FORM),)
    return g


@triton.jit
def _add_to_totals(totals, g, taps, FORM: tl.constexpr):
    added = ()
    for k in tl.static_range(tl.constexpr(FORM.width)):
        added += (totals[k] + g * taps[k],)
    return added + (totals[FORM.width] + g,)


@triton.jit
def _d_sample(g, ids, weights, STEP: tl.constexpr, FORM: tl.constexpr):
    """STEP is negative for an initial state, which only the outputs from 0 on have seen."""
    total = weights[0] * _reaching(g, ids, STEP, STEP + FORM.width - 1, FORM)
    for k in tl.static_range(1, FORM.width + (STEP if STEP < 0 else 0)):
        total += weights[k] * _reaching(g, ids, STEP, STEP + FORM.width - 1 - k, FORM)
    return total


@triton.jit
def _reaching(g, ids, SAMPLE: tl.constexpr, OUTPUT: tl.constexpr, FORM: tl.constexpr):
    value = g[OUTPUT]
    if len(ids) > 0:
        value = seg.if_linked(value, ids[OUTPUT + FORM.width - 1], ids[SAMPLE + FORM.width - 1])
    return value
