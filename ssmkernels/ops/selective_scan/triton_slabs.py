"""Reading and writing slabs, which hold one number for each channel and state, such as A or a checkpoint.

The caller's slabs are (channels, state). The kernels' own are (groups, state, width), in which neighbouring
lanes are neighbours.
"""

import triton
import triton.language as tl

from ssmkernels.ops.selective_scan.triton_math import STEPS
from ssmkernels.ops.selective_scan.triton_place import count_states


@triton.jit
def address(pointer, slab, block, place, CALLERS: tl.constexpr, FORM: tl.constexpr):
    """Pointers to the real parts of a block of one slab, as (states, channels), and their mask."""
    row, lane = tl.arange(0, FORM.states)[:, None], tl.arange(0, FORM.channels)[None, :]
    mask = (row < count_states(block, FORM)) & (lane < place.channels)
    state, channel = block * FORM.states, place.tile * FORM.channels
    if FORM.far:
        row, lane = row.to(tl.int64), lane.to(tl.int64)
        state, channel = state.to(tl.int64), channel.to(tl.int64)
    pointer += (slab * FORM.groups + place.group) * (FORM.width * FORM.state * FORM.parts)
    if CALLERS:
        first, offsets = channel * FORM.state + state, lane * FORM.state + row
    else:
        first, offsets = state * FORM.width + channel, row * FORM.width + lane
    return pointer + first * FORM.parts + offsets * FORM.parts, mask


@triton.jit
def load_number(pointers, mask, part_stride, FORM: tl.constexpr):
    number = (tl.load(pointers, mask, other=0.0),)
    if FORM.parts == 2:
        number += (tl.load(pointers + part_stride, mask, other=0.0),)
    return number


@triton.jit
def store_number(pointers, number, mask, part_stride):
    tl.store(pointers, number[0], mask)
    if len(number) == 2:
        tl.store(pointers + part_stride, number[1], mask)


@triton.jit
def load_block(pointer, slab, block, wanted, place, CALLERS: tl.constexpr, FORM: tl.constexpr):
    """A block of one slab, or zeros unless it is `wanted`."""
    pointers, mask = address(pointer, slab, block, place, CALLERS, FORM)
    return load_number(pointers, mask & wanted, 1, FORM)


@triton.jit
def store_block(pointer, slab, block, number, wanted, place, CALLERS: tl.constexpr, FORM: tl.constexpr):
    pointers, mask = address(pointer, slab, block, place, CALLERS, FORM)
    store_number(pointers, number, mask & wanted, 1)


@triton.jit
def checkpoint_slab(chunk, place):
    return place.batch * (tl.cdiv(place.length, STEPS) - 1) + chunk - 1


@triton.jit
def resume(carries, state, block, place, FORM: tl.constexpr):
    """Between chunks the state waits in registers if it is one block, and else in `carries`."""
    if FORM.blocks > 1:
        state = load_block(carries, place.own, block, True, place, False, FORM)
    return state


@triton.jit
def suspend(carries, state, block, place, FORM: tl.constexpr):
    if FORM.blocks > 1:
        store_block(carries, place.own, block, state, True, place, False, FORM)


@triton.jit
def enter_span(initial, carries, place, FORM: tl.constexpr):
    """Take up `initial`, or with several spans, the state that chaining them has left in `carries`."""
    state = load_block(carries, place.own, tl.cast(0, tl.int32), place.spans > 1, place, False, FORM)
    if place.spans == 1:
        for block in range(FORM.blocks):
            if initial is not None:
                state = load_block(initial, place.batch, tl.cast(block, tl.int32), True, place, True, FORM)
            suspend(carries, state, tl.cast(block, tl.int32), place, FORM)
    tl.debug_barrier()
    return state


@triton.jit
def leave_span(final, carries, state, ends_walk, place, FORM: tl.constexpr):
    if final is not None:
        for index in range(FORM.blocks):
            block = tl.cast(index, tl.int32)
            last = resume(carries, state, block, place, FORM)
            store_block(final, place.batch, block, last, ends_walk, place, True, FORM)
