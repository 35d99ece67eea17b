"""One call of S4D's scan, in the form that every back end takes."""

from typing import NamedTuple

from torch import Tensor


class Problem(NamedTuple):
    """Checked arguments. For the kernels, `u` and `gate` each have any of their dtypes and any strides.

    The others are then float32 and contiguous, as is the last state.
    """

    u: Tensor  # (batch, channels, length)
    A: Tensor  # (channels, modes, 2)
    C: Tensor  # (channels, modes, 2)
    step: Tensor  # Δ with the rate in it: (channels,) for all rows, or (batch, channels)
    skip: Tensor | None  # (channels,)
    gate: Tensor | None  # like u
    initial_state: Tensor | None  # (batch, channels, modes, 2)


class Gradients(NamedTuple):
    """What a backward kernel fills: for each field of `Problem`, `torch.empty_like` of it."""

    u: Tensor
    A: Tensor
    C: Tensor
    step: Tensor
    skip: Tensor | None
    gate: Tensor | None
    initial_state: Tensor | None
