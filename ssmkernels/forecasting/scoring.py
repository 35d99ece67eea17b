"""Scoring forecasts on every window, beside the naive forecast."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from accelerate import Accelerator
from torch import Tensor
from tqdm import tqdm

from ssmkernels.forecasting.windows import Windows
from ssmkernels.models.timessm import TimeSSM, as_series, pinball

_SECONDS_BEFORE_PROGRESS = 10


@dataclass(frozen=True)
class Scores:
    """Means over all observed target values. The naive forecast repeats the last value of the history."""

    mse: float
    mae: float
    naive_mse: float
    naive_mae: float
    windows: int

    def errors(self) -> dict[str, tuple[float, float]]:
        """The model's error and the naive forecast's by each measure."""
        return {"MSE": (self.mse, self.naive_mse), "MAE": (self.mae, self.naive_mae)}

    def criterion(self) -> tuple[str, float]:
        """The name and value of the first of `errors`, by which training chooses its best epoch."""
        measure, (error, _) = next(iter(self.errors().items()))
        return measure, error


@dataclass(frozen=True)
class QuantileScores(Scores):
    """MSE and MAE are the median's."""

    quantile_loss: float

    def errors(self) -> dict[str, tuple[float, float]]:
        # With all its levels equal, a forecast's quantile loss is its absolute error.
        return {"quantile loss": (self.quantile_loss, self.naive_mae), **super().errors()}


@torch.no_grad()
def score(
    model: Callable[[Tensor], Tensor], windows: Windows, batch_size: int, accelerator: Accelerator
) -> Scores:
    """Score each window exactly once, whatever the batch size and the number of processes."""
    # Shares may differ in size, since the processes meet only in the final sum.
    share = torch.arange(len(windows))[accelerator.process_index :: accelerator.num_processes]
    totals = torch.zeros(6, dtype=torch.float64, device=windows.device)
    for history, target, valid in tqdm(
        windows.batches(share, batch_size),
        desc="scoring",
        total=math.ceil(len(share) / batch_size),
        unit="batch",
        leave=False,
        delay=_SECONDS_BEFORE_PROGRESS,
        disable=not accelerator.is_main_process,
    ):
        if isinstance(model, TimeSSM):
            history, target, valid = map(as_series, (history, target, valid))
            fan = model.forecast(history, target.shape[1])
            point = fan.median
            quantile_loss = torch.where(valid, pinball(fan.quantiles, target), 0).double().sum()
        else:
            point, quantile_loss = model(history), totals.new_zeros(())
        sums = [valid.sum().double(), quantile_loss]
        for forecast in (point, history[:, -1:]):
            error = torch.where(valid, forecast - target, 0).double()
            sums += [error.square().sum(), error.abs().sum()]
        totals += torch.stack(sums)
    observed, *errors = accelerator.reduce(totals, "sum").tolist()
    loss, mse, mae, naive_mse, naive_mae = (total / observed for total in errors)
    if isinstance(model, TimeSSM):
        return QuantileScores(mse, mae, naive_mse, naive_mae, len(windows), loss)
    return Scores(mse, mae, naive_mse, naive_mae, len(windows))
