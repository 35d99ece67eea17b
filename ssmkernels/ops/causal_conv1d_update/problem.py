"""One call of `causal_conv1d_update`, and its checks."""

from typing import NamedTuple

import torch
from torch import Tensor

from ssmkernels.ops.causal_conv1d.arguments import checked_filter
from ssmkernels.ops.checks import FLOATS, INTEGERS, check_shape, check_tensor
from ssmkernels.ops.in_place import check_overwritable, strides_of


class Problem(NamedTuple):
    """The arguments as they were given."""

    conv_state: Tensor  # (slots, channels, kept)
    x: Tensor  # (batch, channels, [length])
    weight: Tensor  # (channels, width)
    bias: Tensor | None  # (channels,)
    cache_seqlens: Tensor | None  # (batch,)
    conv_state_indices: Tensor | None  # (batch,)
    silu: bool


def check(problem: Problem) -> None:
    state, x, weight, bias, counts, indices, _ = problem
    check_tensor("x", x, FLOATS)
    if x.ndim not in (2, 3):
        raise ValueError(
            f"x has shape {tuple(x.shape)}; expected (batch, channels) or (batch, channels, length)"
        )
    batch, channels = x.shape[:2]
    checked_filter(weight, bias, x)

    check_tensor("conv_state", state, FLOATS, x.device)
    shape, history = state.shape, weight.shape[1] - 1
    if (
        len(shape) != 3
        or (indices is None and shape[0] != batch)
        or shape[1] != channels
        or shape[2] < history
    ):
        raise ValueError(
            f"conv_state has shape {tuple(shape)}; "
            f"expected ({batch if indices is None else 'slots'}, {channels}, {history} or more)"
        )
    check_overwritable("conv_state", state)

    for name, integers in (("cache_seqlens", counts), ("conv_state_indices", indices)):
        if integers is not None:
            check_tensor(name, integers, INTEGERS, x.device)
            check_shape(name, integers, (batch,))


def allocate(problem: Problem) -> Tensor:
    return torch.empty_like(problem.x)


class Sizes(NamedTuple):
    slots: int
    channels: int
    kept: int
    batch: int
    length: int
    width: int


def describe(problem: Problem, out: Tensor) -> tuple[Sizes, list[tuple[int, ...]]]:
    """The sizes and each tensor's strides, in the form with a length."""
    (slots, channels, kept), x = problem.conv_state.shape, problem.x
    sizes = Sizes(
        slots, channels, kept, x.shape[0], x.shape[2] if x.ndim == 3 else 1, problem.weight.shape[1]
    )
    return sizes, list(map(strides_of, (*problem[:-1], out), (3, 3, 2, 1, 1, 1, 3)))
