"""One token and the layer that it passes through, and their checks."""

from typing import NamedTuple

import torch
from torch import Tensor

from ssmkernels.ops.checks import FLOATS, check_shape, check_tensor
from ssmkernels.ops.in_place import check_overwritable


class Problem(NamedTuple):
    """Each tensor has its own dtype. The kernels get the layer's parameters contiguous."""

    conv_state: Tensor  # (batch, channels, width)
    ssm_state: Tensor  # (batch, channels, size)
    token: Tensor  # (batch, 1, features)
    in_weight: Tensor
    in_bias: Tensor | None
    conv_weight: Tensor
    conv_bias: Tensor | None
    x_weight: Tensor
    x_bias: Tensor | None
    dt_weight: Tensor
    dt_bias: Tensor | None
    A_log: Tensor
    D: Tensor | None
    out_weight: Tensor
    out_bias: Tensor | None


class Sizes(NamedTuple):
    batch: int
    features: int
    channels: int
    width: int
    rank: int
    size: int


def measure(problem: Problem) -> Sizes:
    batch, channels, width = problem.conv_state.shape
    features, rank, size = problem.token.shape[2], problem.dt_weight.shape[1], problem.ssm_state.shape[2]
    return Sizes(batch, features, channels, width, rank, size)


def check(problem: Problem) -> None:
    for name, rank in (("token", 3), ("conv_state", 3), ("ssm_state", 3), ("dt_weight", 2)):
        check_tensor(name, tensor := getattr(problem, name), FLOATS)
        if tensor.ndim != rank or tensor.shape[-1] == 0:
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}; expected {rank} axes, the last not empty"
            )
    batch, features, channels, width, rank, size = measure(problem)
    shapes = {
        "conv_state": (batch, channels, width),
        "ssm_state": (batch, channels, size),
        "token": (batch, 1, features),
        "in_weight": (2 * channels, features),
        "in_bias": (2 * channels,),
        "conv_weight": (channels, 1, width),
        "conv_bias": (channels,),
        "x_weight": (rank + 2 * size, channels),
        "x_bias": (rank + 2 * size,),
        "dt_weight": (channels, rank),
        "dt_bias": (channels,),
        "A_log": (channels, size),
        "D": (channels,),
        "out_weight": (features, channels),
        "out_bias": (features,),
    }
    for name, shape in shapes.items():
        tensor = getattr(problem, name)
        if tensor is not None or len(shape) > 1:
            check_tensor(name, tensor, FLOATS, problem.token.device)
            check_shape(name, tensor, shape)
    check_overwritable("conv_state", problem.conv_state)
    check_overwritable("ssm_state", problem.ssm_state)


def allocate(problem: Problem) -> Tensor:
    return torch.empty_like(problem.token, memory_format=torch.contiguous_format)
