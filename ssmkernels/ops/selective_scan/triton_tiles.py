"""What a program of the selective scan owns, and how it reads and writes that.

A program has `FORM.channels` channels of one group and one span of time. It walks the span in chunks of STEPS
steps, and each chunk in blocks of `FORM.states` states. Chunks and steps count in the scan's direction.

A view is (pointer, row stride, time stride, part stride), at the program's first row: a channel for u and its
like, state 0 for B and C. A slab is one number for each channel and state. The caller's slabs are (channels,
state), and the kernels' own are (groups, state, width), in which neighbouring lanes are neighbours.
"""

from collections import namedtuple

import triton
import triton.language as tl

from ssmkernels.ops.selective_scan import triton_math as math
from ssmkernels.ops.selective_scan.triton_math import LOG2_E, RESTART, STEPS
from ssmkernels.ops.triton_activations import softplus

# `first` and `end` bound the span in chunks. `channel` is the first of `channels`. `own` numbers the slab
# that belongs to the batch row and span.
Place = namedtuple("Place", "batch group tile channel channels span spans own first end length")


def kernel(function):
    """`triton.jit`, blind to values and alignments, so that no length or batch size compiles anew."""
    names = [
        name for name in function.__code__.co_varnames[: function.__code__.co_argcount] if name != "FORM"
    ]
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
def token_view(pointer, batch_stride, channel_stride, time_stride, place):
    # The interpreter ignores the strides' declared type, and their multiples may not fit in 32 bits.
    pointer += place.batch * batch_stride + place.channel * channel_stride
    return pointer, tl.cast(channel_stride, tl.int64), tl.cast(time_stride, tl.int64), 0


@triton.jit
def coefficient_view(
    pointer, batch_stride, group_stride, state_stride, time_stride, part_stride, group, place
):
    """The strides of a constant B or C are all zero."""
    pointer += place.batch * batch_stride + group * group_stride
    return pointer, tl.cast(state_stride, tl.int64), tl.cast(time_stride, tl.int64), part_stride


@triton.jit
def _count_steps(chunk, place):
    steps = tl.minimum(place.length - chunk.to(tl.int64) * STEPS, STEPS).to(tl.int32)
    return tl.where((chunk >= place.first) & (chunk < place.end), steps, 0)


@triton.jit
def _first_time(chunk, place, FORM: tl.constexpr):
    position = chunk.to(tl.int64) * STEPS
    return place.length - 1 - position if FORM.reverse else position


@triton.jit
def when(chunk, place, FORM: tl.constexpr):
    """A chunk's first time, and its number of steps, which is 0 outside the span."""
    return _first_time(chunk, place, FORM), _count_steps(chunk, place)


@triton.jit
def _address(view, index, rows, time, turn, ROWS: tl.constexpr, TIME_LAST: tl.constexpr, FORM: tl.constexpr):
    """Pointers and mask, flat and in the order of memory. Releases of Triton lay two axes over lanes differently."""
    pointer, row_stride, time_stride = view[0] + time[0] * view[2], view[1], view[2]
    if not FORM.far:
        row_stride, time_stride = row_stride.to(tl.int32), time_stride.to(tl.int32)
    if TIME_LAST:
        row, step = index // STEPS, index % STEPS
    else:
        row, step = index % ROWS, index // ROWS
    if ROWS * STEPS > FORM.rows * FORM.channels:
        # Strides that seem to change each turn keep the compiler from holding every offset in registers
        # for good. They do change only where everything is masked.
        live = time[1] > -turn
        row_stride, time_stride = tl.where(live, row_stride, 0), tl.where(live, time_stride, 0)
    offsets = row * row_stride + step * (-time_stride if FORM.reverse else time_stride)
    return pointer + offsets, (row < rows) & (step < time[1])


@triton.jit
def _token_address(view, time, place, TIME_LAST: tl.constexpr, FORM: tl.constexpr):
    index = tl.arange(0, FORM.channels * STEPS)
    return _address(view, index, place.channels, time, 0, FORM.channels, TIME_LAST, FORM)


@triton.jit
def fetch_tokens(view, time, place, TIME_LAST: tl.constexpr, FORM: tl.constexpr):
    """Start loading a chunk of u or its like."""
    pointers, mask = _token_address(view, time, place, TIME_LAST, FORM)
    return tl.load(pointers, mask, other=0.0)


@triton.jit
def arrive(fetched):
    """Wait for a tuple of tuples of loads, and widen the floats among them.

    Called at the end of a `while` loop's turn. The compiler moves nothing across that edge, whereas it would
    otherwise hand narrow values to every thread that needs them, and repeat the work on them in each.
    """
    arrived = ()
    for i in tl.static_range(len(fetched)):
        arrived += ([part.to(tl.float32) if part.dtype.is_floating() else part for part in fetched[i]],)
    return arrived


@triton.jit
def orient(values, TIME_LAST: tl.constexpr):
    """From the order of `_address` to (steps, rows)."""
    ROWS: tl.constexpr = values.numel // STEPS
    return values.reshape(ROWS, STEPS).trans() if TIME_LAST else values.reshape(STEPS, ROWS)


@triton.jit
def store_tokens(view, values, time, place, TIME_LAST: tl.constexpr, FORM: tl.constexpr):
    pointers, mask = _token_address(view, time, place, TIME_LAST, FORM)
    tl.store(pointers, (values.trans() if TIME_LAST else values).reshape(values.numel), mask)


@triton.jit
def load_channels(pointer, place, FORM: tl.constexpr):
    """D or the bias as (1, channels), or zero if it is absent."""
    if pointer is None:
        return 0.0
    else:
        lane = tl.arange(0, FORM.channels)[None, :]
        return tl.load(pointer + place.channel + lane, lane < place.channels, other=0.0)


@triton.jit
def fetch_steps(delta, seq_idx, time, place, FORM: tl.constexpr):
    """Start loading delta, and with seq_idx each step's number and the one before it."""
    fetched = (fetch_tokens(delta, time, place, FORM.time_last.delta, FORM),)
    if seq_idx is not None:
        WAY: tl.constexpr = -1 if FORM.reverse else 1
        step = tl.arange(0, STEPS)
        at = time[0] + WAY * step
        follows = (step < time[1]) & (at != (place.length - 1 if FORM.reverse else 0))
        numbers = seq_idx + place.batch * place.length + at
        fetched += (tl.load(numbers, follows, other=0), tl.load(numbers - WAY, follows, other=0))
    return fetched


@triton.jit
def fetch_chunk(tokens, seq_idx, chunk, place, FORM: tl.constexpr):
    """Start loading u, the steps and z, each as a tuple. The last is empty without a gate."""
    time = when(chunk, place, FORM)
    gates = ()
    if FORM.gated:
        gates += (fetch_tokens(tokens[2], time, place, FORM.time_last.z, FORM),)
    inputs = fetch_tokens(tokens[0], time, place, FORM.time_last.u, FORM)
    return (inputs,), fetch_steps(tokens[1], seq_idx, time, place, FORM), gates


@triton.jit
def step_sizes(fetched, bias, time, FORM: tl.constexpr):
    """Δ, its slope, and Δ as `decays` takes it. Past the end Δ is zero, which leaves the state as it is."""
    step, slope = orient(fetched[0], FORM.time_last.delta) + bias, 1.0
    if FORM.softplus:
        step, slope = softplus(step)
    exists = tl.arange(0, STEPS)[:, None] < time[1]
    step = tl.where(exists, step, 0.0)
    marked = step if len(fetched) == 1 else tl.where((fetched[1] == fetched[2])[:, None], step, RESTART)
    return step, tl.where(exists, slope, 0.0), marked[:, None, :]


@triton.jit
def _count_states(block, FORM: tl.constexpr):
    count = FORM.states
    if FORM.state != FORM.blocks * FORM.states:
        count = FORM.state - block * FORM.states
    return count


@triton.jit
def slab_address(slabs, slab, block, place, CALLERS: tl.constexpr, FORM: tl.constexpr):
    """Pointers to the real parts of a block of one slab, as (states, channels), and their mask."""
    row, lane = tl.arange(0, FORM.states)[:, None], tl.arange(0, FORM.channels)[None, :]
    mask = (row < _count_states(block, FORM)) & (lane < place.channels)
    state, channel = block * FORM.states, place.tile * FORM.channels
    if FORM.far:
        row, lane, state, channel = (
            row.to(tl.int64),
            lane.to(tl.int64),
            state.to(tl.int64),
            channel.to(tl.int64),
        )
    slabs += (slab * FORM.groups + place.group) * (FORM.width * FORM.state * FORM.parts)
    if CALLERS:
        return slabs + (channel * FORM.state + state) * FORM.parts + (
            lane * FORM.state + row
        ) * FORM.parts, mask
    else:
        return slabs + (state * FORM.width + channel) * FORM.parts + (
            row * FORM.width + lane
        ) * FORM.parts, mask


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
def load_block(slabs, slab, block, wanted, place, CALLERS: tl.constexpr, FORM: tl.constexpr):
    """A block of one slab, or zeros unless it is `wanted`."""
    pointers, mask = slab_address(slabs, slab, block, place, CALLERS, FORM)
    return load_number(pointers, mask & wanted, 1, FORM)


@triton.jit
def store_block(slabs, slab, block, number, wanted, place, CALLERS: tl.constexpr, FORM: tl.constexpr):
    pointers, mask = slab_address(slabs, slab, block, place, CALLERS, FORM)
    store_number(pointers, number, mask & wanted, 1)


@triton.jit
def rates(fetched_A):
    return math.for_all_steps(math.scale(fetched_A, LOG2_E))


@triton.jit
def _block_address(view, index, block, time, TIME_LAST: tl.constexpr, FORM: tl.constexpr):
    view = view[0] + block * FORM.states * view[1], view[1], view[2]
    return _address(view, index, _count_states(block, FORM), time, block, FORM.states, TIME_LAST, FORM)


@triton.jit
def fetch_coefficients(
    view, block, time, place, VARIES: tl.constexpr, TIME_LAST: tl.constexpr, FORM: tl.constexpr
):
    """Start loading a block of B or C."""
    if VARIES:
        pointers, mask = _block_address(view, tl.arange(0, FORM.states * STEPS), block, time, TIME_LAST, FORM)
        return load_number(pointers, mask, view[3], FORM)
    else:
        return load_block(view[0], 0, block, True, place, True, FORM)


@triton.jit
def coefficients(fetched, VARIES: tl.constexpr, TIME_LAST: tl.constexpr):
    """B or C, ready to broadcast over a chunk."""
    if VARIES:
        return [orient(part, TIME_LAST)[:, :, None] for part in fetched]
    else:
        return math.for_all_steps(fetched)


@triton.jit
def store_coefficients(
    view, sums, WHICH: tl.constexpr, block, time, TIME_LAST: tl.constexpr, FORM: tl.constexpr
):
    """Store one of the two results of `sum_channels`."""
    SIZE: tl.constexpr = FORM.states * STEPS
    index = tl.arange(0, 2 * SIZE)
    pointers, mask = _block_address(view, index % SIZE, block, time, TIME_LAST, FORM)
    flat = [(part if TIME_LAST else part.permute(0, 2, 1)).reshape(2 * SIZE) for part in sums]
    store_number(pointers, flat, mask & (index // SIZE == WHICH), view[3])


@triton.jit
def following(chunk, block, WAY: tl.constexpr, FORM: tl.constexpr):
    """The chunk and block that come next in a walk."""
    wraps = block == FORM.blocks - 1
    return tl.where(wraps, chunk + WAY, chunk), tl.where(wraps, 0, block + 1)


@triton.jit
def checkpoint_slab(chunk, place):
    return place.batch * (tl.cdiv(place.length, STEPS) - 1) + chunk - 1


# Between chunks the state waits in registers if it is one block, and else in its slab of `carries`.


@triton.jit
def resume(carries, state, block, place, FORM: tl.constexpr):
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
            store_block(
                final,
                place.batch,
                block,
                resume(carries, state, block, place, FORM),
                ends_walk,
                place,
                True,
                FORM,
            )
