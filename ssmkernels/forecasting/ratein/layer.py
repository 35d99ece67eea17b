"""RateIN itself: choose the rates, forecast at each, and average the fans."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ssmkernels.forecasting.ratein.backtest import MIN_CONTEXT, backtest
from ssmkernels.forecasting.ratein.batches import Model, Origins, Runner, lookback_of
from ssmkernels.forecasting.ratein.choice import Choice, best_rate, mixed_rates
from ssmkernels.forecasting.ratein.pasts import Pack, Series, as_arrays, as_count, packs
from ssmkernels.forecasting.ratein.resampling import Route
from ssmkernels.forecasting.ratein.settings import RATES, RateSettings
from ssmkernels.models.timessm import LEVELS, pinball


@dataclass(frozen=True)
class RateForecast:
    """Forecasts, and the rates that they came from."""

    quantiles: np.ndarray
    """(series, horizon, levels) in float64 and the data's units, rising with the level."""
    choice: Choice
    series_weights: dict[float, np.ndarray]
    """Each rate's weight in each series. It differs from the choice where a series cannot take a rate."""


class RateIN(RateSettings):
    """Forecasts series of any lengths, with gaps, at a fixed rate or at rates that a backtest chooses.

    `RateIN()` is one pass of the model, `RateIN(rate=4)` averages four steps to a token, and `RateIN("mix")`
    chooses. Rates are chosen for all the series together, so a forecast depends on the others in the call.
    """

    @classmethod
    def released(cls, season: float | None, **changes: Any) -> "RateIN":
        """The published settings, but for γ, which `fit_gamma` finds for each checkpoint.

        `season` comes from `season_of`, or is None for data of unknown frequency.
        """
        rates = (1 / 4, 1 / 3, 1 / 2, *RATES)
        preset = cls("mix", rates=rates, pool=True, windows=4, min_bt=4, season=season, flip=True)
        return replace(preset, **changes)

    def choose(self, model: Model, series: Series, horizon: int) -> Choice:
        """The rates for forecasts of `horizon` steps, judged on `series` alone."""
        arrays, horizon = as_arrays(series), as_count("horizon", horizon)
        if not self.backtests:
            return Choice({self.rate: 1.0})
        ratios, backtested = backtest(model, self, arrays, horizon)
        return Choice(mixed_rates(ratios) if self.mode == "mix" else best_rate(ratios), ratios, backtested)

    def forecast(
        self, model: Model, series: Series, horizon: int, choice: Choice | None = None
    ) -> RateForecast:
        """Forecast the `horizon` steps after each series. An earlier `choice` takes the backtest's place."""
        arrays, horizon = as_arrays(series), as_count("horizon", horizon)
        if choice is None:
            choice = self.choose(model, arrays, horizon)
        elif not isinstance(choice, Choice):
            raise TypeError(f"choice is a {type(choice).__name__}; expected a Choice, as `choose` returns")
        elif not choice.weights or not all(0 < weight < math.inf for weight in choice.weights.values()):
            raise ValueError(f"choice has the weights {choice.weights}; expected positive ones")
        # Rate 1 comes first, because it serves the series that can take no other.
        chosen = {1: 0.0} | choice.weights
        routes = [self.route(rate) for rate in chosen]
        weights = np.tile(np.array(list(chosen.values()), dtype=np.float64), (len(arrays), 1))
        if self.backtests:
            weights[[len(array) < self.min_bt + MIN_CONTEXT for array in arrays], 1:] = 0

        quantiles = np.empty((len(arrays), horizon, len(LEVELS)))
        for pack in packs(arrays, lookback_of(model) * max(route.block for route in routes)):
            self._mix(model, pack, routes, weights[pack.rows], quantiles[pack.rows])
        used = {rate: column for rate, column in zip(chosen, weights.T, strict=True) if column.any()}
        return RateForecast(quantiles, choice, used)

    def oracle_ceiling(self, model: Model, series: Series, futures: Series) -> Choice:
        """The rate that best forecasts `futures`, (series, horizon). It saw the answer: never a result."""
        arrays, targets = as_arrays(series), as_arrays(futures, "futures")
        horizons = sorted({len(target) for target in targets})
        if len(targets) != len(arrays) or len(horizons) != 1:
            raise ValueError(
                f"futures has {len(targets)} series of lengths {horizons}; expected {len(arrays)}, all equal"
            )
        truth = torch.from_numpy(np.stack(targets, dtype=np.float64))
        losses = {}
        for rate in sorted(self.rates, key=lambda rate: rate != 1):
            fans = self.forecast(model, arrays, horizons[0], Choice({rate: 1.0})).quantiles
            losses[rate] = float(pinball(torch.from_numpy(fans), truth).nan_to_num(0, posinf=0).sum())
        return Choice({min(losses, key=losses.__getitem__): 1.0})

    def _mix(
        self, model: Model, pack: Pack, routes: list[Route], weights: np.ndarray, out: np.ndarray
    ) -> None:
        """Write the weighted mean of the fans to `out`, and replace `weights` by those that applied."""
        runner = Runner.on_device(model, self, pack.values)
        origins = Origins(pack.ends, pack.lengths, np.full_like(pack.ends, out.shape[1]))
        applied = np.zeros_like(weights)
        out[:] = 0

        def add(asked: np.ndarray) -> None:
            for rows, route, quantiles in runner.fans(origins, routes, asked > 0):
                fans = quantiles.numpy(force=True)
                valid = ~np.isnan(fans).any((1, 2))
                rows = rows[valid]
                applied[rows, route] = asked[rows, route]
                # A running mean keeps a constant exact, which a weighted sum would not.
                share = applied[rows, route] / applied[rows].sum(1)
                out[rows] += share[:, None, None] * (fans[valid] - out[rows])

        add(weights)
        fallback = np.zeros_like(weights)
        fallback[:, 0] = ~applied.any(1) & (weights[:, 0] == 0)
        add(fallback)

        totals = applied.sum(1, keepdims=True)
        weights[:] = applied / np.where(totals > 0, totals, 1)
        out[totals[:, 0] == 0] = np.nan
        out.sort()  # Rounding can cross two levels that were all but equal.
