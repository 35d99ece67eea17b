"""The backtest: how well each rate would have forecast the last windows of the series' own pasts."""

from dataclasses import replace

import numpy as np
import torch

from ssmkernels.forecasting.ratein.batches import Model, Origins, Runner, lookback_of
from ssmkernels.forecasting.ratein.pasts import Pack, packs
from ssmkernels.forecasting.ratein.settings import RateSettings
from ssmkernels.models.timessm import pinball

MIN_CONTEXT = 4
# One series with no loss at all, such as a run of zeros, would make the geometric mean zero for everyone.
_LEAST_RATIO = 1e-6


def backtest(
    model: Model, settings: RateSettings, arrays: list[np.ndarray], horizon: int
) -> tuple[dict[float, float], int]:
    """The ratio of each rate's loss to that of rate 1, and the number of series that it rests on."""
    settings = replace(settings, flip=False, gamma=None)
    longest_context = lookback_of(model) * max(settings.route(rate).block for rate in settings.rates)
    reach = longest_context + settings.windows * horizon + MIN_CONTEXT
    losses = np.zeros((2, len(arrays), len(settings.rates)))
    for pack in packs(arrays, reach):
        losses[:, pack.rows] = _series_losses(model, settings, pack, horizon)

    at_rate, at_one = losses
    base = int((at_one[:, settings.rates.index(1)] > 0).sum())
    ratios = {}
    for rate, loss, baseline in zip(settings.rates, at_rate.T, at_one.T, strict=True):
        scored = baseline > 0
        if scored.sum() >= max(1, 2 * base // 3):
            loss, baseline = loss[scored], baseline[scored]
            each = loss.sum() / baseline.sum() if settings.pool else loss / baseline
            ratios[rate] = float(np.exp(np.log(np.maximum(each, _LEAST_RATIO)).mean()))
    return ratios, base


def _series_losses(model: Model, settings: RateSettings, pack: Pack, horizon: int) -> np.ndarray:
    """(2, series, rates): the loss at each rate, and at rate 1 over the same windows, or 0 with no window.

    An early window can have too short a past for a large rate. Leaving it out on that side alone would
    compare the windows rather than the rates.
    """
    owners, origins = _windows(pack, horizon, settings)
    runner = Runner.on_device(model, settings, pack.values)
    routes = [settings.route(rate) for rate in settings.rates]
    on_device = runner.values.new_full((len(owners), len(routes)), torch.nan)
    for windows, route, quantiles in runner.fans(origins, routes, np.array(True)):
        steps = torch.arange(quantiles.shape[1], device=quantiles.device)
        starts, horizons = runner.tensor(origins.positions[windows]), runner.tensor(origins.horizons[windows])
        targets = runner.values[starts[:, None] + steps.minimum(horizons[:, None] - 1)]
        loss = torch.where(steps < horizons[:, None], pinball(quantiles, targets), 0)
        on_device[runner.tensor(windows), route] = loss.sum(1) / horizons

    at_rate = on_device.numpy(force=True)
    pairs = np.stack(np.broadcast_arrays(at_rate, at_rate[:, [settings.rates.index(1)]]))
    scored = np.isfinite(pairs).all(0)
    totals = np.zeros((3, len(pack.lengths), len(routes)))
    for total, terms in zip(totals, [*np.where(scored, pairs, 0), scored], strict=True):
        np.add.at(total, owners, terms)
    return totals[:2] / np.maximum(totals[2], 1)


def _windows(pack: Pack, horizon: int, settings: RateSettings) -> tuple[np.ndarray, Origins]:
    """The last whole windows of each series that hold no gap: the series of each, and where it starts."""
    room = pack.lengths - MIN_CONTEXT
    horizons = np.minimum(horizon, room)
    counts = np.where(horizons >= settings.min_bt, room // horizons.clip(1), 0).clip(max=settings.windows)
    owners, back = np.nonzero(np.arange(counts.max()) < counts[:, None])
    horizons = horizons[owners]
    held_out = (back + 1) * horizons
    starts = pack.ends[owners] - held_out
    gaps = np.flatnonzero(np.isnan(pack.values))
    whole = gaps.searchsorted(starts) == gaps.searchsorted(starts + horizons)
    return owners[whole], Origins(starts[whole], (pack.lengths[owners] - held_out)[whole], horizons[whole])
