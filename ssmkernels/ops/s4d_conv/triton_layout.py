"""Copying sequences to and from the time-last layout that S4D's scan works in.

A program of the scan reads one channel, so in any other layout it would use 2 of every 32 bytes it fetched.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from ssmkernels.backends.triton_launch import Launch

_SIDE = tl.constexpr(64)


def is_time_last(tensor: Tensor | None) -> bool:
    return tensor is None or tensor.stride(2) == 1 or tensor.shape[2] == 1


def to_time_last(tensor: Tensor) -> Tensor:
    staged = staging_for(tensor)
    copy(tensor, staged)
    return staged


def staging_for(tensor: Tensor) -> Tensor:
    """The tensor itself if it is time-last, and otherwise an unfilled one that is."""
    return tensor if is_time_last(tensor) else tensor.new_empty(tensor.shape)


def copy(source: Tensor, target: Tensor) -> None:
    if source is target:
        return
    to_channel_last = target.stride(2) != 1
    if (target if to_channel_last else source).stride(1) != 1:
        target.copy_(source)
        return
    if to_channel_last:
        source, target = source.mT, target.mT
    _make_launch(source.device, source.dtype, source.shape, source.stride(), target.stride())(source, target)


@functools.lru_cache(maxsize=1024)
def _make_launch(
    device: torch.device,
    dtype: torch.dtype,
    shape: torch.Size,
    source: tuple[int, ...],
    target: tuple[int, ...],
) -> Launch:
    batch, rows, columns = shape
    programs = batch * triton.cdiv(rows, _SIDE.value) * triton.cdiv(columns, _SIDE.value)
    read, written = (rows, source[0], source[2]), (columns, target[0], target[1])
    vectors = [1 if any(size % 8 for size in sizes) else 8 for sizes in (read, written)]
    sizes = [size // vector for side, vector in zip((read, written), vectors, strict=True) for size in side]
    return Launch(s4d_transpose, programs, *sizes, *vectors, num_warps=4)


@triton.jit(
    do_not_specialize=("rows", "source_batch", "source_column", "columns", "target_batch", "target_row")
)
def s4d_transpose(
    source, target,
    rows: tl.int64, source_batch: tl.int64, source_column: tl.int64,
    columns: tl.int64, target_batch: tl.int64, target_row: tl.int64,
    READ: tl.constexpr, WRITE: tl.constexpr,
):  # fmt: skip
    """Rows are adjacent in the source and columns in the target. Sizes are in units of READ and WRITE."""
    rows, columns = rows * READ, columns * WRITE
    row_tiles, column_tiles = tl.cdiv(rows, _SIDE).to(tl.int32), tl.cdiv(columns, _SIDE).to(tl.int32)
    program = tl.program_id(0)
    batch = (program // row_tiles // column_tiles).to(tl.int64)
    row = (program % row_tiles).to(tl.int64) * _SIDE + tl.arange(0, _SIDE)[:, None]
    column = (program // row_tiles % column_tiles).to(tl.int64) * _SIDE + tl.arange(0, _SIDE)[None, :]
    exists = (row < rows) & (column < columns)
    values = tl.load(source + (batch * source_batch + column * source_column) * READ + row, exists)
    tl.store(target + (batch * target_batch + row * target_row) * WRITE + column, values, exists)
