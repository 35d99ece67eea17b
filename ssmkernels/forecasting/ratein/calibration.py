"""Fitting γ, the factors by which each quantile's distance from the median is stretched."""

from collections.abc import Sequence

import numpy as np

from ssmkernels.forecasting.ratein.batches import Model, lookback_of
from ssmkernels.forecasting.ratein.layer import RateIN
from ssmkernels.forecasting.ratein.pasts import Series, as_arrays, as_count
from ssmkernels.models.timessm import LEVELS, MEDIAN

_GAMMA_RANGE = (0.25, 4.0)
# Of a window's largest error or spread. An absolute threshold would skip every series of tiny amplitude.
_LEAST_SPREAD = 1e-8


def fit_gamma(
    model: Model,
    files: Sequence[Series],
    horizon: int,
    *,
    seasons: Sequence[float | None] | None = None,
    windows: int = 192,
    flip: bool = True,
) -> tuple[float, ...]:
    """The `gamma` with which the model's quantiles cover their levels on held-out data.

    Each of `files` is a set of series, and gives up to `windows` evenly spaced windows. γ is the median
    over the files, so that none of them dominates. `seasons` has each file's season for the frequency rule.
    """
    horizon, windows = as_count("horizon", horizon), as_count("windows", windows)
    seasons = [None] * len(files) if seasons is None else seasons
    if len(seasons) != len(files):
        raise ValueError(f"seasons has {len(seasons)} entries; expected {len(files)}, one for each file")
    factors = []
    for index, (file, season) in enumerate(zip(files, seasons, strict=True)):
        cuts = _cuts(as_arrays(file, f"files[{index}]"), lookback_of(model), horizon, windows)
        if cuts:
            pasts = [cut[:-horizon] for cut in cuts]
            fans = RateIN(season=season, flip=flip).forecast(model, pasts, horizon).quantiles
            factors.append(_file_factors(fans, np.stack([cut[-horizon:] for cut in cuts])))

    table = np.reshape(factors, (-1, len(LEVELS)))
    if np.isnan(table).all():
        raise ValueError(
            f"files give no window to calibrate on; expected varying series of over {horizon} points"
        )
    return tuple(1.0 if np.isnan(level).all() else float(np.nanmedian(level)) for level in table.T)


def _cuts(arrays: list[np.ndarray], lookback: int, horizon: int, count: int) -> list[np.ndarray]:
    """Starts of series that end with a window. Each window has a full context, or all that its series has."""
    lengths = np.array([len(array) for array in arrays], dtype=np.int64)
    choices = np.where(lengths > horizon, np.maximum(lengths - horizon - lookback, 0) + 1, 0)
    stops = choices.cumsum()
    picks = np.linspace(choices.sum() - 1, 0, min(count, choices.sum())).round().astype(np.int64)
    owners = stops.searchsorted(picks, side="right")
    ends = lengths[owners] - (stops[owners] - 1 - picks)
    return [arrays[owner][:end] for owner, end in zip(owners, ends, strict=True)]


def _file_factors(fans: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """One file's factor for each level, or NaN for a level that never leaves the median."""
    median = fans[..., MEDIAN]
    errors, spreads = targets - median, fans - median[..., None]
    observed = np.isfinite(errors)
    sizes = np.where(observed, np.maximum(abs(errors), abs(spreads).max(2)), 0).max(1, keepdims=True)
    factors = np.full(len(LEVELS), np.nan)
    for index, level in enumerate(LEVELS):
        usable = observed & (abs(spreads[..., index]) > _LEAST_SPREAD * sizes)
        if usable.any():
            factors[index] = np.quantile(errors[usable] / spreads[usable, index], max(level, 1 - level))
    return factors.clip(*_GAMMA_RANGE)
