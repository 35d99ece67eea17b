"""Reading and writing a chunk of the selective scan's inputs and outputs.

A view is (pointer, row stride, time stride, part stride), at the program's first row: a channel for u and its
like, state 0 for B and C.
"""

import triton
import triton.language as tl

from ssmkernels.ops.selective_scan import triton_math as math
from ssmkernels.ops.selective_scan.triton_math import LOG2_E, RESTART, STEPS
from ssmkernels.ops.selective_scan.triton_place import count_states, when
from ssmkernels.ops.selective_scan.triton_slabs import load_block, load_number, store_number
from ssmkernels.ops.triton_activations import softplus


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
def _address(view, index, rows, time, turn, ROWS: tl.constexpr, TIME_LAST: tl.constexpr, FORM: tl.constexpr):
    """Pointers and mask in memory's order. Flat, since releases of Triton give lanes to different axes."""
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

    Called at the end of a `while` loop's turn. Triton moves no change of layout across that edge. Elsewhere
    it would hand the raw values to every thread that needs them, and repeat the work on them in each.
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
def zero_past_end(values, time):
    return tl.where(tl.arange(0, STEPS)[:, None] < time[1], values, 0.0)


@triton.jit
def step_sizes(fetched, bias, time, FORM: tl.constexpr):
    """Δ, its slope, and Δ as `decays` takes it. Past the end Δ is zero, which leaves the state as it is."""
    step, slope = orient(fetched[0], FORM.time_last.delta) + bias, 1.0
    if FORM.softplus:
        step, slope = softplus(step)
    step = zero_past_end(step, time)
    marked = step if len(fetched) == 1 else tl.where((fetched[1] == fetched[2])[:, None], step, RESTART)
    return step, slope, marked[:, None, :]


@triton.jit
def rates(fetched_A):
    """A·log2(e), kept from overflowing, since the steps past the end multiply it by zero."""
    scaled = math.scale(fetched_A, LOG2_E)
    return math.for_all_steps([tl.maximum(part, -3.4e38, tl.PropagateNan.ALL) for part in scaled])


@triton.jit
def _block_address(view, index, block, time, TIME_LAST: tl.constexpr, FORM: tl.constexpr):
    view = view[0] + block * FORM.states * view[1], view[1], view[2]
    return _address(view, index, count_states(block, FORM), time, block, FORM.states, TIME_LAST, FORM)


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
