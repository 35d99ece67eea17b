"""The launch table of S4D's scan: how a problem is divided among programs."""

import dataclasses
from typing import NamedTuple

from triton import cdiv

# Four for each multiprocessor of an H100.
_RESIDENT_PROGRAMS = 528


class Tiling(NamedTuple):
    chunks: int  # in a tile: 16, 32 or 64
    group_steps: int  # how many steps should share one set of tables, where rows have the same Δ


def choose_tiling(tf32: bool, gradients: bool) -> Tiling:
    """For the scan, or for the parameters' gradients. Lengths have no say, so none compiles anew."""
    return Tiling(16 if tf32 else 32, 16384)


def count_group_rows(batch: int, channels: int, length: int, tiling: Tiling) -> int:
    """How many rows with the same Δ a program takes, leaving enough programs for several rounds."""
    most = min(cdiv(tiling.group_steps, length), batch * channels // (4 * _RESIDENT_PROGRAMS))
    return cdiv(batch, cdiv(batch, max(most, 1)))


def count_spans(sequences: int, tiles: int) -> int:
    """Among how many programs to share each sequence. That takes a second pass over the input."""
    if 2 * sequences > _RESIDENT_PROGRAMS or tiles < 8:
        return 1
    return min(tiles // 2, _RESIDENT_PROGRAMS // sequences, 256)


@dataclasses.dataclass(frozen=True)
class Form:
    """All that a kernel is compiled for, apart from its tensors' dtypes and presence."""

    tf32: bool  # whether operands are split into tf32 parts, or else into bfloat16 ones
    vector: int  # divides the length and all strides
    chunks: int
    levels: int  # log2(chunks)
