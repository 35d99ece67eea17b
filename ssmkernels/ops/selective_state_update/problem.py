"""One call of `selective_state_update`, and its checks."""

from typing import NamedTuple

import torch
from torch import Tensor

from ssmkernels.ops import pools
from ssmkernels.ops.checks import FLOATS, check_shape, check_tensor
from ssmkernels.ops.in_place import check_no_overlap


class Problem(NamedTuple):
    """The arguments as they were given: at these sizes, a view of each would cost more than the kernel."""

    state: Tensor  # (slots, [heads], width, size)
    x: Tensor  # (batch, [heads], width)
    dt: Tensor  # like x
    A: Tensor  # ([heads], width, size)
    B: Tensor  # (batch, [groups], size)
    C: Tensor  # like B
    D: Tensor | None  # ([heads], width)
    z: Tensor | None  # like x
    dt_bias: Tensor | None  # like D
    state_batch_indices: Tensor | None  # (batch,)
    softplus: bool


def checked(problem: Problem) -> Problem:
    state, x, dt, A, B, C, D, z, dt_bias, indices, _ = problem
    check_tensor("x", x, FLOATS)
    shape, device = tuple(x.shape), x.device
    if len(shape) not in (2, 3):
        raise ValueError(f"x has shape {shape}; expected (batch, channels) or (batch, heads, head width)")
    batch, channels = shape[0], shape[1:]

    check_tensor("state", state, FLOATS, device)
    if state.ndim != len(shape) + 1:
        raise ValueError(f"state has shape {tuple(state.shape)}; expected {shape} and an axis of states")
    slots, *_, size = state.shape
    check_shape("state", state, (batch if indices is None else slots, *channels, size))
    check_no_overlap("state", state)

    check_tensor("B", B, FLOATS, device)
    groups = tuple(B.shape[1:2]) if B.ndim > 2 else ()
    if groups and (groups[0] == 0 or channels[0] % groups[0]):
        raise ValueError(f"B has shape {tuple(B.shape)}; expected groups that divide {channels[0]}")
    check_shape("B", B, (batch, *groups, size))

    for name, tensor, expected in (
        ("dt", dt, shape),
        ("A", A, (*channels, size)),
        ("C", C, (batch, *groups, size)),
    ):
        check_tensor(name, tensor, FLOATS, device)
        check_shape(name, tensor, expected)
    for name, given, expected in (("D", D, channels), ("z", z, shape), ("dt_bias", dt_bias, channels)):
        if given is not None:
            check_tensor(name, given, FLOATS, device)
            check_shape(name, given, expected)
    if indices is not None:
        pools.check_indices("state_batch_indices", indices, x, state)
    return problem


def allocate(problem: Problem) -> Tensor:
    return torch.empty_like(problem.x, memory_format=torch.contiguous_format)


def describe(problem: Problem) -> tuple[tuple[int, ...], list[tuple[int, ...]]]:
    """The sizes (slots, batch, heads, heads in a group, width, size), and the strides of each float tensor.

    The strides are those of the form with heads and groups. Without heads, each group becomes one.
    """
    state, x, dt, A, B, C, D, z, dt_bias = problem[:9]
    slots, *channels, size = state.shape
    groups = B.shape[1] if B.ndim == 3 else 1
    heads, width = channels if len(channels) == 2 else (groups, channels[0] // groups)

    def strides(tensor: Tensor | None, head_axis: int, rank: int, per_head: int) -> tuple[int, ...]:
        if tensor is None:
            return (0,) * rank
        given = tensor.stride()
        if len(given) == rank:
            return given
        return (*given[:head_axis], given[head_axis] * per_head, *given[head_axis:])

    return (slots, x.shape[0], heads, heads // groups, width, size), [
        strides(state, 1, 4, width),
        strides(x, 1, 3, width),
        strides(dt, 1, 3, width),
        strides(A, 0, 3, width),
        strides(B, 1, 3, 0),
        strides(C, 1, 3, 0),
        strides(D, 0, 2, width),
        strides(z, 1, 3, width),
        strides(dt_bias, 0, 2, width),
    ]
