"""Where a program of S4D's scan works, and how it reads and writes its tiles.

A program owns one channel, one span of time and a group of rows that share a step, and it builds its tables
once for them. A tile is consecutive chunks of one row, so no product ever mixes two rows. A reversed scan
counts its steps from the end.

Time is contiguous. The length and the other strides arrive in units of FORM.vector elements, which tells the
compiler how wide an access may be without compiling for each size.
"""

import triton
import triton.language as tl

from ssmkernels.ops import triton_complex as cx
from ssmkernels.ops.s4d_kernel import triton_modes as modal
from ssmkernels.ops.s4d_kernel import triton_products as products
from ssmkernels.ops.s4d_kernel.triton_modes import MODES, STEPS

SIZES = (
    "batch",
    "channels",
    "vectors",
    "modes",
    "first_mode",
    "group_rows",
    "spans",
    "span_tiles",
    "step_row",
)
_SPANS_AT_ONCE = tl.constexpr(16)


@triton.jit
def locate(batch, channels, group_rows, spans):
    """The channel, the span, and the group's first row and end."""
    program = tl.program_id(0)
    first_row = program // channels // spans * group_rows
    return (
        program % channels,
        program // channels % spans,
        first_row,
        tl.minimum(first_row + group_rows, batch),
    )


@triton.jit
def find_tile(row, end_row, index, vectors, REVERSE: tl.constexpr, FORM: tl.constexpr):
    """Tile `index` of a row: that row, where the tile starts, its samples' offsets, and which of them exist."""
    STRETCH: tl.constexpr = FORM.chunks * STEPS // FORM.vector
    done = index.to(tl.int64) * STRETCH
    left = tl.where(row < end_row, tl.maximum(tl.minimum(vectors - done, STRETCH), 0), 0).to(tl.int32)
    offsets = products.tile_offsets(FORM.chunks, REVERSE)
    if REVERSE:
        return row, vectors - done - STRETCH, offsets, offsets >= (STRETCH - left) * FORM.vector
    else:
        return row, done, offsets, offsets < left * FORM.vector


@triton.jit
def find_next_tile(
    row, end_row, index, first_tile, span_tiles, vectors, REVERSE: tl.constexpr, FORM: tl.constexpr
):
    wraps = index + 1 == first_tile + span_tiles
    row, index = tl.where(wraps, row + 1, row), tl.where(wraps, first_tile, index + 1)
    return find_tile(row, end_row, index, vectors, REVERSE, FORM)


@triton.jit
def point(tensor, strides, channel, tile, FORM: tl.constexpr):
    row, start, offsets, _ = tile
    return tensor + (row * strides[0] + channel * strides[1] + start) * FORM.vector + offsets


@triton.jit
def fetch(tensor, strides, channel, tile, FORM: tl.constexpr):
    if tensor is None:
        return 0.0
    else:
        return tl.load(point(tensor, strides, channel, tile, FORM), tile[3], other=0.0)


@triton.jit
def add_other_blocks(y, partial, sizes, channel, tile, FORM: tl.constexpr):
    """With several blocks of modes, their sum passes from launch to launch. Returns it and where it is whole."""
    channels, vectors, modes, first_mode = sizes
    if partial is None:
        return y, tile[3]
    else:
        pointers = point(partial, (channels * vectors, vectors), channel, tile, FORM)
        y += tl.load(pointers, tile[3] & (first_mode > 0), other=0.0)
        tl.store(pointers, y, tile[3] & (first_mode + MODES < modes))
        return y, tile[3] & (first_mode + MODES >= modes)


@triton.jit
def chunk_starts(index, FORM: tl.constexpr):
    """How many steps come before each of a thread's chunks in tile `index`."""
    return (index.to(tl.int64) * FORM.chunks + modal.own_places(FORM.chunks)) * STEPS


@triton.jit
def fetch_tail(tensor, strides, channel, row, length, wanted, REVERSE: tl.constexpr, FORM: tl.constexpr):
    """The samples of the last chunk, by how many steps they come before the last one."""
    lag = tl.arange(0, STEPS)
    pointers = tensor + (row * strides[0] + channel * strides[1]) * FORM.vector
    pointers += lag if REVERSE else length - 1 - lag
    return tl.load(pointers, wanted & (lag <= (length - 1) % STEPS), other=0.0).to(tl.float32)


@triton.jit
def summary_index(sequence, span, spans):
    """Of a span's state. Its derivative is the next number."""
    return ((sequence.to(tl.int64) * spans + span) * MODES + modal.own_mode()) * 2


@triton.jit
def enter_span(summaries, sequence, span, spans, span_steps, exponent, SLOPE: tl.constexpr):
    """What the earlier spans leave in a state of gain 1, and if SLOPE in its derivative."""
    state, slope = modal.filled(0.0), modal.filled(0.0)
    if summaries is not None:
        for first in range(0, spans - 1, _SPANS_AT_ONCE):
            earlier = first + modal.own_places(_SPANS_AT_ONCE)
            lags = tl.maximum(span - 1 - earlier, 0) * span_steps
            weights, index = modal.power(exponent, lags), summary_index(sequence, earlier, spans)
            states = cx.load(summaries, index, earlier < span)
            state = cx.add(state, modal.total(cx.mul(weights, states)))
            if SLOPE:
                slopes = cx.add(cx.load(summaries, index + 1, earlier < span), cx.scale(states, lags))
                slope = cx.add(slope, modal.total(cx.mul(weights, slopes)))
        state, slope = modal.add_quarters(state), modal.add_quarters(slope)
    return state, slope
