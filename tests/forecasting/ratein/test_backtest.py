"""The choice of rates, and the batches that it is computed in."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from ssmkernels.forecasting.ratein import Choice, RateIN, pasts
from ssmkernels.forecasting.ratein.batches import Origins, Runner, plan_batches
from ssmkernels.forecasting.ratein.choice import best_rate, mixed_rates
from tests.forecasting.ratein import transcription
from tests.forecasting.ratein.stand_ins import (
    StandIn,
    awkward_series,
    continues_a_line,
    lopsided,
    repeats_a_season,
    wave,
)

GAMMA = (0.5, 2, 1.1, 3, 1, 2.5, 0.7, 1, 1.2)
SETTINGS = {
    "one-pass": RateIN(),
    "decimated": RateIN(rate=6, flip=True, gamma=GAMMA, season=50),
    "upsampled": RateIN(rate=1 / 3),
    "knob": RateIN("knob", rate=5, flip=True),
    "backtest": RateIN("backtest"),
    "backtest-pooled": RateIN("backtest", pool=True, min_bt=3, windows=5, season=3000),
    "delta": RateIN("delta", rates=(4, 1, 0.4)),
    "hybrid": RateIN("delta", delta_max_k=3, pool=True, flip=True),
    "mix": RateIN("mix", min_bt=8),
    "released": RateIN.released(96, gamma=GAMMA),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_against_the_transcription(name):
    model, series = StandIn(lopsided), awkward_series()
    result = SETTINGS[name].forecast(model, series, 19)
    fans, weights, ratios = transcription.ratein(model, series, 19, SETTINGS[name])
    assert result.choice.ratios == pytest.approx(ratios, rel=1e-11)
    assert result.choice.weights == pytest.approx(weights, rel=1e-10)
    assert_allclose(result.quantiles, fans, rtol=0, atol=1e-10)
    assert not (np.diff(result.quantiles) < 0).any()


def test_batches_and_packs_change_nothing(monkeypatch):
    model, series = StandIn(lopsided), awkward_series()
    whole = RateIN.released(96).forecast(model, series, 19)
    monkeypatch.setattr(pasts, "PACK_POINTS", 400)
    monkeypatch.setattr(pasts, "PACK_SERIES", 3)
    pieces = RateIN.released(96, batch_tokens=150).forecast(model, series, 19)
    assert pieces.choice.ratios == pytest.approx(whole.choice.ratios, rel=1e-12)
    assert_allclose(pieces.quantiles, whole.quantiles, rtol=0, atol=1e-11)


@pytest.mark.parametrize(
    ("mode", "period", "rate"),
    [("backtest", 24, 1), ("backtest", 72, 3), ("delta", 18, 3 / 4), ("delta", 48, 2), ("mix", 96, 4)],
)
@pytest.mark.parametrize("pool", [False, True])
def test_the_rate_that_shows_the_model_its_season_wins(mode, period, rate, pool):
    # A multiple of the best rate would show the model whole periods too.
    ratein = RateIN(mode, rates=tuple({1 / 3, 1, rate, 5, 7}), pool=pool)
    series = np.stack([wave(500, period, 0.01, seed) for seed in range(3)])
    model = StandIn(repeats_a_season(24), lookback=64)
    past, future = series[:, :-48], series[:, -48:]
    result = ratein.forecast(model, past, 48)
    assert result.choice.weights == {rate: 1} and result.choice.backtested == 3
    assert abs(result.quantiles[..., 4] - future).mean() < 0.06
    assert ratein.oracle_ceiling(model, past, future).weights == {rate: 1}


def test_pooling_follows_the_large_series_and_the_geometric_mean_the_many():
    series = [1000 * wave(300, 48, 0.01), *(wave(300, 72, 0.01, seed) for seed in range(3))]
    model = StandIn(repeats_a_season(24))
    choices = [
        RateIN("backtest", rates=(1, 2, 3), pool=pool).choose(model, series, 24) for pool in (True, False)
    ]
    assert [choice.weights for choice in choices] == [{2: 1}, {3: 1}]


def test_the_selectors_by_hand():
    assert best_rate({1: 1, 2: 0.95, 3: 1.2}) == {1: 1}
    assert best_rate({1: 1, 2: 0.94, 3: 0.93}) == {3: 1}

    def mixed(*scores):
        return mixed_rates({rate: score**-0.05 for rate, score in enumerate(scores, 1)})

    assert mixed(1, 60, 39) == pytest.approx({2: 60 / 99, 3: 39 / 99})
    assert mixed(1, 2, 3, 4, 11) == pytest.approx({5: 0.55, 4: 0.2, 3: 0.15, 2: 0.1})
    assert mixed(*[1] * 60) == dict.fromkeys((1, 2, 3, 4), 0.25)


def test_a_rate_needs_two_thirds_of_the_series():
    def scored(long):
        series = [wave(100 if index < long else 30, 11, 0.1, index) for index in range(6)]
        return set(RateIN("mix", rates=(1, 24)).choose(StandIn(lopsided), series, 16).ratios)

    assert (scored(4), scored(3)) == ({1, 24}, {1})


def test_one_series_without_loss_does_not_decide_for_all():
    # Upsampled, this context no longer reaches its spike, and forecasts the zeros exactly.
    series = [np.r_[np.zeros(50), 1, np.zeros(40)], *(wave(300, 48, 0.01, seed) for seed in range(30))]
    ratein = RateIN("mix", rates=(1 / 2, 1, 2), windows=1)
    assert ratein.choose(StandIn(repeats_a_season(24)), series, 16).weights == {2: 1}


@pytest.mark.parametrize("name", ["backtest", "hybrid", "released"])
def test_nothing_at_or_after_an_origin_is_read(name):
    """Each call's rows are compared while the data changes from some step onwards."""
    horizon, length = 16, 230
    ratein = SETTINGS[name]

    def seen(change_from):
        table = np.stack([wave(length + horizon, 17, 0.3, seed) for seed in range(2)])
        table[0, change_from:] += 1e6
        table[:, 100] = np.nan
        model = StandIn(lopsided)
        choice = ratein.choose(model, table[:, :length], horizon)
        rows = [row for row, _ in model.rows]
        return rows, ratein.forecast(model, table[:, :length], horizon, choice).quantiles

    rows, fans = seen(length + horizon)
    assert len(rows) == 2 * ratein.windows * len(ratein.rates)
    assert_array_equal(seen(length)[1], fans)
    for window in range(1, ratein.windows + 1):
        # From a window's origin, a change reaches only the later windows of its own series. One step
        # earlier it reaches that window too, at every rate.
        for start, windows in (
            (length - window * horizon, window - 1),
            (length - window * horizon - 1, window),
        ):
            changed = [not np.array_equal(*pair) for pair in zip(rows, seen(start)[0], strict=True)]
            assert sum(changed) == windows * len(ratein.rates)


def test_a_gap_before_an_origin_is_not_filled_from_after_it():
    model = StandIn(lopsided)
    series = np.r_[wave(100, 17), np.full(3, np.nan), 1e6 + wave(16, 17)]
    RateIN.released(None, windows=1).choose(model, [series], 16)
    assert len(model.rows) == 14 and max(abs(row).max() for row, _ in model.rows) < 2


def test_an_earlier_choice_runs_no_backtest():
    model = StandIn(continues_a_line)
    result = RateIN("mix").forecast(model, [range(30)], 3, Choice({3: 3.0, 1: 1.0}))
    assert len(model.rows) == 2
    assert_allclose(result.quantiles[0, :, 4], [30.75, 31, 31.25])


def test_windows_series_and_rates_share_few_bounded_batches():
    model = StandIn(continues_a_line, lookback=64)
    lengths = np.random.default_rng(0).integers(8, 2000, 60)
    RateIN.released(None, batch_tokens=8192).choose(model, [np.arange(length) for length in lengths], 12)
    tokens = [rows * (length + steps) for rows, length, steps in model.shapes]
    assert len(model.rows) > 3000 and max(tokens) <= 8192 and len(tokens) < 2 * sum(tokens) / 8192

    model = StandIn(continues_a_line, lookback=256)
    RateIN("mix").choose(model, [np.arange(20000)], 24)
    assert model.shapes == [(22, 256, 24)]


def test_the_plan_runs_each_forecast_once_with_little_padding():
    contexts, futures, horizons = np.random.default_rng(0).integers(1, [1025, 900, 3000], (5000, 3)).T
    batches = list(plan_batches(contexts, futures, horizons, 16384))
    assert sorted(np.concatenate(batches)) == list(range(5000))
    padded = [len(batch) * (contexts[batch].max() + futures[batch].max()) for batch in batches]
    assert max(padded) <= 16384 and sum(padded) < 1.15 * (contexts + futures).sum()
    assert max(len(batch) * horizons[batch].max() for batch in batches) <= 16384


def test_the_work_stays_on_the_models_device():
    class OnMeta(torch.nn.Linear):
        """Its tensors have no values, so any read by the host raises."""

        config = SimpleNamespace(lookback=32)

        def forecast(self, x, n, w, lengths):
            assert x.is_meta and w.is_meta and lengths.is_meta
            return SimpleNamespace(quantiles=x.new_empty(len(x), n, 9))

    ratein = RateIN.released(96, gamma=GAMMA)
    runner = Runner.on_device(OnMeta(1, 1, device="meta"), ratein, np.r_[np.nan, np.arange(49)])
    origins = Origins(np.array([10, 50]), np.array([10, 40]), np.array([5, 6]))
    fans = list(runner.fans(origins, [ratein.route(rate) for rate in (1 / 2, 1, 3)], np.array(True)))
    assert [(each.quantiles.shape, each.quantiles.is_meta) for each in fans] == [((2, 6, 9), True)] * 3
