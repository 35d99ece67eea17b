"""One call of the long convolution, in the form that every back end takes."""

from typing import NamedTuple

from torch import Tensor


class Problem(NamedTuple):
    """Checked arguments. For the kernels, `u` and `gate` each have any of their dtypes and any strides.

    Taps past the length reach no output: their values are ignored, and their gradient is zero.
    """

    u: Tensor  # (batch, channels, length)
    kernel: Tensor  # (channels, taps), or (filters, channels, taps) with `filter_of_row`; float32, contiguous
    skip: Tensor | None  # (channels,), float32, contiguous
    gate: Tensor | None  # like u
    # (batch,), int64, contiguous, from 0 to filters - 1. Only `s4d_conv` gives it, and only on a CPU.
    filter_of_row: Tensor | None


class Gradients(NamedTuple):
    """What a backward kernel fills: for each field of `Problem`, `torch.empty_like` of it."""

    u: Tensor
    kernel: Tensor
    skip: Tensor | None
    gate: Tensor | None
