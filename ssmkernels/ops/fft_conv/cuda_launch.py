"""The structs of csrc/cuda/fft_call.h, and the launch of one kernel."""

from typing import NamedTuple

import torch
from torch import Tensor

from ssmkernels.backends import cuda
from ssmkernels.backends.cpu import DTYPE_CODES
from ssmkernels.ops.fft_conv import cuda_plan


class Sizes(NamedTuple):
    """An item is one window of one batch row, and a block takes `run_items` of them."""

    channels: int
    length: int
    taps: int
    radix: int
    columns: int
    hop: int
    lead: int  # how many samples a window starts before those that it answers for
    first_item: int
    items: int
    run_items: int

    @property
    def runs(self) -> int:
        return cuda_plan.divide_up(self.items, self.run_items)

    def in_runs(self, device: torch.device) -> "Sizes":
        """With runs that are as long as they can be while the card stays full."""
        blocks = cuda_plan.channel_groups(self.channels, self.radix) * self.columns // cuda_plan.THREADS
        return Sizes(*self[:-1], cuda_plan.run_items(blocks, self.items, cuda.multiprocessors(device)))


class Operands(NamedTuple):
    """Each is (batch, channels, time) with a time stride of 1, or has no batch axis."""

    u: Tensor | None = None
    gate: Tensor | None = None
    out: Tensor | None = None
    filter: Tensor | None = None
    skip: Tensor | None = None
    d_out: Tensor | None = None
    d_u: Tensor | None = None
    d_gate: Tensor | None = None
    d_filter: Tensor | None = None  # with a batch row for each run, as has d_skip
    d_skip: Tensor | None = None

    def narrowed(self, channels: slice) -> "Operands":
        return Operands(*(x if x is None else x[:, channels] if x.ndim == 3 else x[channels] for x in self))


def launch(kernel: str, device: torch.device, sizes: Sizes, operands: Operands, *others: int) -> None:
    fields: list[int] = []
    for tensor in operands:
        if tensor is None:
            fields += (0, 0, 0, 0)
        else:
            strides = tensor.stride()
            outer = strides[:2] if len(strides) == 3 else (0, strides[0])
            fields += (tensor.data_ptr(), DTYPE_CODES[tensor.dtype], *outer)
    cuda.launch(f"fft_conv_{kernel}", device, *sizes, *fields, *others)
