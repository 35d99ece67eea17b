"""The forward S5 kernel, and the pass that lets several programs share one long sequence."""

import triton
import triton.language as tl

from ssmkernels.ops import triton_complex as cx
from ssmkernels.ops.s5_scan import triton_tiles as tiles
from ssmkernels.ops.s5_scan.triton_tiles import STEPS

# Left unspecialised, so that no length or batch size brings a new compilation.
SIZES = ("length", "spans", "span_segments")
X_STRIDES = ("x_batch", "x_time", "x_group", "x_mode", "x_part")


@triton.jit(do_not_specialize=SIZES + X_STRIDES)
def s5_forward(
    x, Lambda, step, step_scale, seq_idx, initial_state, summaries, out, last_state, checkpoints,
    length: tl.int64, spans: tl.int32, span_segments: tl.int32,
    x_batch: tl.int64, x_time: tl.int64, x_group: tl.int64, x_mode: tl.int64, x_part: tl.int64,
    FORM: tl.constexpr,
):  # fmt: skip
    """h[t] = a[t]·h[t-1] + b[t]·x[t], in each direction of the program's group.

    A thread owns one segment of one mode in each tile. It reduces the segment to one map, the rows chain
    their maps, and the thread walks its segment again from the true state, with a and b·x still in registers.
    """
    place = tiles.locate(length, spans, span_segments, FORM)
    mode = tiles.load_mode(Lambda, step, place, FORM)
    source = x, x_batch, x_time, x_group, x_mode, x_part
    for reverse in tl.static_range(FORM.first_way(), FORM.last_way() + 1):
        runs, scan = tiles.find_scan(place, reverse, FORM)
        if runs:
            state = tiles.enter_span(initial_state, summaries, scan, place, reverse, FORM)
            state = _walk(
                source, step_scale, seq_idx, out, checkpoints, state, mode, scan, place, reverse, FORM
            )
            tiles.leave_span(last_state, state, scan, place, reverse, FORM)


@triton.jit
def _fetch(source, step_scale, seq_idx, position, place, REVERSE: tl.constexpr, FORM: tl.constexpr):
    tile = tiles.tile_at(position, place, REVERSE, FORM)
    raw = tiles.fetch(source, place.group, tile, place, FORM.groups, FORM.dense_x, REVERSE, FORM)
    return raw, tiles.fetch_tokens(step_scale, seq_idx, tile, place, REVERSE, FORM)


@triton.jit
def _walk(
    source, step_scale, seq_idx, out, checkpoints, state, mode, scan, place,
    REVERSE: tl.constexpr, FORM: tl.constexpr,
):  # fmt: skip
    fetched = _fetch(source, step_scale, seq_idx, 0, place, REVERSE, FORM)
    for position in range(0, place.count, FORM.rows):
        raw, tokens = fetched
        fetched = _fetch(source, step_scale, seq_idx, position + FORM.rows, place, REVERSE, FORM)
        tile = tiles.tile_at(position, place, REVERSE, FORM)

        total, maps = (), ()
        for k in tl.static_range(STEPS):
            _, _, gain, carry = tiles.prepare_step(mode, tokens, k, FORM)
            drive = cx.mul(gain, tiles.widen(raw[k], source))
            total = tiles.append_step(total, carry, drive)
            maps += ((carry, drive),)
        h, state, _ = tiles.chain_rows(total, state, place, FORM)

        steps = tl.where(place.live, tile.steps, 0)
        if checkpoints is not None:
            cx.store(checkpoints, tiles.checkpoint_index(tile, scan, place, FORM), h, steps > 0)
        first = tiles.state_index(place.batch * place.length + tile.time, scan, place, FORM)
        for k in tl.static_range(STEPS):
            h = cx.mul_add(maps[k][0], h, maps[k][1])
            at = tiles.offset(k, REVERSE)
            cx.store(out, first + at * (FORM.scans * FORM.state), h, at < steps)
    return state


@triton.jit(do_not_specialize=SIZES + X_STRIDES)
def s5_summarise(
    x, Lambda, step, step_scale, seq_idx, summaries,
    length: tl.int64, spans: tl.int32, span_segments: tl.int32,
    x_batch: tl.int64, x_time: tl.int64, x_group: tl.int64, x_mode: tl.int64, x_part: tl.int64,
    FORM: tl.constexpr, ADJOINT: tl.constexpr,
):  # fmt: skip
    """Reduce each span to one map h → A·h + v.

    With ADJOINT, `x` is the output's gradient and the map is the backward pass's, g ← conj(a)·(g + x),
    against the scan's direction. Threads own segments as in `s5_forward`.
    """
    place = tiles.locate(length, spans, span_segments, FORM)
    mode = tiles.load_mode(Lambda, step, place, FORM)
    source = x, x_batch, x_time, x_group, x_mode, x_part
    for reverse in tl.static_range(FORM.first_way(), FORM.last_way() + 1):
        runs, scan = tiles.find_scan(place, reverse, FORM)
        if runs:
            decay, state = _summarise(source, step_scale, seq_idx, mode, scan, place, reverse, ADJOINT, FORM)
            decay_index, state_index = tiles.summary_indices(place.span, scan, place, FORM)
            tiles.store_first_row(summaries, decay_index, decay, True, place)
            tiles.store_first_row(summaries, state_index, state, True, place)


@triton.jit
def _summarise(
    source, step_scale, seq_idx, mode, scan, place,
    REVERSE: tl.constexpr, ADJOINT: tl.constexpr, FORM: tl.constexpr,
):  # fmt: skip
    DESCENDING: tl.constexpr = REVERSE != ADJOINT
    zero = tiles.zeros(place)
    decay, state = (zero + 1.0, zero), (zero, zero)
    for position in range(0, place.count, FORM.rows):
        tile = tiles.tile_at(position, place, DESCENDING, FORM)
        tokens = tiles.fetch_tokens(step_scale, seq_idx, tile, place, REVERSE, FORM)
        if ADJOINT:
            raw = tiles.fetch(source, scan, tile, place, FORM.scans, FORM.dense_d_out, REVERSE, FORM)
        else:
            raw = tiles.fetch(source, place.group, tile, place, FORM.groups, FORM.dense_x, REVERSE, FORM)
        total = ()
        for k in tl.static_range(STEPS - 1 if ADJOINT else 0, -1 if ADJOINT else STEPS, -1 if ADJOINT else 1):
            _, _, gain, carry = tiles.prepare_step(mode, tokens, k, FORM)
            if ADJOINT:
                total = tiles.append_adjoint_step(total, carry, tiles.widen(raw[k], source))
            else:
                total = tiles.append_step(total, carry, cx.mul(gain, tiles.widen(raw[k], source)))
        _, state, tile_decay = tiles.chain_rows(total, state, place, FORM)
        decay = cx.mul(decay, tile_decay)
    return decay, state
