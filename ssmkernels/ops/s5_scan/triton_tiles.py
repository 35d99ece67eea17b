"""How the S5 kernels divide a sequence among programs and threads, and how they pass the state between them.

Time is cut into segments of STEPS steps. A tile is `FORM.rows` consecutive segments of `FORM.modes`
modes, and a thread owns one segment of one mode, which it walks in registers. A program walks the tiles of
one span of time. Every tensor here is (rows, modes), and a segment's steps are a tuple in scan order.
"""

from collections import namedtuple

import triton
import triton.language as tl

from ssmkernels.ops import triton_complex as cx
from ssmkernels.ops.s5_scan.triton_math import discretize, make_mode
from ssmkernels.ops.s5_scan.triton_plan import SEGMENT_STEPS

STEPS = tl.constexpr(SEGMENT_STEPS)

# What a program owns. `first` and `count` are its span in segments; `live` masks modes past the state size.
Place = namedtuple("Place", "batch group block span spans first count length row lane mode live")
# Each row's segment, its first time, and how many of its steps exist.
Tile = namedtuple("Tile", "segment time steps")


@triton.jit
def locate(length, spans, span_segments, FORM: tl.constexpr):
    # Blocks of modes vary fastest, so that programs that run together read neighbouring memory.
    program = tl.program_id(0)
    block, program = program % FORM.blocks, program // FORM.blocks
    group, program = program % FORM.groups, program // FORM.groups
    span, batch = program % spans, (program // spans).to(tl.int64)
    first = span * span_segments
    count = tl.minimum(span_segments, tl.cdiv(length, STEPS).to(tl.int32) - first)
    row, lane = tl.arange(0, FORM.rows)[:, None], tl.arange(0, FORM.modes)[None, :]
    mode = block * FORM.modes + lane
    live = mode < FORM.state if FORM.state % FORM.modes else tl.full(mode.shape, True, tl.int1)
    return Place(batch, group, block, span, spans, first, count, length, row, lane, mode, live)


@triton.jit
def find_scan(place, REVERSE: tl.constexpr, FORM: tl.constexpr):
    """Whether the program's group runs in this direction, and that scan's index on the scans axis."""
    member = place.group % len(FORM.directions)
    scan = place.group // len(FORM.directions) * FORM.scans_before(len(FORM.directions))
    directions = 0
    for i in tl.static_range(len(FORM.directions)):
        directions = tl.where(member == i, FORM.direction(i), directions)
        scan += tl.where(member == i, FORM.scans_before(i), 0)
    if REVERSE:
        return (directions & 2) != 0, scan + (directions & 1)
    else:
        return (directions & 1) != 0, scan


@triton.jit
def load_mode(Lambda, step, place, FORM: tl.constexpr):
    index = place.group * FORM.state + place.mode
    return make_mode(
        cx.load_unaligned(Lambda, index, place.live), tl.load(step + index, place.live, other=0.0)
    )


@triton.jit
def state_index(leading, scan, place, FORM: tl.constexpr):
    """The thread's number in a contiguous (leading, scans, state) array."""
    return (leading * FORM.scans + scan) * FORM.state + place.mode


@triton.jit
def checkpoint_index(tile, scan, place, FORM: tl.constexpr):
    return state_index(place.batch * tl.cdiv(place.length, STEPS) + tile.segment, scan, place, FORM)


@triton.jit
def summary_indices(span, scan, place, FORM: tl.constexpr):
    """Where a span's A and v lie in the summaries, which are (batch, spans, 2, scans, state) numbers."""
    leading = 2 * (place.batch * place.spans + span)
    return state_index(leading, scan, place, FORM), state_index(leading + 1, scan, place, FORM)


@triton.jit
def zeros(place):
    return tl.zeros((place.row + place.lane).shape, tl.float32)


@triton.jit
def store_first_row(array, index, value, mask, place):
    cx.store(array, index + 0 * place.row, value, mask & place.live & (place.row == 0))


@triton.jit
def tile_at(position, place, DESCENDING: tl.constexpr, FORM: tl.constexpr):
    """The tile that starts `position` segments into the walk. Its rows are in walking order."""
    position += place.row
    segment = place.first + (place.count - 1 - position if DESCENDING else position)
    time = segment.to(tl.int64) * STEPS
    steps = tl.minimum(place.length - time, STEPS).to(tl.int32)
    return Tile(segment, time, tl.where(position < place.count, steps, 0))


@triton.jit
def offset(k, REVERSE: tl.constexpr):
    """Where in time, from the segment's start, the scan takes its k-th step."""
    return STEPS - 1 - k if REVERSE else k


@triton.jit
def fetch(
    source,
    slot,
    tile,
    place,
    SLOTS: tl.constexpr,
    DENSE: tl.constexpr,
    REVERSE: tl.constexpr,
    FORM: tl.constexpr,
):
    """Start loading each step of a (batch, length, slots, state, 2) tensor, given as (pointer, *strides)."""
    pointer, batch_stride, time_stride, slot_stride, mode_stride, part_stride = source
    steps = tl.where(place.live, tile.steps, 0)
    raw = ()
    if DENSE:
        first = ((place.batch * place.length + tile.time) * SLOTS + slot) * FORM.state + place.mode
        words = cx.as_words(pointer) + first
        for k in tl.static_range(STEPS):
            at = offset(k, REVERSE)
            raw += ((tl.load(words + at * (SLOTS * FORM.state), at < steps, other=0),),)
    else:
        # The interpreter ignores the strides' declared type, and their multiples may not fit in 32 bits.
        time_stride, slot_stride = tl.cast(time_stride, tl.int64), tl.cast(slot_stride, tl.int64)
        mode_stride = tl.cast(mode_stride, tl.int64)
        parts = pointer + place.batch * batch_stride + slot * slot_stride + place.mode * mode_stride
        parts += tile.time * time_stride
        for k in tl.static_range(STEPS):
            at = offset(k, REVERSE)
            real = parts + at * time_stride
            raw += (
                (tl.load(real, at < steps, other=0.0), tl.load(real + part_stride, at < steps, other=0.0)),
            )
    return raw


@triton.jit
def widen(raw, source):
    """One fetched step as a complex number. Kept apart from `fetch`, since it waits for the load."""
    if len(raw) == 1:
        return cx.unpack(raw[0], source[0].dtype.element_ty)
    else:
        return raw[0].to(tl.float32), raw[1].to(tl.float32)


@triton.jit
def fetch_tokens(step_scale, seq_idx, tile, place, REVERSE: tl.constexpr, FORM: tl.constexpr):
    """In lane k, step k's scale (0 past the end) and whether it continues the sequence before it."""
    at = offset(place.lane, REVERSE)
    time = tile.time + at
    token = place.batch * place.length + time
    exists = (at >= 0) & (at < tile.steps)
    if step_scale is None:
        scales = exists.to(tl.float32)
    else:
        scales = tl.load(step_scale + token * FORM.groups + place.group, exists, other=0.0)
    if seq_idx is None:
        return (scales,)
    else:
        follows = exists & (time != (place.length - 1 if REVERSE else 0))
        before = tl.load(seq_idx + token + (1 if REVERSE else -1), follows, other=0)
        return scales, (tl.load(seq_idx + token, follows, other=0) == before).to(tl.int32)


@triton.jit
def _from_lane(values, k: tl.constexpr):
    return tl.gather(values, tl.full(values.shape, k, tl.int32), axis=1)


@triton.jit
def prepare_step(mode, tokens, k: tl.constexpr, FORM: tl.constexpr):
    """Step k's scale, decay and gain, and the factor that carries the state into it."""
    scale = _from_lane(tokens[0], k)
    if FORM.scaled:
        decay, gain = discretize(mode, scale * mode[2], FORM.bilinear)
        carry = decay
    else:
        # The same for every step, so the compiler lifts it out of the loop.
        decay, gain = discretize(mode, mode[2], FORM.bilinear)
        carry = cx.where(scale != 0, decay, (1.0, 0.0))
    return scale, decay, gain, unless_restart(carry, tokens, k)


@triton.jit
def unless_restart(value, tokens, k: tl.constexpr):
    """`value`, or zero where a packed sequence starts at step k."""
    if len(tokens) == 2:
        value = cx.where(_from_lane(tokens[1], k) != 0, value, (0.0, 0.0))
    return value


@triton.jit
def append_step(total, carry, drive):
    """Extend a segment's map h → A·h + v, given as (A, v), or as () for no steps, by one step."""
    if len(total) == 0:
        return carry, drive
    else:
        return cx.mul(carry, total[0]), cx.mul_add(carry, total[1], drive)


@triton.jit
def append_adjoint_step(total, carry, d_out):
    """`append_step` for the backward pass's step g → conj(carry)·(g + d_out)."""
    carry = cx.conj(carry)
    if len(total) == 0:
        return carry, cx.mul(carry, d_out)
    else:
        return cx.mul(carry, total[0]), cx.mul(carry, cx.add(total[1], d_out))


@triton.jit
def _compose(a_re, a_im, v_re, v_im, next_a_re, next_a_im, next_v_re, next_v_im):
    a, v = append_step(((a_re, a_im), (v_re, v_im)), (next_a_re, next_a_im), (next_v_re, next_v_im))
    return a[0], a[1], v[0], v[1]


@triton.jit
def _from_row_above(value, place, FORM: tl.constexpr):
    # Flat, because a gather along an axis makes the compiler transpose the whole tile to keep it in a warp.
    THREADS: tl.constexpr = FORM.rows * FORM.modes
    above = (tl.arange(0, THREADS) + (THREADS - FORM.modes)) % THREADS
    words = tl.gather(cx.pack(value, tl.float32).reshape(THREADS), above, 0)
    return cx.unpack(words.reshape(value[0].shape), tl.float32)


@triton.jit
def chain_rows(total, state, place, FORM: tl.constexpr):
    """Chain the rows' maps, starting from `state`, which only the first row needs to hold.

    Returns the state that enters each row, and in the first row the state after the tile and its whole decay.
    """
    a, v = total
    if FORM.rows == 1:
        return state, cx.mul_add(a, state, v), a
    else:
        v = cx.where(place.row == 0, cx.mul_add(a, state, v), v)
        a_re, a_im, v_re, v_im = tl.associative_scan((a[0], a[1], v[0], v[1]), 0, _compose)
        above = _from_row_above((v_re, v_im), place, FORM)
        return cx.where(place.row == 0, state, above), above, _from_row_above((a_re, a_im), place, FORM)


@triton.jit
def enter_span(initial, summaries, scan, place, DESCENDING: tl.constexpr, FORM: tl.constexpr):
    """The state that enters the program's span: `initial`, carried through the spans walked before it."""
    zero = zeros(place)
    state = zero, zero
    if initial is not None:
        state = cx.add(
            state, cx.load_unaligned(initial, state_index(place.batch, scan, place, FORM), place.live)
        )
    earlier = place.spans - 1 - place.span if DESCENDING else place.span
    for start in range(0, earlier, FORM.rows):
        position = start + place.row
        span = place.spans - 1 - position if DESCENDING else position
        decay_index, state_at = summary_indices(span, scan, place, FORM)
        exists = place.live & (position < earlier)
        decay = cx.where(exists, cx.load(summaries, decay_index, exists), (1.0, 0.0))
        state = chain_rows((decay, cx.load(summaries, state_at, exists)), state, place, FORM)[1]
    return state


@triton.jit
def leave_span(final, state, scan, place, DESCENDING: tl.constexpr, FORM: tl.constexpr):
    """Store the state after the whole walk, if it is wanted and this program's span ends the walk."""
    if final is not None:
        ends_walk = place.span == (0 if DESCENDING else place.spans - 1)
        store_first_row(final, state_index(place.batch, scan, place, FORM), state, ends_walk, place)
