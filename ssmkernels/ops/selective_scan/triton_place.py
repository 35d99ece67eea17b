"""What a program of the selective scan owns, and the order in which it walks that.

A program has `FORM.channels` channels of one group and one span of time. It walks the span in chunks of STEPS
steps, and each chunk in blocks of `FORM.states` states. Chunks and steps count in the scan's direction.
"""

import inspect
from collections import namedtuple

import triton
import triton.language as tl

from ssmkernels.ops.selective_scan.triton_math import STEPS

# `first` and `end` bound the span in chunks. `channel` is the first of `channels`. `own` numbers the slab
# that belongs to the batch row and span.
Place = namedtuple("Place", "batch group tile channel channels span spans own first end length")


def kernel(function):
    """`triton.jit`, blind to values and alignments, so that no length or batch size compiles anew."""
    names = [name for name in inspect.signature(function).parameters if name != "FORM"]
    return triton.jit(function, do_not_specialize=names, do_not_specialize_on_alignment=names)


@triton.jit
def locate(length, spans, span_chunks, FORM: tl.constexpr):
    # Tiles of channels vary fastest, so that programs that run together read the same B and C.
    program = tl.program_id(0)
    tile, program = program % FORM.tiles, program // FORM.tiles
    group, own = (program % FORM.groups).to(tl.int64), program // FORM.groups
    span, batch = own % spans, (own // spans).to(tl.int64)
    channel = group * FORM.width + tile * FORM.channels
    channels = FORM.channels
    if FORM.width % FORM.channels:
        channels = tl.minimum(channels, FORM.width - tile * FORM.channels)
    first = span * span_chunks
    end = tl.minimum(first + span_chunks, tl.cdiv(length, STEPS).to(tl.int32))
    return Place(batch, group, tile, channel, channels, span, spans, own.to(tl.int64), first, end, length)


@triton.jit
def when(chunk, place, FORM: tl.constexpr):
    """A chunk's first time, and its number of steps, which is 0 outside the span."""
    position = chunk.to(tl.int64) * STEPS
    steps = tl.minimum(place.length - position, STEPS).to(tl.int32)
    steps = tl.where((chunk >= place.first) & (chunk < place.end), steps, 0)
    return place.length - 1 - position if FORM.reverse else position, steps


@triton.jit
def following(chunk, block, WAY: tl.constexpr, FORM: tl.constexpr):
    """The chunk and block that come next in a walk."""
    wraps = block == FORM.blocks - 1
    return tl.where(wraps, chunk + WAY, chunk), tl.where(wraps, 0, block + 1)


@triton.jit
def count_states(block, FORM: tl.constexpr):
    count = FORM.states
    if FORM.state != FORM.blocks * FORM.states:
        count = FORM.state - block * FORM.states
    return count
