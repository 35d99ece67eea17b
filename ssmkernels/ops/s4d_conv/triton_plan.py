"""The launch table of S4D's scan: how a problem is divided among programs."""

import dataclasses
from typing import NamedTuple

from triton import cdiv

# Four for each multiprocessor of an H100.
_RESIDENT_PROGRAMS = 528
# A program's tables take as many instructions as 2,000 steps, which this many steps make up for.
_GROUP_STEPS = 16384
# Up to this length the smaller tile holds a whole sequence.
_SHORT = 512
_SLABS = 4


class Tiling(NamedTuple):
    chunks: int  # in a tile: 16, 32 or 64
    stages: int  # how many tiles are in flight, this one included


def choose_tiling(tf32: bool, row_gradients: bool, length: int) -> Tiling:
    """Wider operands, or a step's gradient for each row, leave no registers for the larger tile."""
    return Tiling(16 if tf32 or row_gradients or length <= _SHORT else 32, 3)


def most_group_rows(batch: int, channels: int) -> int:
    """The largest group that leaves programs for several rounds."""
    return max(1, min(batch, batch * channels // (4 * _RESIDENT_PROGRAMS)))


def count_group_rows(batch: int, channels: int, length: int) -> int:
    """How many rows one program takes."""
    return cdiv(batch, cdiv(batch, min(cdiv(_GROUP_STEPS, length), most_group_rows(batch, channels))))


def are_few(sequences: int) -> bool:
    return 2 * sequences <= _RESIDENT_PROGRAMS


def count_spans(sequences: int, tiles: int) -> int:
    """Among how many programs to share each of a few sequences. That takes a second pass over the input."""
    return 1 if tiles < 8 else min(tiles // 2, _RESIDENT_PROGRAMS // sequences, 256)


def divide_into_slabs(batch: int, channels: int) -> list[tuple[slice, slice]]:
    """Rows and channels. Only single rows are divided by channel, so a slab of a state is contiguous."""
    rows, width = cdiv(batch, _SLABS), cdiv(channels, max(_SLABS // batch, 1))
    return [
        (slice(row, row + rows), slice(channel, channel + width))
        for row in range(0, batch, rows)
        for channel in range(0, channels, width)
    ]


@dataclasses.dataclass(frozen=True)
class Form:
    """All that a kernel is compiled for, apart from its tensors' dtypes and presence."""

    tf32: bool  # whether operands are split into tf32 parts, or else into bfloat16 ones
    vector: int  # divides the length and all strides
    chunks: int
    stages: int
    levels: int  # log2(chunks)
