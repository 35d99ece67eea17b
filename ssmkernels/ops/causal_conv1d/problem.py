"""One call of the short convolution, in the form that every back end takes."""

from typing import NamedTuple

from torch import Tensor


class Problem(NamedTuple):
    """Checked arguments. Each real tensor has its own dtype, which is float64 only if that of `x` is."""

    x: Tensor  # (batch, channels, length), any strides
    weight: Tensor  # (channels, width), contiguous
    bias: Tensor | None  # (channels,), contiguous
    initial_states: Tensor | None  # (batch, channels, width - 1), any strides
    seq_idx: Tensor | None  # (batch, length), contiguous, int32 or int64
    silu: bool


class Gradients(NamedTuple):
    """What a backward kernel fills: for each field of `Problem`, `torch.empty_like` of it."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    initial_states: Tensor | None
