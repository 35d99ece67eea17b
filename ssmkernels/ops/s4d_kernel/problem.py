"""One call of `s4d_kernel`, in the form that every back end takes."""

from typing import NamedTuple

from torch import Tensor


class Problem(NamedTuple):
    """Checked arguments, contiguous and for the kernels float32. The result is (*step.shape, length)."""

    A: Tensor  # (channels, modes, 2)
    C: Tensor  # (channels, modes, 2)
    step: Tensor  # (channels,), or (filters, channels) for several filters from the same modes
    length: int


class Gradients(NamedTuple):
    """What a backward kernel fills: for each field of `Problem`, `torch.empty_like` of it."""

    A: Tensor
    C: Tensor
    step: Tensor
