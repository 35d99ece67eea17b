"""The launch table of the selective scan's Triton kernels: how programs and threads divide a problem."""

import dataclasses
from typing import NamedTuple

from triton import cdiv, next_power_of_2

CHUNK_STEPS = 16
# With fewer, the partial sums of dB and dC would outweigh the checkpoints.
_TILE_CHANNELS = 32
_H100_SCHEDULERS = 528
_LEAST_SPAN_CHUNKS = 16


class Tiling(NamedTuple):
    """A program's threads are `rows` of states by `channels`, and each takes `depth` states at a time."""

    channels: int
    rows: int
    depth: int = 1


def choose_tiling(width: int, state: int, lean: bool) -> Tiling:
    """The tile for groups of `width` channels. `lean` says that the pass has registers to spare.

    Neither the batch nor the length has a say, so that neither compiles anew.
    """
    channels = min(_TILE_CHANNELS, next_power_of_2(max(width, 1)))
    threads = 128 if channels > 2 else 64
    rows = max(32 // channels, min(threads // channels, next_power_of_2(max(state, 1))))
    if not lean or channels < _TILE_CHANNELS or state <= rows:
        return Tiling(channels, rows)
    # Four states at a time cost too many registers, unless that makes one block, which needs no carries.
    return Tiling(channels, rows, 4 if 2 * rows < state <= 4 * rows else 2)


def count_tiles(width: int) -> int:
    return cdiv(width, _TILE_CHANNELS)


def count_spans(warps: int, chunks: int) -> int:
    """Among how many programs to share each sequence, if whole sequences make `warps` warps."""
    # Sharing costs a second pass of exponentials, which only an idle card repays.
    if warps > _H100_SCHEDULERS * 4 // 3:
        return 1
    # Six warps for each scheduler make whole waves, whether its registers hold two at a time or three.
    return max(1, min(6 * _H100_SCHEDULERS // max(warps, 1), chunks // _LEAST_SPAN_CHUNKS, 128))


class TimeLast(NamedTuple):
    """For each tensor, whether neighbours in time lie closer than neighbours on its other axis."""

    u: bool
    delta: bool
    z: bool
    d_out: bool
    B: bool
    C: bool
    d_B: bool
    d_C: bool


@dataclasses.dataclass(frozen=True)
class Form:
    """All that a kernel is compiled for, apart from its tensors' dtypes and presence."""

    groups: int
    width: int  # channels in a group
    state: int
    parts: int  # 2 with complex rates
    B_varies: bool
    C_varies: bool
    gated: bool
    softplus: bool
    reverse: bool
    adjoint: bool  # whether it serves the backward pass
    time_last: TimeLast
    far: bool  # whether offsets inside a tile need 64 bits
    channels: int
    rows: int
    depth: int
    # Fields rather than properties, because Triton keys its disk cache on this object's repr.
    states: int  # in a block: rows × depth
    blocks: int  # of states
    tiles: int  # of channels in a group
