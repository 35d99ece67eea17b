"""Where a program of S4D's scan works, and how it reads and writes its tiles.

A program owns one channel, one span of time and a group of rows. Its tables serve a whole run of rows with
the same step, and where steps differ, `order` lists the rows so that equal ones are neighbours. A tile is
consecutive chunks of one row, so no product ever mixes two rows. A reversed scan counts from the end.

Time is contiguous. The length and the other strides arrive in units of FORM.vector elements, which tells the
compiler how wide an access may be without compiling for each size.
"""

import triton
import triton.language as tl

from ssmkernels.ops import triton_complex as cx
from ssmkernels.ops.s4d_kernel import triton_modes as modal
from ssmkernels.ops.s4d_kernel import triton_products as products
from ssmkernels.ops.s4d_kernel.triton_modes import MODES, STEPS
from ssmkernels.ops.triton_activations import silu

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
_SPANS_AT_ONCE, _LONGEST_RUN = tl.constexpr(16), tl.constexpr(32)


@triton.jit
def locate(batch, channels, group_rows, spans):
    """The channel, the span, and where the group starts and ends in the order of rows."""
    program = tl.program_id(0)
    first = program // channels // spans * group_rows
    channel = (program % channels).to(tl.int64)
    return channel, program // channels % spans, first, tl.minimum(first + group_rows, batch)


@triton.jit
def row_at(order, member):
    return member.to(tl.int64) if order is None else tl.load(order + member)


@triton.jit
def find_run(order, steps, step_row, member, end):
    """The step of a group's member, and where the run of members with that step ends."""
    delta = tl.load(steps + row_at(order, member) * step_row)
    if order is not None:
        members = tl.minimum(member + 1 + tl.arange(0, _LONGEST_RUN), end)
        deltas = tl.load(steps + tl.load(order + members, members < end, other=0) * step_row)
        end = tl.min(tl.where(deltas == delta, tl.minimum(member + _LONGEST_RUN, end), members), 0)
    return delta, end


@triton.jit
def advance(member, position, span_tiles):
    """One loop walks the tiles of a whole run, so that the next row's loads start during this one."""
    wraps = position + 1 == span_tiles
    return tl.where(wraps, member + 1, member), tl.where(wraps, 0, position + 1)


@triton.jit
def find_tile(row, index, vectors, REVERSE: tl.constexpr, FORM: tl.constexpr):
    """Tile `index` of a row: that row, the tile's start, its samples' offsets, and which of them exist."""
    STRETCH: tl.constexpr = FORM.chunks * STEPS // FORM.vector
    done = index.to(tl.int64) * STRETCH
    left = tl.minimum(vectors - done, STRETCH).to(tl.int32)  # negative if the last span overshoots
    offsets = products.tile_offsets(FORM.chunks, REVERSE)
    if REVERSE:
        # The tensor comes first, or Triton 3.8's interpreter takes the difference for a constant.
        return row, vectors - done - STRETCH, offsets, offsets >= (-left + STRETCH) * FORM.vector
    else:
        return row, done, offsets, offsets < left * FORM.vector


@triton.jit
def point(tensor, strides, channel, tile, FORM: tl.constexpr):
    row, start, offsets, _ = tile
    return tensor + (row * strides[0] + channel * strides[1] + start) * FORM.vector + offsets


@triton.jit
def fetch(tensor, strides, channel, tile, FORM: tl.constexpr):
    return tl.load(point(tensor, strides, channel, tile, FORM), tile[3], other=0.0)


@triton.jit
def fetch_gate(gate, strides, channel, tile, FORM: tl.constexpr):
    """silu(gate) and its slope."""
    return silu(fetch(gate, strides, channel, tile, FORM).to(tl.float32))


@triton.jit
def add_other_blocks(y, partial, sizes, channel, tile, FORM: tl.constexpr):
    """The sum over blocks of modes, which passes from launch to launch, and where it is complete."""
    channels, vectors, modes, first_mode = sizes
    if partial is None:
        return y, tile[3]
    else:
        pointers = point(partial, (channels * vectors, vectors), channel, tile, FORM)
        y += tl.load(pointers, tile[3] & (first_mode > 0), other=0.0)
        tl.store(pointers, y, tile[3] & (first_mode + MODES < modes))
        return y, tile[3] & (first_mode + MODES >= modes)


@triton.jit
def chunks_after(index, length, FORM: tl.constexpr):
    """0 for a thread's chunk of tile `index` that ends the row, more before it, and less after it."""
    after_first = (length - 1) // STEPS - index.to(tl.int64) * FORM.chunks
    return tl.minimum(after_first, FORM.chunks).to(tl.int32) - modal.own_places(FORM.chunks)


@triton.jit
def fetch_tail(tensor, strides, channel, row, length, REVERSE: tl.constexpr, FORM: tl.constexpr):
    """The samples of the last chunk, by how many steps they come before the last one."""
    lag = tl.arange(0, STEPS)
    pointers = tensor + (row * strides[0] + channel * strides[1]) * FORM.vector
    pointers += lag if REVERSE else length - 1 - lag
    return tl.load(pointers, lag <= (length - 1) % STEPS, other=0.0).to(tl.float32)


@triton.jit
def summary_index(sequence, span, spans):
    """Of a span's state. Its derivative is the next number."""
    return ((sequence.to(tl.int64) * spans + span) * MODES + modal.own_mode()) * 2


@triton.jit
def enter_span(summaries, sequence, span, spans, span_steps, exponent):
    """What the earlier spans leave in a state of gain 1, and in its derivative.

    Rows that are divided into spans are never grouped or reordered.
    """
    state, slope = modal.filled(0.0), modal.filled(0.0)
    if summaries is not None:
        for first in range(0, spans - 1, _SPANS_AT_ONCE):
            earlier = first + modal.own_places(_SPANS_AT_ONCE)
            lags = tl.maximum(span - 1 - earlier, 0) * span_steps
            weights, index = modal.power(exponent, lags), summary_index(sequence, earlier, spans)
            states = cx.load(summaries, index, earlier < span)
            slopes = cx.add(cx.load(summaries, index + 1, earlier < span), cx.scale(states, lags))
            state = cx.add(state, modal.total(cx.mul(weights, states)))
            slope = cx.add(slope, modal.total(cx.mul(weights, slopes)))
        state, slope = modal.add_quarters(state), modal.add_quarters(slope)
    return state, slope
