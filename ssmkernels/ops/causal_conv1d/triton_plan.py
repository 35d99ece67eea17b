"""The launch table of the short convolution: how a problem is divided among programs and threads."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from triton import cdiv, next_power_of_2

WARPS = 4
# Wider filters would fill the registers and take long to compile, so their taps are a loop.
WIDEST_UNROLLED = 8
_THREADS = 32 * WARPS
_VECTOR_BYTES = 16
_CHANNEL_GRAIN = 4
# Two waves or so on an H100. With more, a thread walks further and reuses its weights and sums instead.
_ENOUGH_PROGRAMS = 1024
_HUGE_TOKENS = 2**30


@dataclasses.dataclass(frozen=True)
class Layout:
    """What a kernel may assume of a tensor's strides."""

    channel_last: bool = False
    time_last: bool = False
    grain: int = 1  # divides the size of that last axis, and the other strides


def describe(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> tuple[Layout, tuple[int, ...]]:
    """The layout of a (batch, channels, length) tensor, and its strides in units of the grain."""
    time_last = strides[2] == 1 and shape[2] > 1
    if not time_last and strides[1] != 1:
        return Layout(), tuple(strides)
    last, grain = (2, _VECTOR_BYTES // itemsize) if time_last else (1, _CHANNEL_GRAIN)
    others = [0 if axis == last or shape[axis] == 1 else stride for axis, stride in enumerate(strides)]
    if any(number % grain for number in (shape[last], *others)):
        grain = 1
    return Layout(not time_last, time_last, grain), tuple(stride // grain for stride in others)


@dataclasses.dataclass(frozen=True)
class Form:
    """All that a kernel is compiled for, apart from layouts and its tensors' dtypes and presence."""

    channels: int
    width: int
    silu: bool
    time_in_lanes: bool  # Whether neighbouring threads have neighbouring segments, or else channels.
    steps: int  # of a segment
    rows: int  # segments of a tile
    block: int  # channels of a tile
    blocks: int
    huge: bool  # Whether segments and times need 64 bits. Addresses always have them.


def choose_form(
    shape: Sequence[int], width: int, silu: bool, packed: bool, x: Layout, itemsize: int, unrolled: bool
) -> Form:
    """Only a length of 1 and a billion tokens have forms of their own, so no other length compiles anew."""
    batch, channels, length = shape
    # Masks take registers too, so packed rows of channels get shorter segments.
    steps = 4 if packed and not x.time_last else _VECTOR_BYTES // itemsize
    steps = max(steps, next_power_of_2(width - 1)) if unrolled and length != 1 else 1
    if x.time_last:
        block, elements = WARPS, _THREADS if unrolled else 4 * _THREADS
    else:
        # The backward pass holds about 5 numbers for each tap of each of a thread's channels.
        per_thread = _CHANNEL_GRAIN if width <= 4 or not unrolled else _CHANNEL_GRAIN // 2
        block, elements = 32 * per_thread, _THREADS * per_thread
    block = min(block, next_power_of_2(max(channels, 1)))
    huge = batch * (length + width + steps) >= _HUGE_TOKENS
    return Form(
        channels, width, silu, x.time_last, steps, elements // block, block, cdiv(channels, block), huge
    )


class Grid(NamedTuple):
    groups: int  # Each is a run of segments that one program for each block of channels takes.
    sizes: tuple[int, int, int, int]  # the arguments that triton_segments.locate takes


def choose_grid(batch: int, length: int, steps: int, form: Form, fewest_turns: int = 1) -> Grid:
    """For `steps` steps of each sequence. One with none still has a segment, in which states are handled."""
    segments = max(1, cdiv(steps, form.steps))
    tiles = cdiv(batch * segments, form.rows)
    turns = max(fewest_turns, min(tiles * form.blocks // _ENOUGH_PROGRAMS, 64 // form.steps))
    turns = max(1, min(turns, tiles))
    return Grid(cdiv(tiles, turns), (length, segments, batch * segments, turns))


def turns_between_sums(form: Form) -> int:
    """Enough that the sums of the filter's gradient, written and read again, add little to the traffic."""
    turns = cdiv(24 * (form.width + 1), form.rows * form.steps)
    # At length 1 a turn is a single load, so a long run of them would only wait for memory.
    return min(turns, 8) if form.width <= WIDEST_UNROLLED else turns
