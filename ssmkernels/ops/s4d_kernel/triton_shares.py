"""Gradients to which several programs contribute. Each writes a share, and torch adds them in fixed order."""

import torch
from torch import Tensor


def allocate(gradient: Tensor | None, count: int) -> Tensor | None:
    """Room for `count` shares of a contiguous gradient. A single share is the gradient itself."""
    return gradient if gradient is None or count == 1 else gradient.new_empty(count, *gradient.shape)


def add_up(shares: Tensor | None, gradient: Tensor | None) -> None:
    if shares is not None and shares is not gradient:
        torch.sum(shares, 0, out=gradient)
