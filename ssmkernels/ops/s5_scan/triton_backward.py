"""The backward S5 kernel, and the kernel that adds up its partial sums."""

import triton
import triton.language as tl

from ssmkernels.ops import triton_complex as cx
from ssmkernels.ops.s5_scan import triton_tiles as tiles
from ssmkernels.ops.s5_scan.triton_forward import SIZES, X_STRIDES
from ssmkernels.ops.s5_scan.triton_math import slopes
from ssmkernels.ops.s5_scan.triton_tiles import STEPS


@triton.jit(do_not_specialize=(*SIZES, *X_STRIDES, "d_batch", "d_time", "d_scan", "d_mode", "d_part"))
def s5_backward(
    x, Lambda, step, step_scale, seq_idx, checkpoints, d_out, d_last_state, summaries,
    d_x, d_initial_state, mode_sums, scale_sums,
    length: tl.int64, spans: tl.int32, span_segments: tl.int32,
    x_batch: tl.int64, x_time: tl.int64, x_group: tl.int64, x_mode: tl.int64, x_part: tl.int64,
    d_batch: tl.int64, d_time: tl.int64, d_scan: tl.int64, d_mode: tl.int64, d_part: tl.int64,
    FORM: tl.constexpr,
):  # fmt: skip
    """g[t] = d_out[t] + conj(a[t+1])·g[t+1], and from it every gradient of csrc/math/s5.h.

    A thread owns one segment of one mode in each tile. It recomputes the segment's states from its
    checkpoint, the rows chain their adjoint maps, and the thread walks its segment against the scan.

    Sums over programs are left to `s5_add_sums`: `mode_sums` is (batch, spans, 3·groups·state), with Λ's
    gradient and then step's, and `scale_sums` is (batch, blocks, length, groups).
    """
    place = tiles.locate(length, spans, span_segments, FORM)
    mode = tiles.load_mode(Lambda, step, place, FORM)
    inputs = (x, x_batch, x_time, x_group, x_mode, x_part), (d_out, d_batch, d_time, d_scan, d_mode, d_part)
    zero = tiles.zeros(place)
    sums = (zero, zero), zero
    for reverse in tl.static_range(FORM.first_way(), FORM.last_way() + 1):
        runs, scan = tiles.find_scan(place, reverse, FORM)
        if runs:
            g = tiles.enter_span(d_last_state, summaries, scan, place, 1 - reverse, FORM)
            g, sums = _walk(
                inputs, step_scale, seq_idx, checkpoints, d_x, scale_sums,
                g, sums, mode, scan, place, reverse, FORM,
            )  # fmt: skip
            tiles.leave_span(d_initial_state, g, scan, place, 1 - reverse, FORM)
        # The second direction adds to what other threads stored for the first.
        tl.debug_barrier()

    ALL_MODES: tl.constexpr = FORM.groups * FORM.state
    own = place.block * FORM.modes + tl.arange(0, FORM.modes)
    index = place.group * FORM.state + own
    mode_sums += (place.batch * spans + place.span) * (3 * ALL_MODES)
    tl.store(mode_sums + 2 * index, tl.sum(sums[0][0], 0), own < FORM.state)
    tl.store(mode_sums + 2 * index + 1, -tl.sum(sums[0][1], 0), own < FORM.state)
    tl.store(mode_sums + 2 * ALL_MODES + index, tl.sum(sums[1], 0), own < FORM.state)


@triton.jit
def _fetch(
    inputs, step_scale, seq_idx, checkpoints, position, scan, place, REVERSE: tl.constexpr, FORM: tl.constexpr
):
    tile = tiles.tile_at(position, place, 1 - REVERSE, FORM)
    return (
        tiles.fetch_tokens(step_scale, seq_idx, tile, place, REVERSE, FORM),
        cx.load(checkpoints, tiles.checkpoint_index(tile, scan, place, FORM), place.live & (tile.steps > 0)),
        tiles.fetch(inputs[0], place.group, tile, place, FORM.groups, FORM.dense_x, REVERSE, FORM),
        tiles.fetch(inputs[1], scan, tile, place, FORM.scans, FORM.dense_d_out, REVERSE, FORM),
    )


@triton.jit
def _walk(
    inputs, step_scale, seq_idx, checkpoints, d_x, scale_sums, carried, sums, mode, scan, place,
    REVERSE: tl.constexpr, FORM: tl.constexpr,
):  # fmt: skip
    # A group that runs both ways adds the second direction's gradients to the first's.
    ADDS: tl.constexpr = REVERSE and FORM.first_way() == 0
    ran_forward = tiles.find_scan(place, 0, FORM)[0]
    fetched = _fetch(inputs, step_scale, seq_idx, checkpoints, 0, scan, place, REVERSE, FORM)
    for position in range(0, place.count, FORM.rows):
        tokens, checkpoint, raw_x, raw_d_out = fetched
        following = position + FORM.rows
        fetched = _fetch(inputs, step_scale, seq_idx, checkpoints, following, scan, place, REVERSE, FORM)
        tile = tiles.tile_at(position, place, 1 - REVERSE, FORM)
        carries, gains, history = _replay(checkpoint, raw_x, inputs[0], tokens, mode, FORM)

        total = ()
        for k in tl.static_range(STEPS - 1, -1, -1):
            total = tiles.append_adjoint_step(total, carries[k], tiles.widen(raw_d_out[k], inputs[1]))
        g, carried, _ = tiles.chain_rows(total, carried, place, FORM)

        steps = tl.where(place.live, tile.steps, 0)
        token = place.batch * place.length + tile.time
        first = (token * FORM.groups + place.group) * FORM.state + place.mode
        d_scales = ()
        for k in tl.static_range(STEPS - 1, -1, -1):
            g = cx.add(g, tiles.widen(raw_d_out[k], inputs[1]))
            at = tiles.offset(k, REVERSE)
            index = first + at * (FORM.groups * FORM.state)
            d_input = cx.mul(cx.conj(gains[k]), g)
            if ADDS:
                d_input = cx.add(d_input, cx.load(d_x, index, (at < steps) & ran_forward))
            cx.store(d_x, index, d_input, at < steps)
            sums, d_scale = _differentiate_step(sums, g, history[k], mode, FORM)
            d_scales = d_scales + (d_scale,) if REVERSE else (d_scale,) + d_scales  # in order of time
            g = cx.mul(cx.conj(carries[k]), g)

        if scale_sums is not None:
            d_scale = _sum_lanes(d_scales, place, FORM)
            time = (place.batch * FORM.blocks + place.block) * place.length + tile.time + place.lane
            own = scale_sums + time * FORM.groups + place.group
            if ADDS:
                d_scale += tl.load(own, (place.lane < tile.steps) & ran_forward, other=0.0)
            tl.store(own, d_scale, place.lane < tile.steps)
    return carried, sums


@triton.jit
def _replay(h, raw_x, source, tokens, mode, FORM: tl.constexpr):
    """Walk a segment from its checkpoint, keeping each step's carry, its gain and what its gradients need."""
    carries, gains, history = (), (), ()
    for k in tl.static_range(STEPS):
        scale, decay, gain, carry = tiles.prepare_step(mode, tokens, k, FORM)
        x, carried_h = tiles.widen(raw_x[k], source), cx.mul(carry, h)
        # Under zero-order hold σ is the decay, so σ·h comes for free.
        before = tiles.unless_restart(h, tokens, k) if FORM.bilinear else carried_h
        carries, gains = carries + (carry,), gains + (gain,)
        history += ((scale, decay, gain, x, before),)
        h = cx.mul_add(gain, x, carried_h)
    return carries, gains, history


@triton.jit
def _differentiate_step(sums, g, taken, mode, FORM: tl.constexpr):
    """Add one step's share to the gradients of conj(Λ) and step, and give that of its scale."""
    Lambda, _, step = mode
    scale, decay, gain, x, before = taken
    delta = scale * step
    sigma, beta = slopes(mode, delta if FORM.scaled else step, decay, gain, FORM.bilinear)
    through_state = cx.mul(cx.conj(g), cx.mul(sigma, before) if FORM.bilinear else before)
    through_input = cx.mul(cx.conj(g), x)
    d_delta = cx.mul_add(Lambda, through_state, cx.mul(sigma, through_input))[0]
    d_Lambda_conj = cx.mul_add(beta, through_input, cx.add(cx.scale(through_state, delta), sums[0]))
    return (d_Lambda_conj, sums[1] + scale * d_delta), step * d_delta


@triton.jit
def _sum_lanes(values, place, FORM: tl.constexpr):
    """Lane k gets the sum of `values[k]` over the lanes of its row.

    Each round halves the number of values by giving half of them to the partner lane, so 8 values take
    7 shuffles where separate sums would take 24.
    """
    for level in tl.static_range(tl.constexpr(FORM.modes.bit_length() - 1)):
        partner = (place.lane ^ (1 << level)).broadcast_to(values[0].shape)
        if len(values) == 1:
            values = (values[0] + tl.gather(values[0], partner, axis=1),)
        else:
            upper = (place.lane & (1 << level)) != 0
            halved = ()
            for i in tl.static_range(0, len(values), 2):
                given = tl.where(upper, values[i], values[i + 1])
                halved += (tl.where(upper, values[i + 1], values[i]) + tl.gather(given, partner, axis=1),)
            values = halved
    return values[0]


@triton.jit(do_not_specialize=("parts", "tokens"))
def s5_add_sums(
    mode_sums, scale_sums, d_Lambda, d_step, d_step_scale, parts: tl.int64, tokens: tl.int64,
    ALL_MODES: tl.constexpr, BLOCKS: tl.constexpr, COLUMNS: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    """Add the partial sums of `s5_backward` in a fixed order.

    The first programs each own COLUMNS columns of `mode_sums`, which has `parts` rows. The others each own
    TOKENS of the `tokens` = length·groups scales of one batch row.
    """
    MODE_PROGRAMS: tl.constexpr = (3 * ALL_MODES + COLUMNS - 1) // COLUMNS
    program = tl.program_id(0)
    if program < MODE_PROGRAMS:
        column = program * COLUMNS + tl.arange(0, COLUMNS)
        total = tl.zeros((128, COLUMNS), tl.float32)
        for start in range(0, parts, 128):
            part = start + tl.arange(0, 128)[:, None].to(tl.int64)
            exists = (part < parts) & (column < 3 * ALL_MODES)
            total += tl.load(mode_sums + part * (3 * ALL_MODES) + column, exists, other=0.0)
        result = tl.sum(total, 0)
        tl.store(d_Lambda + column, result, column < 2 * ALL_MODES)
        tl.store(
            d_step + (column - 2 * ALL_MODES), result, (column >= 2 * ALL_MODES) & (column < 3 * ALL_MODES)
        )
    elif scale_sums is not None:
        pieces = tl.cdiv(tokens, TOKENS)
        batch, piece = (program - MODE_PROGRAMS) // pieces, (program - MODE_PROGRAMS) % pieces
        token = piece * TOKENS + tl.arange(0, TOKENS)
        d_scale = tl.zeros((TOKENS,), tl.float32)
        for block in tl.range(BLOCKS, loop_unroll_factor=min(BLOCKS, 16)):
            d_scale += tl.load(
                scale_sums + (batch * BLOCKS + block) * tokens + token, token < tokens, other=0.0
            )
        tl.store(d_step_scale + batch * tokens + token, d_scale, token < tokens)
