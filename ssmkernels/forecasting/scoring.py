"""Scoring forecasts on every window, beside the naive forecast."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from accelerate import Accelerator
from torch import Tensor

from ssmkernels.forecasting.windows import Windows


@dataclass(frozen=True)
class Scores:
    """Means over all observed target values. The naive forecast repeats the last value of the history."""

    mse: float
    mae: float
    naive_mse: float
    naive_mae: float
    windows: int


@torch.no_grad()
def score(
    model: Callable[[Tensor], Tensor], windows: Windows, batch_size: int, accelerator: Accelerator
) -> Scores:
    """Score each window exactly once, whatever the batch size and the number of processes."""
    # Shares may differ in size, since the processes meet only in the final sum.
    share = torch.arange(len(windows))[accelerator.process_index :: accelerator.num_processes]
    totals = torch.zeros(5, dtype=torch.float64, device=windows.device)
    for history, target, valid in windows.batches(share, batch_size):
        sums = [valid.sum().double()]
        for forecast in (model(history), history[:, -1:]):
            error = torch.where(valid, forecast - target, 0).double()
            sums += [error.square().sum(), error.abs().sum()]
        totals += torch.stack(sums)
    observed, *errors = accelerator.reduce(totals, "sum").tolist()
    mse, mae, naive_mse, naive_mae = (total / observed for total in errors)
    return Scores(mse, mae, naive_mse, naive_mae, len(windows))
