"""How the CUDA long convolution divides a call: the size of its transforms, and what falls to a block."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

# As in csrc/cuda/fft_call.h, fft_columns.h and fft_cluster.h.
THREADS, SLOTS = 256, 16
RADICES, CORE_RADICES = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16), (4, 16)
# A radix and a number of blocks that divides it, with the fewest blocks for each size.
CLUSTERS = ((10, 2), (12, 2), (16, 2), (12, 3), (12, 4), (16, 4), (12, 6), (16, 8))
LARGEST_SIZE, MOST_ITEMS = 2**30, 2**31 - 1

# Instructions for each point of a transform and its inverse: for each slot, for each slot in use, and for
# each doubling of the radix. A cluster and a level count as the instructions that would take as long.
_SLOT_COST, _USED_COST, _DOUBLING_COST, _CLUSTER_COST, _LEVEL_COST = 25, 68, 5, 50, 200


class Transform(NamedTuple):
    """`blocks` blocks take `radix * THREADS` points each, after the `levels` have split a window."""

    radix: int
    blocks: int = 1
    levels: tuple[int, ...] = ()  # the radices of the steps that go through a workspace, in their order

    @property
    def size(self) -> int:
        return math.prod(self.levels) * self.blocks * self.radix * THREADS


class Plan(NamedTuple):
    """Rows are cut into windows of the transform's size, each of which answers for `hop` samples."""

    transform: Transform
    hop: int
    windows: int
    overlap: int

    @classmethod
    def of(cls, transform: Transform, length: int, taps: int) -> "Plan":
        overlap = 0 if transform.size >= length else max(taps - 1, 0)
        hop = transform.size - overlap
        return cls(transform, hop, divide_up(length, hop), overlap)


@functools.lru_cache(maxsize=1024)
def make_plan(channels: int, length: int, taps: int, has_clusters: bool) -> Plan:
    """The cheapest plan. `taps` is at most `length`."""
    if taps > LARGEST_SIZE:
        raise ValueError(f"kernel has {taps} taps within the length; expected at most {LARGEST_SIZE}")
    fitting = (option for option in _transforms(has_clusters) if taps <= option.size <= LARGEST_SIZE)
    return min((Plan.of(option, length, taps) for option in fitting), key=lambda plan: _cost(plan, channels))


@functools.lru_cache(maxsize=1024)
def run_items(run_blocks: int, items: int, multiprocessors: int) -> int:
    """How many items a block takes. Each run transforms the filter again, and has its own partial sum."""

    def duration(run: int) -> float:
        blocks = divide_up(run_blocks * divide_up(items, run), multiprocessors)
        # A multiprocessor holds two blocks, and one alone leaves it waiting for a third of the time.
        return (blocks + blocks % 2 / 2) * (run + 1)

    most_runs = min(items, divide_up(8 * multiprocessors, run_blocks))
    return min((divide_up(items, runs) for runs in range(1, most_runs + 1)), key=duration)


def channel_groups(channels: int, radix: int) -> int:
    return divide_up(channels, SLOTS // radix)


def divide_up(size: int, part: int) -> int:
    return -(-size // part)


def _transforms(has_clusters: bool) -> Iterator[Transform]:
    yield from map(Transform, RADICES)
    if has_clusters:
        yield from (Transform(radix, blocks) for radix, blocks in CLUSTERS)
    for depth, last, radix in itertools.product(range(5), RADICES[1:], CORE_RADICES):
        yield Transform(radix, levels=(*[SLOTS] * depth, last))


def _cost(plan: Plan, channels: int) -> float:
    radix, blocks, levels = plan.transform
    rows = channels * blocks * math.prod(levels)
    per_point = _USED_COST + _DOUBLING_COST * math.log2(radix) + _LEVEL_COST * len(levels)
    per_slot = _SLOT_COST + _CLUSTER_COST * (blocks > 1)
    # With several windows, a gated backward pass has a fifth transform.
    windows = plan.windows * (1.17 if plan.windows > 1 else 1)
    return windows * (channel_groups(rows, radix) * SLOTS * per_slot + rows * radix * per_point)
