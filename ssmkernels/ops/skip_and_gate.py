"""What the long convolutions do to their result y: (y + skip·u) · silu(gate)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ssmkernels.ops.checks import FLOATS, check_shape, check_tensor
from ssmkernels.ops.operators import dense


def checked(u: Tensor, skip: Tensor | None, gate: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """Check all three. Returns a contiguous skip in the working dtype, and a gate no wider than that."""
    check_tensor("u", u, FLOATS)
    if u.ndim != 3:
        raise ValueError(f"u has shape {tuple(u.shape)}; expected (batch, channels, length)")
    if skip is not None:
        check_tensor("skip", skip, FLOATS, u.device)
        check_shape("skip", skip, u.shape[1:2])
        skip = dense(skip, working_dtype(u))
    if gate is not None:
        check_tensor("gate", gate, FLOATS, u.device)
        check_shape("gate", gate, u.shape)
        if gate.dtype == torch.float64 != u.dtype:
            gate = gate.float()
    return skip, gate


def working_dtype(tensor: Tensor) -> torch.dtype:
    return torch.float64 if tensor.dtype in (torch.float64, torch.complex128) else torch.float32


def apply(y: Tensor, u: Tensor, skip: Tensor | None, gate: Tensor | None) -> Tensor:
    """In plain PyTorch. The result has the dtype of `u`, and its axes in the same order in memory."""
    if skip is not None:
        y = y + skip[:, None] * u.to(y.dtype)
    if gate is not None:
        y = y * F.silu(gate.to(y.dtype))
    return torch.empty_like(u).copy_(y)
