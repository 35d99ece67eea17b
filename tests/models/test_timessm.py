import copy
import math
import statistics

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ssmkernels
from ssmkernels.models import TimeSSM, TimeSSMConfig
from ssmkernels.models.recipes import configure
from ssmkernels.models.timessm import LEVELS
from ssmkernels.models.timessm_head import CrossAttention
from tests.models.helpers import assert_finite_gradients, relative_error

SMALL = {"lookback": 24, "horizon": 5, "width": 8, "blocks": 2, "state": 3, "heads": 2, "head_width": 12}
ABLATIONS = [{}, {"d_conv": 3}, {"selective_readout": True}, {"real": True}, {"quantile_use_context": False}]


def make_model(**settings):
    torch.manual_seed(0)
    return TimeSSM(TimeSSMConfig(**SMALL | settings)).eval()


def series(batch=3, length=24, dtype=torch.float32):
    noise = torch.randn(batch, length, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    return (torch.sin(torch.arange(length) / 2) + 0.3 * noise).to(dtype)


def assert_sound(quantiles):
    assert quantiles.isfinite().all()
    assert (quantiles[..., 1:] >= quantiles[..., :-1]).all()


@pytest.mark.parametrize(
    ("settings", "change"),
    [
        ({}, 0),
        ({"d_conv": 4}, 6 * 384 * 5),
        ({"selective_readout": True}, 6 * 384 * 385),
        ({"real": True}, -6 * 3 * 384 * 32),
        ({"quantile_use_context": False}, -4 * 192 * 193 - 2 * 192),
    ],
    ids=str,
)
def test_the_published_size(settings, change):
    config, _ = configure("timessm", "published", **settings)
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in TimeSSM(config).parameters()) == 2_525_385 + change


@pytest.mark.parametrize("settings", ABLATIONS, ids=str)
def test_every_parameter_trains_and_float32_agrees_with_float64(settings):
    def results(model, x):
        forecast = model.forecast(x[:, :24], 5, x.new_tensor([1, 0.25, 3]), torch.tensor([24, 7, 2]))
        forecast.loss(x[:, 24:]).backward()
        return [forecast.quantiles, *(parameter.grad for parameter in model.parameters())]

    model, x = make_model(**settings), series(length=29)
    exact = results(copy.deepcopy(model).double(), x.double())
    for actual, expected in zip(results(model, x), exact, strict=True):
        assert relative_error(actual, expected) < 1e-4


@pytest.mark.parametrize("length", [1, 2, 7, 24])
def test_scaling_against_pythons_statistics(length):
    x = series(length=length, dtype=torch.float64)
    x[1, 1:], x[2] = 0, 5
    scaling = make_model().forecast(x, 1).scaling
    for number, row in enumerate(x.tolist()):
        median = statistics.median_low(row)
        mad = 1.4826 * statistics.median_low(abs(value - median) for value in row)
        sd = statistics.stdev(row) if length > 1 else 0
        scale = (mad if mad > 0.01 * sd else 0.1 * sd) or 1e-3
        compressed = [math.asinh((value - median) / scale) for value in row]
        deviation = math.sqrt(statistics.pvariance(compressed) + 1e-5)
        margin = 10 * max(max(row) - min(row), scale)
        expected = [
            median,
            scale,
            statistics.mean(compressed),
            deviation,
            min(row) - margin,
            max(row) + margin,
        ]
        assert [statistic[number].item() for statistic in scaling] == pytest.approx(expected, abs=1e-12)
    torch.testing.assert_close(scaling.restore(scaling.normalize(x)), x)


@pytest.mark.parametrize(
    ("dtype", "amplitude", "offset"),
    [
        *((torch.float32, amplitude, 0) for amplitude in (1e-30, 1e-8, 1e20, 1e36)),
        *((torch.float64, amplitude, 0) for amplitude in (1e-200, 1e200)),
        (torch.float64, 1, 1e9),
        (torch.float64, 1e-8, 1),
    ],
)
def test_shifting_and_rescaling_a_series_does_the_same_to_its_forecast(dtype, amplitude, offset):
    model, x = make_model(), series(dtype=torch.float64)
    x[1, :20] = 0  # Its scale comes from the standard deviation.
    moved = model.forecast((amplitude * x + offset).to(dtype), 5).quantiles
    assert moved.dtype == dtype
    assert relative_error((moved.double() - offset) / amplitude, model.forecast(x, 5).quantiles) < 2e-5


@pytest.mark.parametrize("gain", [1, 1000], ids=["untrained", "wild"])
def test_quantiles_are_finite_ordered_and_clipped_on_awkward_series(gain):
    model, x = make_model(), series(batch=7, length=29)
    with torch.no_grad():
        model.get_parameter("decoder.decoder.unpatching.projection.weight").mul_(gain)
    x[0], x[1], x[2], x[3], x[4] = 5, 0, 0, 3e38 * x[3].sign(), 1e-44 * x[4]
    x[2, 20], x[1, 26], x[5, 3] = 50_000, 1e38, 1e30
    forecast = model.forecast(x[:, :24], 5)
    assert_sound(forecast.quantiles)
    assert_sound(forecast.normalized)
    assert -500_000 <= forecast.quantiles[2].min() <= forecast.quantiles[2].max() <= 550_000
    assert (forecast.quantiles[0] - 5).abs().max() < (1e-4 if gain == 1 else 0.011)
    (forecast.loss(x[:, 24:]) + forecast.quantiles[6].sum()).backward()
    assert_finite_gradients(model)


@pytest.mark.parametrize("settings", ABLATIONS, ids=str)
def test_series_of_different_lengths_share_a_batch_unchanged(settings):
    model, x = make_model(**settings).double(), series(batch=5, length=30, dtype=torch.float64)
    lengths, rates = [30, 24, 9, 2, 1], [1, 0.5, 2, 1, 4]
    x[0] *= 1e6
    for row, length, padding in zip(x, lengths, [0, 1e300, math.nan, math.inf, -7], strict=True):
        row[: 30 - length] = padding
    together = model.forecast(x, 5, x.new_tensor(rates), torch.tensor(lengths))
    for row, length, rate, actual in zip(x, lengths, rates, together.quantiles, strict=True):
        assert relative_error(actual, model.forecast(row[None, -length:], 5, rate).quantiles[0]) < 1e-12
    together.normalized.sum().backward()
    assert_finite_gradients(model)


def test_only_the_lookback_is_read_and_a_shorter_horizon_is_a_prefix():
    model, x = make_model(), series(length=40)
    x[:, :16] = math.nan
    long = model.forecast(x, 50).quantiles
    assert long.shape == (3, 50, len(LEVELS))
    torch.testing.assert_close(long[:, :1], model.forecast(x[:, 16:], 1).quantiles)


def test_a_later_call_leaves_an_earlier_forecast_alone():
    model, x = make_model(), series()
    first = model.forecast(x, 5)
    model.forecast(100 * x[:1], 5)
    torch.testing.assert_close(first.scaling.restore(first.normalized), first.quantiles)
    assert not list(model.buffers())


def test_forward_gives_each_variates_median():
    model, history = make_model(), torch.randn(2, 24, 3)
    expected = [model.forecast(column, 5).quantiles[..., LEVELS.index(0.5)] for column in history.unbind(2)]
    torch.testing.assert_close(model(history), torch.stack(expected, 2))


def test_an_empty_batch():
    forecast = make_model().forecast(torch.ones(0, 9), 5, lengths=torch.ones(0, dtype=torch.int64))
    assert forecast.quantiles.shape == (0, 5, 9)


def test_the_loss_leaves_out_missing_targets():
    model, x = make_model(), series(length=29)
    forecast, target, valid = model.forecast(x[:, :24], 5), x[:, 24:], torch.rand(3, 5) < 0.5
    error = (forecast.scaling.normalize(target)[..., None] - forecast.normalized)[valid]
    levels = torch.tensor(LEVELS)
    loss = forecast.loss(target.masked_fill(~valid, math.nan), valid)
    torch.testing.assert_close(loss, 2 * torch.maximum(levels * error, (levels - 1) * error).mean())
    assert forecast.loss(target, torch.zeros_like(valid)) == 0
    loss.backward()
    assert_finite_gradients(model)


@pytest.mark.parametrize("dropout", [0, 1e-5, 0.5])
def test_attention_is_torchs_and_drops_weights_at_its_rate(dropout):
    ours = CrossAttention(TimeSSMConfig(**SMALL, dropout=dropout))
    theirs = nn.MultiheadAttention(8, 2, dropout, batch_first=True)
    nn.init.normal_(theirs.in_proj_bias)
    ours.load_state_dict(theirs.state_dict())
    torch.manual_seed(0)
    copies = 2000 if dropout == 0.5 else 1
    future, context = (torch.randn(1, length, 8).expand(copies, -1, -1) for length in (2, 6))
    real = (torch.arange(6) >= 2).expand(copies, -1)
    actual, (expected, _) = ours(future, context, real), theirs(future, context, context, ~real)
    if copies == 1:
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    else:
        assert relative_error(actual.std(0), expected.std(0)) < 0.05
        assert ((actual - expected).mean(0).abs() < 5 * expected.std(0) * (2 / copies) ** 0.5).all()


def test_bfloat16_autocast_and_half_inputs(model_backend):
    model, x = make_model(blocks=1).to(model_backend.device), series(batch=2).to(model_backend.device)
    with ssmkernels.backend("reference"):
        expected = model.forecast(x.half().float(), 5).quantiles.cpu()
    with torch.autocast(x.device.type, torch.bfloat16):
        forecast = model.forecast(x.half(), 5)
        loss = forecast.loss(x[:, :5])
    loss.backward()
    assert forecast.quantiles.dtype == loss.dtype == torch.float32
    assert relative_error(forecast.quantiles, expected) < 0.03
    assert_sound(forecast.quantiles)
    assert_finite_gradients(model)


def test_compiles_whole_for_any_size():
    model = make_model(blocks=1, d_conv=2)
    compiled = torch.compile(model.forecast, fullgraph=True, dynamic=True, backend="aot_eager")

    for batch, length, n, stance in [(3, 20, 5, "default"), (4, 17, 7, "fail_on_recompile")]:
        arguments = series(batch, length), n, torch.rand(batch) + 0.5, torch.arange(batch) + 9
        with torch.no_grad(), torch.compiler.set_stance(stance):
            torch.testing.assert_close(compiled(*arguments), model.forecast(*arguments))


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({"x": [[1.0]]}, TypeError, "x is a list"),
        ({"x": torch.ones(3, 24, dtype=torch.int64)}, TypeError, "x has dtype torch.int64"),
        ({"x": torch.ones(24)}, ValueError, r"x has shape \(24,\)"),
        ({"x": torch.ones(3, 0)}, ValueError, r"x has shape \(3, 0\)"),
        ({"x": torch.ones(3, 24, device="meta")}, ValueError, "x is on meta"),
        ({"x": F.pad(torch.ones(1, 4), (1, 0), value=math.nan)}, ValueError, r"x\[0, -5\] is nan"),
        ({"x": torch.full((1, 4), math.inf), "lengths": torch.tensor([2])}, ValueError, r"x\[0, -1\] is inf"),
        ({"n": 0}, ValueError, "n is 0"),
        ({"n": 2.0}, TypeError, "n is a float"),
        *(({"w": w}, ValueError, f"w: rate has the value {w}") for w in (0, -1, math.inf, math.nan)),
        ({"w": torch.tensor([1.0, 0, 1])}, ValueError, "w: rate has the value 0"),
        ({"w": torch.ones(2)}, ValueError, r"w: rate has shape \(2,\)"),
        ({"w": 1e300}, ValueError, "w is 1e.300"),
        ({"w": "1"}, TypeError, "w: rate is a str"),
        ({"lengths": torch.ones(3)}, TypeError, "lengths has dtype"),
        ({"lengths": torch.tensor([1, 2])}, ValueError, r"lengths has shape \(2,\)"),
        ({"lengths": torch.tensor([1, 0, 2])}, ValueError, "lengths has the value 0"),
        ({"lengths": torch.tensor([1, 25, 2])}, ValueError, "lengths has the value 25; expected 1 to 24"),
    ],
)
def test_bad_input_is_named(arguments, error, cause):
    with pytest.raises(error, match=cause):
        make_model().forecast(**{"x": series(), "n": 5, **arguments})
