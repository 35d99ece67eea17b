"""Transforms too long for the chip: split through a workspace, convolved in blocks, and joined again."""

import enum
import math

import torch
from torch import Tensor

from ssmkernels.ops.fft_conv.cuda_launch import Operands, Sizes, launch
from ssmkernels.ops.fft_conv.cuda_plan import THREADS, Transform

# The complex points of one workspace: a quarter of the call's, within these bounds. The first fills an H100
# four times over, and at the second a launch is long enough to hide the next one's cost on the host.
WORKSPACE_POINTS = (2**22, 2**24)


class Role(enum.IntEnum):
    """What is split or joined, as in csrc/cuda/fft_levels.cu."""

    WORKSPACE, INPUT, FILTER, D_OUT, OUT, D_GATE, D_INPUT, D_FILTER = range(8)


def run(device: torch.device, transform: Transform, sizes: Sizes, operands: Operands) -> None:
    """Works in slabs of channels. Items are divided only where one channel overfills a slab."""
    least, most = WORKSPACE_POINTS
    rows = max(min(max(sizes.items * sizes.channels * transform.size // 4, least), most) // transform.size, 1)
    slab_items = min(sizes.items, rows)
    width = rows // slab_items
    for first in range(0, sizes.channels, width):
        slab_sizes = sizes._replace(channels=min(width, sizes.channels - first))
        _Slab(device, transform, slab_sizes, operands.narrowed(slice(first, first + width))).run(slab_items)


class _Slab:
    def __init__(self, device: torch.device, transform: Transform, sizes: Sizes, operands: Operands) -> None:
        self._device, self._transform, self._sizes, self._operands = device, transform, sizes, operands

    def run(self, slab_items: int) -> None:
        spectrum = self._split(Role.FILTER, range(1))
        items, d_filter = range(self._sizes.items), None
        for first in items[::slab_items]:
            part = self._convolve(spectrum, items[first : first + slab_items])
            d_filter = part if d_filter is None or part is None else d_filter.add_(part)
        if d_filter is not None:
            self._join(Role.D_FILTER, range(1), d_filter)

    def _convolve(self, spectrum: Tensor, items: range) -> Tensor | None:
        """Returns the items' part of the filter's gradient, still split, if that is wanted."""
        transform, operands = self._transform, self._operands
        size, rows = transform.radix * THREADS, self._sizes.channels * math.prod(transform.levels)
        sizes = Sizes(rows, size, size, transform.radix, THREADS, size, 0, 0, len(items), 1).in_runs(
            self._device
        )
        u = self._split(Role.INPUT, items)
        d_y = None if operands.d_u is None else self._split(Role.D_OUT, items)
        d_filter = None if operands.d_u is None else self._workspace(sizes.runs)
        # With no gradient of u to make, the core only needs to give y, as it does forward.
        d_gate = None if operands.d_gate is None or d_y is None else u
        core = Operands(u, filter=spectrum, d_out=d_y, d_u=d_y, d_gate=d_gate, d_filter=d_filter)
        launch("core", self._device, sizes, core)
        if operands.out is not None or operands.d_gate is not None:
            self._join(Role.D_GATE if operands.out is None else Role.OUT, items, u)
        if d_y is None or d_filter is None:
            return None
        self._join(Role.D_INPUT, items, d_y)
        return d_filter.sum(0, keepdim=True) if sizes.runs > 1 else d_filter

    def _workspace(self, items: int) -> Tensor:
        shape = items, self._sizes.channels, 2 * self._transform.size
        return torch.empty(shape, dtype=torch.float32, device=self._device)

    def _split(self, role: Role, items: range) -> Tensor:
        workspace = self._workspace(len(items))
        for level in range(len(self._transform.levels)):
            self._step("split", level, role, items, workspace)
        return workspace

    def _join(self, role: Role, items: range, workspace: Tensor) -> None:
        for level in reversed(range(len(self._transform.levels))):
            self._step("join", level, role, items, workspace)

    def _step(self, kernel: str, level: int, role: Role, items: range, workspace: Tensor) -> None:
        radix, pieces = self._transform.levels[level], math.prod(self._transform.levels[:level])
        sizes = self._sizes._replace(
            channels=self._sizes.channels * pieces,
            radix=radix,
            columns=self._transform.size // pieces // radix,
            first_item=items.start,
            items=len(items),
            run_items=1,
        )
        role = Role.WORKSPACE if level else role
        launch(kernel, self._device, sizes, self._operands, role, workspace.data_ptr())
