"""The launch table of the S5 kernels: how a problem is divided among programs and threads."""

import dataclasses
from typing import NamedTuple

from triton import next_power_of_2

from ssmkernels.ops.s5_scan.problem import BACKWARD, FORWARD

SEGMENT_STEPS = 8
# One for each scheduler of an H100. With fewer, sharing out time repays its second pass over the input.
_ENOUGH_WARPS = 512


class Tiling(NamedTuple):
    """A tile of rows × modes threads, a warp or more. `modes` is from SEGMENT_STEPS to 32."""

    rows: int
    modes: int

    @property
    def warps(self) -> int:
        return self.rows * self.modes // 32


def choose_tiling(sequences: int, state: int) -> Tiling:
    """The tile for `sequences` = batch·groups·state scans. Lengths have no say, so none compiles anew."""
    modes = min(32, max(SEGMENT_STEPS, next_power_of_2(state)))
    if sequences >= 2 * 32 * _ENOUGH_WARPS:
        # A thread for each sequence fills the card, so no rows need chaining.
        return Tiling(32 // modes, modes)
    # Narrower tiles give more programs. Sixteen half-precision modes still make 64 bytes of each token.
    modes = min(16, modes)
    return Tiling(128 // modes, modes)


def count_spans(programs: int, tiles: int, tiling: Tiling) -> int:
    """Among how many programs to share each sequence of `tiles` tiles."""
    warps = programs * tiling.warps
    if warps >= _ENOUGH_WARPS or tiles < 4:
        return 1
    return min(tiles, 4 * _ENOUGH_WARPS // warps, 64)


@dataclasses.dataclass(frozen=True)
class Form:
    """All that a kernel is compiled for, apart from its tensors' dtypes and presence."""

    groups: int
    state: int
    directions: tuple[int, ...]
    bilinear: bool
    scaled: bool
    dense_x: bool
    dense_d_out: bool
    rows: int
    modes: int
    # Fields rather than properties, because Triton keys its disk cache on this object's repr.
    scans: int
    blocks: int

    def first_way(self) -> int:
        """0 if any group runs forward, else 1."""
        return int(not any(direction & FORWARD for direction in self.directions))

    def last_way(self) -> int:
        """1 if any group runs backward, else 0."""
        return int(any(direction & BACKWARD for direction in self.directions))

    def direction(self, member: int) -> int:
        return self.directions[member]

    def scans_before(self, member: int) -> int:
        return sum(direction.bit_count() for direction in self.directions[:member])
