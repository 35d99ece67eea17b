"""Awkward series, bad settings, and a real TimeSSM."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from ssmkernels.forecasting.ratein import Choice, RateIN, fit_gamma
from ssmkernels.models import TimeSSM, TimeSSMConfig
from tests.forecasting.ratein import transcription
from tests.forecasting.ratein.stand_ins import StandIn, awkward_series, lopsided, repeats_a_season, wave

SMALL = RateIN.released(48, rates=(1 / 2, 1, 3), windows=2)


@pytest.fixture
def timessm():
    return TimeSSM(TimeSSMConfig(lookback=24, width=8, blocks=1, state=4, head_width=8, dropout=0.3))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_timessm_in_batches_equals_timessm_row_by_row(timessm, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    series = awkward_series()[1::3]
    result = SMALL.forecast(timessm.to(device), series, 6)
    assert all(part.training for part in timessm.modules())

    timessm.cpu().double().eval().requires_grad_(False)
    one_row = StandIn(
        lambda x, n, w: timessm.forecast(torch.tensor(x)[None], n, float(w)).quantiles[0].numpy(), 24
    )
    fans, weights, ratios = transcription.ratein(one_row, series, 6, SMALL)
    assert result.choice.ratios == pytest.approx(ratios, rel=1e-5)
    assert result.choice.weights == pytest.approx(weights, rel=2e-4)
    assert_allclose(result.quantiles, fans, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("scale", "offset"), [(1e-8, 0), (1e-100, 0), (1e30, 0), (1, 1e10)])
def test_shifting_and_scaling_do_the_same_to_the_forecast(timessm, scale, offset):
    series = awkward_series()
    plain = SMALL.forecast(timessm, series, 6)
    moved = SMALL.forecast(timessm, [scale * one + offset for one in series], 6)
    assert moved.choice.ratios == pytest.approx(plain.choice.ratios, rel=1e-5)
    assert_allclose((moved.quantiles - offset) / scale, plain.quantiles, rtol=1e-4, atol=1e-4)


def test_series_with_nothing_to_say_do_not_disturb_the_rest(timessm):
    series = [wave(90, 12, 0.2), wave(40, 7, 0.2)]
    alone = SMALL.forecast(timessm, series, 6)
    together = SMALL.forecast(timessm, [np.full(70, np.nan), [], np.full(50, 5.0), *series], 6)
    assert together.choice.backtested == 2
    assert together.choice.weights == pytest.approx(alone.choice.weights, rel=1e-4)
    assert_allclose(together.quantiles[3:], alone.quantiles, atol=1e-5)
    assert np.isnan(together.quantiles[:2]).all() and (together.quantiles[2] == 5).all()
    assert_allclose(sum(together.series_weights.values()), [0, 0, 1, 1, 1])


def test_short_series_fall_back_to_rate_1():
    model, short = StandIn(repeats_a_season(24)), wave(19, 5)
    ratein = RateIN("backtest", rates=(1, 3))
    result = ratein.forecast(model, [wave(300, 72), short], 24)
    assert result.choice.weights == {3: 1}
    assert {rate: list(share) for rate, share in result.series_weights.items()} == {1: [0, 1], 3: [1, 0]}
    assert_array_equal(result.quantiles[1:], RateIN().forecast(model, [short], 24).quantiles)
    for mode in ("backtest", "delta", "mix"):
        assert RateIN(mode).choose(model, [short], 24) == Choice({1: 1.0}, {}, 0)


def test_a_mix_renormalises_over_the_rates_that_have_a_context():
    series = [wave(60, 9), wave(30, 9), wave(22, 9)]
    result = RateIN("mix").forecast(StandIn(lopsided), series, 4, Choice({24: 0.25, 48: 0.75}))
    weights = {rate: list(share) for rate, share in result.series_weights.items()}
    assert weights == {24: [0.25, 1, 0], 48: [0.75, 0, 0], 1: [0, 0, 1]}


def test_every_container_gives_the_same_forecast_and_none_is_changed():
    table = np.array([[1, 2, np.nan, 4, 8], [3, 1, 4, 1, 5]])
    original = table.copy()
    expected = RateIN().forecast(StandIn(lopsided), table, 3).quantiles
    for series in (
        table.tolist(),
        iter(table.astype(np.float32)),
        table[:, ::-1].copy()[:, ::-1],
        torch.tensor(table, dtype=torch.bfloat16, requires_grad=True),
        [pd.Series([1, 2, None, 4, 8], dtype="Int64", index=range(5, 10)), torch.tensor([3, 1, 4, 1, 5])],
        np.ma.masked_equal(np.nan_to_num(table, nan=-9999).astype(int), -9999),
    ):
        assert_array_equal(RateIN().forecast(StandIn(lopsided), series, np.int64(3)).quantiles, expected)
    assert_array_equal(table, original)
    assert SMALL.forecast(StandIn(lopsided), [], 3).quantiles.shape == (0, 3, 9)
    assert np.isnan(SMALL.forecast(StandIn(lopsided), [[]], 3).quantiles).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mode": "oracle"}, "mode is 'oracle'; expected one of 'fixed', 'knob', 'backtest'"),
        ({"rate": 0}, "rate is 0; expected a number from 1e-6 to 1e6"),
        ({"mode": "knob", "rate": 1e30}, "rate is 1e+30; expected a number from"),
        ({"rate": float("nan")}, "rate is nan; expected a finite number"),
        ({"rate": 1.5}, "rate is 1.5; expected 1, 2, 3, ... or 1/2, 1/3"),
        ({"mode": "mix", "rate": 2}, "rate is 2; expected 1, since mode 'mix' chooses"),
        ({"mode": "mix", "rates": (2, 4)}, "expected 1 among them"),
        ({"mode": "mix", "rates": (1, 2, 2.0)}, "expected no rate twice"),
        ({"mode": "mix", "rates": (1, "2")}, "rates is (1, '2'); expected [a finite number, ...]"),
        ({"mode": "delta", "rates": (1, 2.5), "delta_max_k": 2}, "one of rates is 2.5"),
        ({"pool": True}, "mode 'fixed' runs no backtest"),
        ({"mode": "mix", "delta_max_k": 4}, "only mode 'delta' reads it"),
        ({"mode": "delta", "delta_max_k": 0}, "delta_max_k is 0; expected at least 1"),
        ({"mode": "delta", "season": 24}, "the frequency rule and mode 'delta' would both set the knob"),
        ({"season": "h"}, "season is 'h'; expected a finite number or None"),
        ({"season": 0}, "season is 0; expected a positive number"),
        ({"gamma": (1, 1)}, "expected 9 positive factors"),
        ({"gamma": (-1,) * 9}, "expected 9 positive factors"),
        ({"windows": 0}, "windows is 0; expected at least 1"),
        ({"flip": "no"}, "flip is 'no'; expected true or false"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        RateIN(**settings)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: SMALL.forecast(model, np.ones(9), 3), "A single series goes in a list"),
        (lambda model: SMALL.forecast(model, np.ones((2, 9, 1)), 3), "series[0] has shape (9, 1)"),
        (lambda model: SMALL.forecast(model, pd.DataFrame({"a": [1]}), 3), "series is a DataFrame"),
        (lambda model: SMALL.forecast(model, [[1], ["a"]], 3), "series[1] has dtype <U1"),
        (lambda model: SMALL.forecast(model, [[1]], 0), "horizon is 0"),
        (lambda model: SMALL.choose(model, [[1]], 2.5), "horizon is 2.5"),
        (lambda model: SMALL.forecast(model, [[1]], 3, Choice({2: -1})), "expected positive ones"),
        (lambda model: SMALL.forecast(model, [[1]], 3, Choice({2.5: 1})), "a chosen rate is 2.5"),
        (lambda model: SMALL.forecast(model, [[1]], 3, {2: 1}), "choice is a dict; expected a Choice"),
        (lambda _: SMALL.choose("runs/demo", [[1]], 3), "model is a str; expected a TimeSSM"),
        (lambda _: RateIN().forecast(torch.nn.Identity(), [[1]], 3), "load_checkpoint(folder).model"),
        (lambda _: fit_gamma(None, [[[1, 2]]], 1), "model is a NoneType"),
        (lambda model: SMALL.oracle_ceiling(model, [[1]], [[1], [2]]), "futures has 2 series"),
        (lambda model: fit_gamma(model, [[[1, 2, 3]]], 3), "no window to calibrate on"),
        (lambda model: fit_gamma(model, [[[1, 2]]], 1, seasons=[1, 2]), "seasons has 2 entries; expected 1"),
    ],
)
def test_bad_calls_are_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        call(StandIn(lopsided))


def test_settings_may_come_from_numpy():
    ours = RateIN("mix", rates=np.arange(1, 3), season=np.int64(24), gamma=list(np.ones(9, np.float32)))
    assert ours == RateIN("mix", rates=range(1, 3), season=24, gamma=(1,) * 9)
    assert [type(rate) for rate in ours.rates] == [int, int]


def test_the_guides_examples_run():
    guide = (Path(__file__).parents[3] / "docs/ratein.md").read_text()
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", guide, re.DOTALL)), names)
    assert names["result"].quantiles.shape == (2, 24, 9) and np.isfinite(names["result"].quantiles).all()
