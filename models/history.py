"""Checking and normalising the look-back windows that every model reads."""

import torch
from torch import Tensor

from ssmkernels.ops.checks import FLOATS, check_tensor


def check_history(history: Tensor, lookback: int, variates: int) -> None:
    check_tensor("history", history, FLOATS)
    if history.shape[1:] != (lookback, variates):
        raise ValueError(
            f"history has shape {tuple(history.shape)}; expected (batch, {lookback}, {variates})"
        )


def window_statistics(history: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """The mean and deviation over time, each (batch, 1, variates) and in single precision at least."""
    history = history.to(torch.promote_types(history.dtype, torch.float32))
    variance, mean = torch.var_mean(history, dim=1, correction=0, keepdim=True)
    # The floor only keeps a constant window from dividing by zero.
    return mean, (variance + epsilon).clamp(min=torch.finfo(history.dtype).tiny).sqrt()
