"""Complex modes, as the S5 and S4D ops take them: their checks, and their discretisation in plain PyTorch."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ssmkernels.ops.checks import FLOATS_OR_COMPLEX, check_shape, check_tensor


def check_complex(name: str, tensor: Tensor, shape: Sequence[int], device: torch.device) -> None:
    """Check a complex argument, given as such or as real pairs of `shape`."""
    check_tensor(name, tensor, FLOATS_OR_COMPLEX, device)
    check_shape(name, tensor, shape[:-1] if tensor.is_complex() else shape)


def from_pairs(pairs: Tensor) -> Tensor:
    return torch.complex(pairs[..., 0], pairs[..., 1])


def to_pairs(numbers: Tensor) -> Tensor:
    # Not view_as_real, whose backward refuses a gradient that starts at an odd offset.
    return torch.stack([numbers.real, numbers.imag], dim=-1)


def zero_order_hold(modes: Tensor, delta: Tensor) -> tuple[Tensor, Tensor]:
    """The decay a and the gain b of h ← a·h + b·x."""
    z = delta * modes
    # (e^z - 1) / mode is 0/0 at zero, and its derivative cancels near there, so small z takes the series.
    small = z.abs() < 0.25
    near = torch.where(small, z, 0)
    series = torch.zeros_like(z)
    for power in reversed(range(13)):
        series = series * near + 1 / math.factorial(power + 1)
    decay = torch.exp(z)
    return decay, torch.where(small, delta * series, (decay - 1) / torch.where(small, 1, modes))
