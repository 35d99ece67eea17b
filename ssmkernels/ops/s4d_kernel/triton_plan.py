"""The launch table of the S4D filter's kernels."""

from typing import NamedTuple

from triton import cdiv

# The products are laid out for one group of four warps.
WARPS = 4
# Four for each multiprocessor of an H100.
_ENOUGH_PROGRAMS = 528


class Tiling(NamedTuple):
    chunks: int  # in a tile: 16, 32 or 64


def choose_tiling() -> Tiling:
    return Tiling(32)


def count_spans(rows: int, tiles: int) -> int:
    """Among how many programs to share each of `rows` filters. Each program builds the table again."""
    return min(tiles, cdiv(_ENOUGH_PROGRAMS, rows))
