"""How the short convolution's kernels find, load and store their share of a tensor.

Each sequence is cut into segments of `FORM.steps` steps, which are numbered through the whole batch. A tile
is `FORM.rows` segments of `FORM.block` channels, and a program takes `turns` tiles. A thread owns one segment
of one or a few channels. Its steps are a tuple of tiles, so a shift in time costs nothing.

With channels in the lanes a tile is (rows, block). With time in them it is flat, (1, block · rows): Triton
sees no contiguous axis there, and its versions differ in which of two they would then lay the lanes along.
"""

from collections import namedtuple

import triton
import triton.language as tl

# Left unspecialised, so that no length or batch size brings a new compilation.
SIZES = ("length", "segments", "all_segments", "turns")

# What a program owns. `first` is each row's segment in the first turn.
Place = namedtuple("Place", "group channel live first length segments all_segments")
# `length` is 0 in a row past the last segment.
Segment = namedtuple("Segment", "batch time length exists")


def strides_of(*tensors):
    return tuple(f"{tensor}_{axis}" for tensor in tensors for axis in ("batch", "channel", "time"))


@triton.jit
def locate(length, segments, all_segments, turns, FORM: tl.constexpr):
    # Blocks of channels vary fastest, so that programs that run together read neighbouring memory.
    group, block = tl.program_id(0) // FORM.blocks, tl.program_id(0) % FORM.blocks
    if FORM.time_in_lanes:
        flat = tl.arange(0, FORM.block * FORM.rows)[None, :]
        row, channel = flat % FORM.rows, flat // FORM.rows
    else:
        row, channel = tl.arange(0, FORM.rows)[:, None] * turns, tl.arange(0, FORM.block)[None, :]
    channel += block * FORM.block
    index: tl.constexpr = tl.int64 if FORM.huge else tl.int32
    first = group.to(index) * turns * FORM.rows + row
    live = channel < FORM.channels if FORM.channels % FORM.block else tl.full(channel.shape, True, tl.int1)
    return Place(group, channel, live, first, length.to(index), segments.to(index), all_segments.to(index))


@triton.jit
def segment_at(turn, place, FORM: tl.constexpr):
    """With channels in the lanes, a thread's turns are consecutive segments."""
    number = place.first + (turn * FORM.rows if FORM.time_in_lanes else turn)
    unsigned: tl.constexpr = tl.uint64 if FORM.huge else tl.uint32  # quicker to divide
    batch = (number.to(unsigned) // place.segments.to(unsigned)).to(number.dtype)
    time, exists = (number - batch * place.segments) * FORM.steps, number < place.all_segments
    return Segment(batch.to(tl.int64), time, tl.where(exists, place.length, 0), exists)


@triton.jit
def shift_rows(value, carried, FORM: tl.constexpr):
    """What each row's next segment holds, given that the turns go back through time, and what to carry on.

    `carried` comes from the last turn. In the first, it is the answer itself.
    """
    if FORM.time_in_lanes:
        following = (tl.arange(0, FORM.block * FORM.rows)[None, :] + 1) % FORM.rows
        by_channel = value.reshape(FORM.block, FORM.rows)
        rotated = tl.gather(by_channel, following.reshape(by_channel.shape), 1).reshape(value.shape)
        return tl.where(following == 0, carried, rotated), rotated
    else:
        return carried, value


@triton.jit
def zeros(place):
    return tl.zeros((place.first + place.channel).shape, tl.float32)


@triton.jit
def view(tensor, batch_stride, channel_stride, time_stride, LAYOUT: tl.constexpr):
    """A tensor with its strides, in which the compiler can see the layout."""
    return (
        tensor,
        batch_stride * LAYOUT.grain,
        1 if LAYOUT.channel_last else channel_stride * LAYOUT.grain,
        1 if LAYOUT.time_last else time_stride * LAYOUT.grain,
    )


@triton.jit
def address(source, step, segment, place):
    """Of a step, counted from the segment's first."""
    tensor, batch_stride, channel_stride, time_stride = source
    first = segment.batch * batch_stride + segment.time.to(tl.int64) * time_stride
    return (
        tensor + first + place.channel.to(tl.int64) * channel_stride + tl.cast(step, tl.int64) * time_stride
    )


@triton.jit
def has_step(segment, step):
    """Whether the time `step` steps from the segment's start, on either side, is in the sequence."""
    return (step < segment.length - segment.time) & (segment.time + step >= 0)


@triton.jit
def load_step(source, step, segment, place):
    pointer = address(source, step, segment, place)
    return tl.load(pointer, has_step(segment, step) & place.live, other=0.0).to(tl.float32)


@triton.jit
def store_step(target, step, value, segment, place):
    tl.store(address(target, step, segment, place), value, has_step(segment, step) & place.live)


@triton.jit
def state_at(states, step, segment, place, FORM: tl.constexpr):
    """The address of a step in the initial states or their gradient, and whether it lies there."""
    time = segment.time + step
    pointer = address(states, step + FORM.width - 1, segment, place)
    return pointer, (time < 0) & (time > -FORM.width) & segment.exists & place.live


@triton.jit
def load_sample(x, initial_states, initial_strides, step, segment, place, FORM: tl.constexpr):
    """A step of x, or of the initial states before it."""
    sample = load_step(x, step, segment, place)
    if initial_states is not None:
        pointer, is_state = state_at((initial_states,) + initial_strides, step, segment, place, FORM)
        sample = tl.where(is_state, tl.load(pointer, is_state, other=0.0).to(tl.float32), sample)
    return sample


@triton.jit
def load_id(seq_idx, step, segment, place):
    """Steps before the sequence have the id of its first, and those after it are padding."""
    time = tl.maximum(segment.time + step, 0)
    return tl.load(seq_idx + segment.batch * place.length + time, time < segment.length, other=-1)


@triton.jit
def if_linked(value, output_id, sample_id):
    """`value` where the sample counts for the output. A product with zero would let a NaN through."""
    return tl.where((output_id == sample_id) & (output_id >= 0), value, 0.0)


@triton.jit
def load_weight(weight, tap, place, FORM: tl.constexpr):
    return tl.load(weight + place.channel.to(tl.int64) * FORM.width + tap, place.live, other=0.0).to(
        tl.float32
    )


@triton.jit
def load_bias(bias, place):
    value = zeros(place)
    if bias is not None:
        value = tl.load(bias + place.channel, place.live, other=0.0).to(tl.float32).broadcast_to(value.shape)
    return value


@triton.jit
def _runs(source, segment, place, LAYOUT: tl.constexpr, FORM: tl.constexpr):
    """The addresses and mask of whole segments of a time-last tensor, with their steps on a third axis."""
    step = tl.arange(0, FORM.steps)[None, None, :]
    left = (segment.length - segment.time)[:, :, None]
    inside = left > 0 if LAYOUT.grain >= FORM.steps else step < left
    return address(source, 0, segment, place)[:, :, None] + step, inside & place.live[:, :, None]


@triton.jit
def load_segment(source, segment, place, LAYOUT: tl.constexpr, FORM: tl.constexpr):
    steps = ()
    # Short of whole vectors, L1 serves single steps for less than regrouping a coalesced load would cost.
    if LAYOUT.time_last and LAYOUT.grain > 1 and FORM.steps > 1:
        pointers, inside = _runs(source, segment, place, LAYOUT, FORM)
        parts = (tl.load(pointers, inside, other=0.0),)
        for _ in tl.static_range(FORM.steps.bit_length() - 1):
            parts = _halve(parts)
        for i in tl.static_range(tl.constexpr(FORM.steps)):
            steps += (parts[i].reshape(pointers.shape[0], pointers.shape[1]).to(tl.float32),)
    else:
        for i in tl.static_range(tl.constexpr(FORM.steps)):
            steps += (load_step(source, i, segment, place),)
    return steps


@triton.jit
def store_segment(target, steps, segment, place, LAYOUT: tl.constexpr, FORM: tl.constexpr):
    if LAYOUT.time_last and FORM.steps > 1:
        pointers, inside = _runs(target, segment, place, LAYOUT, FORM)
        parts = ()
        for i in tl.static_range(tl.constexpr(FORM.steps)):
            parts += (steps[i].to(pointers.dtype.element_ty),)
        for _ in tl.static_range(FORM.steps.bit_length() - 1):
            parts = _pair_up(parts)
        tl.store(pointers, parts[0].reshape(pointers.shape), inside)
    else:
        for i in tl.static_range(tl.constexpr(FORM.steps)):
            store_step(target, i, steps[i], segment, place)


@triton.jit
def _halve(parts):
    """The even steps of each part, and then the odd ones."""
    evens, odds = (), ()
    for i in tl.static_range(len(parts)):
        even, odd = tl.split(
            parts[i].reshape(parts[i].shape[0], parts[i].shape[1], parts[i].shape[2] // 2, 2)
        )
        evens += (even,)
        odds += (odd,)
    return evens + odds


@triton.jit
def _pair_up(parts):
    """Undoes `_halve`, but for the shape."""
    pairs = ()
    for i in tl.static_range(len(parts) // 2):
        pairs += (tl.join(parts[i], parts[i + len(parts) // 2]),)
    return pairs


@triton.jit
def store_sum(sums, row, value, place, FORM: tl.constexpr):
    """Add up a tile's rows into `sums`, (groups, width + 1, channels), whose last row is the bias's."""
    total = tl.sum(value.reshape(FORM.block, FORM.rows), 1) if FORM.time_in_lanes else tl.sum(value, 0)
    channel = tl.program_id(0) % FORM.blocks * FORM.block + tl.arange(0, FORM.block)
    first = (place.group.to(tl.int64) * (FORM.width + 1) + row) * FORM.channels
    tl.store(sums + first + channel, total, channel < FORM.channels)
