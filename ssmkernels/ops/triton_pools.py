"""The rules of pools.py, for Triton kernels."""

import triton
import triton.language as tl


@triton.jit
def find_slot(indices, stride, row, slots):
    """A row's slot as int64, and whether the pool has it."""
    slot = row
    if indices is not None:
        slot = tl.load(indices + row * stride).to(tl.int64)
    return slot, (slot >= 0) & (slot < slots)


@triton.jit
def blank_without_slot(out, slot, has_slot):
    return tl.where(has_slot, out, tl.where(slot < 0, 0.0, float("nan")))
