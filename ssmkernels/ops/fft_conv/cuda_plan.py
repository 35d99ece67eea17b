"""How the CUDA long convolution divides a call: the size of its transforms, and what falls to a block."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

# As in csrc/cuda/fft_call.h and fft_columns.h.
THREADS, SLOTS = 256, 16
RADICES, CORE_RADICES = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16), (4, 16)
LARGEST_SIZE = 2**30  # Times within a window have 32 bits.

# Instructions for each point of a transform and its inverse: for each slot, for each slot in use, and for
# each doubling of the radix. A level counts as the instructions that would fit in the time of its traffic.
_SLOT_COST, _USED_COST, _DOUBLING_COST, _LEVEL_COST = 25, 68, 5, 250


class Plan(NamedTuple):
    """Rows are cut into windows of `size` samples, each of which answers for `hop` of them."""

    levels: tuple[int, ...]  # the radices of the steps that go through a workspace, the first one first
    radix: int  # of the transform that a block takes, whose size is `radix * THREADS`
    size: int
    hop: int
    windows: int

    @classmethod
    def of(cls, levels: tuple[int, ...], radix: int, length: int, taps: int) -> "Plan":
        size = _size(levels, radix)
        hop = size if size >= length else size - max(taps - 1, 0)
        return cls(levels, radix, size, hop, divide_up(length, hop))


@functools.lru_cache(maxsize=1024)
def make_plan(channels: int, length: int, taps: int) -> Plan:
    """The cheapest plan. `taps` is at most `length`."""
    plans = [
        Plan.of(*steps, length, taps) for steps in _transforms() if taps <= _size(*steps) <= LARGEST_SIZE
    ]
    if not plans:
        raise ValueError(f"kernel has {taps} taps within the length; expected at most {LARGEST_SIZE}")
    return min(plans, key=lambda plan: _cost(plan, channels))


@functools.lru_cache(maxsize=1024)
def run_items(channel_groups: int, items: int, multiprocessors: int) -> int:
    """How many items a block takes. Each run transforms the filter again, and has its own partial sum."""

    def duration(run: int) -> float:
        blocks = divide_up(channel_groups * divide_up(items, run), multiprocessors)
        # A multiprocessor holds two blocks, and one alone leaves it waiting for a third of the time.
        return (blocks + blocks % 2 / 2) * (run + 1)

    most_runs = min(items, divide_up(8 * multiprocessors, channel_groups))
    return min((divide_up(items, runs) for runs in range(1, most_runs + 1)), key=duration)


def channel_groups(channels: int, radix: int) -> int:
    return divide_up(channels, SLOTS // radix)


def divide_up(size: int, part: int) -> int:
    return -(-size // part)


def _transforms() -> Iterator[tuple[tuple[int, ...], int]]:
    yield from (((), radix) for radix in RADICES)
    for depth in range(5):
        for last in RADICES[1:]:
            yield from (((*[SLOTS] * depth, last), radix) for radix in CORE_RADICES)


def _size(levels: tuple[int, ...], radix: int) -> int:
    return math.prod(levels) * radix * THREADS


def _cost(plan: Plan, channels: int) -> float:
    rows = channels * math.prod(plan.levels)
    per_point = _USED_COST + _DOUBLING_COST * math.log2(plan.radix) + _LEVEL_COST * len(plan.levels)
    slots = channel_groups(rows, plan.radix) * SLOTS
    # With several windows, a gated backward pass has a fifth transform.
    windows = plan.windows * (1.17 if plan.windows > 1 else 1)
    return windows * (slots * _SLOT_COST + rows * plan.radix * per_point)
