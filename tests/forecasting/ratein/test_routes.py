"""Resampling, the knob, flip, calibration and the frequency rule, against values worked by hand."""

from datetime import timedelta

import numpy as np
import pandas as pd
import pytest
from numpy import nan
from numpy.testing import assert_allclose

from ssmkernels.forecasting.ratein import Choice, RateIN, fit_gamma, season_of
from tests.forecasting.ratein.stand_ins import SPREAD, StandIn, continues_a_line, lopsided, wave


@pytest.mark.parametrize(
    ("ratein", "past", "context", "w", "steps"),
    [
        (RateIN(), range(10), [4, 5, 6, 7, 8, 9], 1, 5),
        (RateIN(), [nan, 1, nan, nan, 7, np.inf], [1, 1, 3, 5, 7, 7], 1, 5),
        (RateIN(rate=3), [99, 1, 2, 3, 4, 5, 9], [2, 6], 1, 2),
        (RateIN(rate=2), range(15), [3.5, 5.5, 7.5, 9.5, 11.5, 13.5], 1, 3),
        (RateIN(rate=2), [0, 2, 99, nan, 4, 6], [1, 3, 5], 1, 3),
        (RateIN(rate=1 / 2), [99, 0, 4, 12], [-1, 1, 3, 6, 10, 14], 1, 10),
        (RateIN(rate=1 / 3), [3, 6], [2, 3, 4, 5, 6, 7], 1, 15),
        (RateIN(rate=1 / 4), [3, 6], [6, 6, 6, 6], 1, 20),
        (RateIN("knob", rate=2.5), range(10), [4, 5, 6, 7, 8, 9], 0.4, 5),
        (RateIN(season=96), [1, 2], [1, 2], 1 / 4, 5),
        (RateIN(rate=2, season=96), [1, 3], [2], 1 / 2, 3),
        (RateIN(rate=2, season=3600), [1, 3], [2], 1 / 64, 3),
        (RateIN(rate=2, season=4), [1, 3], [2], 8, 3),
    ],
)
def test_what_the_model_is_asked(ratein, past, context, w, steps):
    model = StandIn(lopsided, lookback=6)
    ratein.forecast(model, [past], 5)
    assert model.shapes == [(1, len(context), steps)]
    assert_allclose(model.rows[0][0], context)
    assert model.rows[0][1] == w


@pytest.mark.parametrize(
    ("rate", "median"),
    [(1, [6, 7, 8, 9, 10]), (1 / 3, [6, 7, 8, 9, 10]), (2, [6.5, 7, 8, 9, 10]), (3, [7, 7, 8, 9, 10])],
)
def test_a_line_returns_to_its_own_grid_and_is_held_beyond_the_ends(rate, median):
    result = RateIN(rate=rate).forecast(StandIn(continues_a_line), [range(6)], 5)
    assert_allclose(result.quantiles[0, :, 4], median)
    assert result.choice == Choice({rate: 1.0})


def test_flip_averages_each_level_with_the_mirror_of_its_opposite():
    model = StandIn(lambda context, n, w: np.tile(context.max() + np.arange(9.0) ** 2, (n, 1)))
    fan = RateIN(flip=True).forecast(model, [[1, 5]], 1).quantiles[0, 0]
    assert_allclose(fan, [-29, -21, -13, -5, 3, 11, 19, 27, 35])


def test_calibration_is_sorted():
    model = StandIn(lambda context, n, w: np.tile(np.arange(6.0, 15), (n, 1)))
    ratein = RateIN(gamma=(1, 2, 1, 3, 1, 4, 1, 1, 0.25))
    assert_allclose(ratein.forecast(model, [[1, 5]], 1).quantiles[0, 0], [4, 6, 7, 8, 10, 11, 12, 13, 14])


def unit_fan(context, n, w):
    return np.tile(np.ptp(context) * SPREAD, (n, 1))


@pytest.mark.parametrize("amplitude", [1, 1e-12])
def test_gamma_by_hand(amplitude):
    # A context of (0, 1) gives the fan -1, -0.75, ..., 1. The targets' deciles are -0.8, -0.6, ..., 0.8.
    targets = np.r_[np.linspace(-1, 1, 11), nan]
    files = [[amplitude * np.r_[0, 1, size * targets]] for size in (1, 0.5, 30)]
    model = StandIn(unit_fan, lookback=2)
    assert fit_gamma(model, [*files, [np.ones(40)], []], 12) == pytest.approx([0.8] * 4 + [1] + [0.8] * 4)
    assert fit_gamma(model, files[2:], 12) == (4,) * 4 + (1,) + (4,) * 4
    assert fit_gamma(model, [[np.r_[0, 1, targets / 100]]], 12) == (0.25,) * 4 + (1,) + (0.25,) * 4


def test_gamma_reads_evenly_spaced_windows_at_each_files_knob():
    model = StandIn(unit_fan, lookback=4)
    files = [[np.arange(12), [], np.arange(100, 104)], [np.arange(200, 206)]]
    fit_gamma(model, files, 2, seasons=[48, None], windows=8, flip=False)
    expected = [([*range(start, start + 4)], 0.5) for start in range(7)]
    expected += [([100, 101], 0.5), ([200, 201, 202, 203], 1)]
    assert sorted((row.tolist(), w) for row, w in model.rows) == expected

    model.rows.clear()
    fit_gamma(model, [[np.arange(26)]], 2, windows=3, flip=False)
    assert sorted(row[0] for row, _ in model.rows) == [0, 10, 20]


def test_fitted_gamma_covers_fresh_data():
    model = StandIn(lambda context, n, w: np.tile(context.mean() + context.std() * SPREAD / 2, (n, 1)))
    gamma = fit_gamma(model, [[wave(3000, 7, 3, seed)] for seed in range(3)], 16)
    fresh = np.random.default_rng(5).normal(size=(300, 48))
    fans = RateIN(flip=True, gamma=gamma).forecast(model, fresh[:, :32], 16).quantiles
    assert_allclose((fresh[:, 32:, None] < fans).mean((0, 1)), np.arange(1, 10) / 10, atol=0.03)


SEASONS = {
    360: ["10s", "10S"],
    40: ["90s"],
    7200: ["500ms"],
    1440: ["min", "T", "60s"],
    96: ["15min", "15T", timedelta(minutes=15), pd.offsets.Minute(15)],
    24: ["h", "H", "SMS"],
    16: ["1h30min"],
    8: ["bh"],
    365: ["D", "24h", pd.Timedelta(days=1), pd.DateOffset(days=1)],
    365 * 5 / 7: ["B", "C"],
    365 / 7: ["W", "W-SAT", "7D"],
    365 / 14: ["2W"],
    12: ["MS", "ME", "M", "BME", "WOM-1MON", pd.DateOffset(months=1), pd.Period("2020-01").freq],
    6: ["2MS"],
    4: ["QS", "QE-NOV", "Q-DEC", "3MS", "YS", "YE", "A-DEC", "5YS", "12MS"],
    2: ["2QS"],
}


@pytest.mark.parametrize("season", SEASONS)
def test_seasons(season):
    assert [season_of(each) for each in SEASONS[season]] == pytest.approx([season] * len(SEASONS[season]))


def test_a_weekly_rhythm_changes_daily_data_alone():
    six_days = pd.offsets.CustomBusinessDay(weekmask="1111110")
    seasons = [season_of(each, weekly=True) for each in ("D", "2D", "B", six_days, "h", "W", "MS")]
    assert seasons == [7, 3.5, 5, 6, 24, 365 / 7, 12]


@pytest.mark.parametrize("frequency", [None, "fortnightly", "0h", "-1D", 24, pd.DateOffset(days=-1)])
def test_what_is_no_frequency_is_refused(frequency):
    with pytest.raises(ValueError, match=r"frequency is .*; expected"):
        season_of(frequency)
