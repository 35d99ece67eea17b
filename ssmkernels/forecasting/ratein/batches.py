"""Forecasts from many origins at many rates, in batches of similar size on the model's device.

The plan is made in NumPy from lengths alone. Values stay in float64 on the device, and reach the model so:
it scales them before it rounds them, which keeps a small signal on a large offset.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ssmkernels.forecasting.ratein.resampling import Route, fill_gaps
from ssmkernels.forecasting.ratein.settings import RateSettings
from ssmkernels.models.timessm import MEDIAN

Model = Any
"""A TimeSSM, or anything with its `config.lookback` and `forecast(x, n, w, lengths).quantiles`."""

# A batch may be padded by this share, plus the tokens that cost about as much as one more call.
_PADDING_SHARE = 0.125
_CALL_TOKENS = 256


def lookback_of(model: Model) -> int:
    """The most tokens that `model` reads. Anything that cannot forecast is an error."""
    if not hasattr(model, "forecast") or not hasattr(getattr(model, "config", None), "lookback"):
        raise TypeError(
            f"model is a {type(model).__name__}; expected a TimeSSM, such as load_checkpoint(folder).model"
        )
    return model.config.lookback


class Origins(NamedTuple):
    """Where forecasts start in packed values, how many points precede each, and how many steps it needs."""

    positions: np.ndarray
    points: np.ndarray
    horizons: np.ndarray


class Fans(NamedTuple):
    """Forecasts on the data's grid, (rows, longest horizon, levels), for some origins by one route."""

    origins: np.ndarray
    route: int
    quantiles: Tensor


@dataclass(frozen=True)
class Runner:
    """Runs `model` on packed `values`, with the flip, calibration and batch size of `settings`."""

    model: Model
    settings: RateSettings
    values: Tensor
    has_gaps: bool

    @classmethod
    def on_device(cls, model: Model, settings: RateSettings, values: np.ndarray) -> "Runner":
        parameter = next(model.parameters(), None) if hasattr(model, "parameters") else None
        device = "cpu" if parameter is None else parameter.device
        return cls(model, settings, torch.from_numpy(values).to(device), bool(np.isnan(values).any()))

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=self.values.device)

    def fans(self, origins: Origins, routes: Sequence[Route], wanted: np.ndarray) -> Iterator[Fans]:
        """Forecast the pairs that `wanted` (origins, routes) marks.

        A pair with too few points for one token is left out, and one with only NaNs gives NaN.
        """
        contexts = np.stack([r.context_tokens(origins.points, self.model.config.lookback) for r in routes], 1)
        futures = np.stack([route.future_tokens(origins.horizons) for route in routes], 1)
        origin, route = np.nonzero(wanted & (contexts > 0))
        contexts, futures, horizons = (
            contexts[origin, route],
            futures[origin, route],
            origins.horizons[origin],
        )
        budget = self.settings.batch_tokens // (2 if self.settings.flip else 1)

        for batch in plan_batches(contexts, futures, horizons, budget):
            groups = {int(index): np.flatnonzero(route[batch] == index) for index in np.unique(route[batch])}
            x = self.values.new_full((len(batch), contexts[batch].max()), torch.nan)
            for index, rows in groups.items():
                positions, tokens = origins.positions[origin[batch[rows]]], contexts[batch[rows]]
                width = int(tokens.max())
                x[self.tensor(rows), -width:] = routes[index].contexts(
                    self.values, self.tensor(positions), self.tensor(tokens), width
                )
            w = np.array([each.w for each in routes])[route[batch]]
            fans = self._forecast(x, contexts[batch], int(futures[batch].max()), w)
            for index, rows in groups.items():
                jobs = batch[rows]
                native = routes[index].to_native(
                    fans[self.tensor(rows)], self.tensor(futures[jobs]), int(horizons[jobs].max())
                )
                yield Fans(origin[jobs], index, native)

    def _forecast(self, x: Tensor, lengths: np.ndarray, steps: int, w: np.ndarray) -> Tensor:
        x = fill_gaps(x) if self.has_gaps else torch.where(x.isnan(), x[:, -1:], x)
        last = x[:, -1:]
        # A constant forecasts itself, and so does a row of NaNs. The model's own fan around a constant has
        # an absolute width, which would outweigh every other loss among series of tiny amplitude.
        is_flat = (x == last).all(1, keepdim=True) | last.isnan()
        x = x.nan_to_num(0)

        if self.settings.flip:
            plain, flipped = self._call(torch.cat([x, -x]), np.tile(lengths, 2), steps, np.tile(w, 2)).chunk(
                2
            )
            fans = (plain - flipped.flip(-1)) / 2
        else:
            fans = self._call(x, lengths, steps, w)
        if self.settings.gamma is not None:
            median = fans[..., MEDIAN, None]
            # Factors that differ by level can carry one quantile past the next.
            fans = torch.addcmul(median, fans.new_tensor(self.settings.gamma), fans - median).sort().values
        return torch.where(is_flat[..., None], last[..., None], fans)

    @torch.no_grad()
    def _call(self, x: Tensor, lengths: np.ndarray, steps: int, w: np.ndarray) -> Tensor:
        model = self.model
        knob = float(w[0]) if (w == w[0]).all() else self.tensor(w)
        real = None if (lengths == x.shape[1]).all() else self.tensor(lengths)
        training = [part for part in model.modules() if part.training] if hasattr(model, "modules") else []
        try:
            for part in training:  # Dropout would make the choice of rate random.
                part.training = False
            return model.forecast(x, steps, w=knob, lengths=real).quantiles
        finally:
            for part in training:
                part.training = True


def plan_batches(
    contexts: np.ndarray, futures: np.ndarray, horizons: np.ndarray, budget: int
) -> Iterator[np.ndarray]:
    """Split forecasts into batches that need little padding and hold at most `budget` tokens, or one row.

    A batch is as wide as its longest context plus its longest future. A decimated forecast grows again on
    the data's grid, so its horizon counts against the budget too.
    """
    # Futures within a fifth of each other form a class, and contexts fall within each class.
    order = np.lexsort((-contexts, -np.floor(4 * np.log2(futures))))
    while len(order):
        head = order[: budget // (contexts[order[0]] + futures[order[0]]) + 1]
        rows = np.arange(1, len(head) + 1)
        padded = rows * (np.maximum.accumulate(contexts[head]) + np.maximum.accumulate(futures[head]))
        needed = (contexts[head] + futures[head]).cumsum()
        fits = np.maximum(padded, rows * np.maximum.accumulate(horizons[head])) <= budget
        fits &= padded <= (1 + _PADDING_SHARE) * needed + _CALL_TOKENS
        count = max(1, int(np.logical_and.accumulate(fits).sum()))
        yield order[:count]
        order = order[count:]
