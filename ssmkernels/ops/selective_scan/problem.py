"""One call of the selective scan, in the form that every back end takes."""

from typing import NamedTuple

from torch import Tensor


class Problem(NamedTuple):
    """Checked arguments.

    Tensors with a length axis have any strides, and each has any dtype of the kernels. The others are
    contiguous and float32 (float64 if `u` is; `seq_idx` is contiguous and int64). With complex rates, A, B, C
    and the states have a last axis of 2, in brackets below.
    """

    u: Tensor  # (batch, channels, length)
    delta: Tensor  # like u
    A: Tensor  # (channels, state, [2])
    B: Tensor  # (batch, groups, state, length, [2]) if it varies in time, else like A
    C: Tensor  # likewise, and with B's groups if both vary
    D: Tensor | None  # (channels,)
    z: Tensor | None  # like u
    delta_bias: Tensor | None  # (channels,)
    initial_state: Tensor | None  # (batch, channels, state, [2])
    seq_idx: Tensor | None  # (batch, length)
    softplus: bool
    reverse: bool


class Gradients(NamedTuple):
    """What a backward kernel fills: for each field of `Problem`, `torch.empty_like` of it."""

    u: Tensor
    delta: Tensor
    A: Tensor
    B: Tensor
    C: Tensor
    D: Tensor | None
    z: Tensor | None
    delta_bias: Tensor | None
    initial_state: Tensor | None


def is_complex(problem: Problem) -> bool:
    return problem.A.ndim == 3


def varies(coefficients: Tensor) -> bool:
    """Whether B or C has a value for each token."""
    return coefficients.ndim > 3


def count_groups(problem: Problem) -> int:
    return problem.B.shape[1] if varies(problem.B) else problem.C.shape[1] if varies(problem.C) else 1


def is_common(problem: Problem) -> bool:
    """Whether this is the form that Mamba layers use and the kernels are tuned for."""
    return problem.B.ndim == problem.C.ndim == 4


def has_closed_form(problem: Problem, last_state: Tensor | None) -> bool:
    """Whether out = u · (Δ · ⟨B, C⟩ + D) · silu(z), so that no state is needed and A's gradient is zero.

    `last_state` is the buffer to fill in the forward pass, and the incoming gradient in the backward pass.
    """
    return (
        problem.u.shape[2] == 1
        and problem.initial_state is None
        and last_state is None
        and is_common(problem)
    )
