"""One call of `selective_state_update`, and its checks."""

from typing import NamedTuple

import torch
from torch import Tensor

from ssmkernels.ops.checks import FLOATS, INTEGERS, check_shape, check_tensor
from ssmkernels.ops.in_place import check_overwritable, strides_of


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


def check(problem: Problem) -> None:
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
    check_overwritable("state", state)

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
        check_tensor("state_batch_indices", indices, INTEGERS, device)
        check_shape("state_batch_indices", indices, (batch,))


def allocate(problem: Problem) -> Tensor:
    return torch.empty_like(problem.x, memory_format=torch.contiguous_format)


class Sizes(NamedTuple):
    slots: int
    batch: int
    heads: int
    heads_per_group: int
    width: int
    size: int


def describe(problem: Problem, out: Tensor) -> tuple[Sizes, list[tuple[int, ...]]]:
    """The sizes and each tensor's strides, in the form with heads. If there are none, each group is one."""
    state, x, dt, A, B, C, D, z, dt_bias, indices, _ = problem
    slots, *channels, size = state.shape
    groups = B.shape[1] if B.ndim == 3 else 1
    heads, width = channels if len(channels) == 2 else (groups, channels[0] // groups)

    def strides(tensor: Tensor | None, rank: int, axis: int, per_head: int) -> tuple[int, ...]:
        if tensor is None or tensor.ndim == rank:
            return strides_of(tensor, rank)
        given = tensor.stride()
        return (*given[:axis], given[axis] * per_head * (heads > 1), *given[axis:])

    return Sizes(slots, x.shape[0], heads, heads // groups, width, size), [
        strides(state, 4, 1, width),
        strides(x, 3, 1, width),
        strides(dt, 3, 1, width),
        strides(A, 3, 0, width),
        strides(B, 3, 1, 0),
        strides(C, 3, 1, 0),
        strides(D, 2, 0, width),
        strides(z, 3, 1, width),
        strides(dt_bias, 2, 0, width),
        strides_of(indices, 1),
        strides(out, 3, 1, width),
    ]
