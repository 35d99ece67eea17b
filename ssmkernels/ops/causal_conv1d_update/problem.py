"""One call of `causal_conv1d_update`, and its checks."""

from typing import NamedTuple

import torch
from torch import Tensor

from ssmkernels.ops import pools
from ssmkernels.ops.causal_conv1d.arguments import checked_filter
from ssmkernels.ops.checks import FLOATS, INTEGERS, check_shape, check_tensor
from ssmkernels.ops.in_place import check_no_overlap


class Problem(NamedTuple):
    conv_state: Tensor  # (slots, channels, kept)
    x: Tensor  # (batch, channels, [length])
    weight: Tensor  # (channels, width), contiguous once checked
    bias: Tensor | None  # (channels,), likewise
    cache_seqlens: Tensor | None  # (batch,)
    conv_state_indices: Tensor | None  # (batch,)
    silu: bool


def checked(problem: Problem) -> Problem:
    state, x, weight, bias, counts, indices, silu = problem
    check_tensor("x", x, FLOATS)
    if x.ndim not in (2, 3):
        raise ValueError(
            f"x has shape {tuple(x.shape)}; expected (batch, channels) or (batch, channels, length)"
        )
    batch, channels = x.shape[:2]
    weight, bias = checked_filter(weight, bias, x)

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
    check_no_overlap("conv_state", state)

    if counts is not None:
        check_tensor("cache_seqlens", counts, INTEGERS, x.device)
        check_shape("cache_seqlens", counts, (batch,))
    if indices is not None:
        pools.check_indices("conv_state_indices", indices, x, state)
    return Problem(state, x, weight, bias, counts, indices, silu)


def allocate(problem: Problem) -> Tensor:
    return torch.empty_like(problem.x)


def three_strides(tensor: Tensor) -> tuple[int, ...]:
    """Those of x or out, with a length axis."""
    return (*tensor.stride(), 0)[:3]


def count_tokens(x: Tensor) -> int:
    return x.shape[2] if x.ndim == 3 else 1
