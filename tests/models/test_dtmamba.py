import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from ssmkernels.models import DTMamba, DTMambaConfig
from tests.models.helpers import (
    assert_compiles_whole,
    assert_finite_gradients,
    assert_results_match,
    backward,
    relative_error,
    wave,
)

SMALL = {"first_width": 20, "second_width": 12, "state": 6, "dropout": 0.0}
VARIANTS = [
    {},
    {"state": 64},  # Enough for the layers to fold their projections.
    {"use_residual": False},
    {"use_channel_independence": False},
    {"use_second_block": False},
    {"use_twin": False},
    {"transpose_twin": True},
    {"transpose_twin": True, "use_channel_independence": False, "convolution_width": 3, "expand": 2},
]
PATHS = [{}, {"state": 64}, {"transpose_twin": True}]


def make_model(**settings):
    return DTMamba(DTMambaConfig(24, 6, 5, **{**SMALL, **settings}))


def plain_mamba(layer, x):
    """The block's equations, one step after another, on (rows, length, width)."""
    inner, state = layer.A_log.shape
    p, z = (x @ layer.in_proj.weight.T).chunk(2, -1)
    taps = layer.conv1d.weight
    u = F.silu(F.conv1d(F.pad(p.mT, (taps.shape[2] - 1, 0)), taps, layer.conv1d.bias, groups=inner)).mT
    low_rank, B, C = (u @ layer.x_proj.weight.T).tensor_split([-2 * state, -state], -1)
    delta = F.softplus(low_rank @ layer.dt_proj.weight.T + layer.dt_proj.bias)
    h, y = 0, []
    for t in range(x.shape[1]):
        step = delta[:, t, :, None]
        h = torch.exp(-step * layer.A_log.exp()) * h + step * B[:, t, None] * u[:, t, :, None]
        y.append((h * C[:, t, None]).sum(-1) + layer.D * u[:, t])
    return (torch.stack(y, 1) * F.silu(z)) @ layer.out_proj.weight.T


def plain_forecast(model, history):
    config = model.config
    mean = history.mean(1, keepdim=True).detach()
    deviation = (history.var(1, correction=0, keepdim=True) + 1e-5).sqrt().detach()
    x = (model.gain * (history - mean) / deviation + model.shift).mT
    if config.use_channel_independence:
        x = x.flatten(0, 1)[:, None]
    residuals = 0
    for number in range(2 if config.use_second_block else 1):
        block = model.blocks[number]
        embedded = block.embedding(x)
        if config.use_residual:
            residuals = residuals + block.residual(embedded)
        x = plain_mamba(block.mamba, embedded)
        if config.transpose_twin:
            x = x + plain_mamba(block.twin, embedded.mT).mT
        elif config.use_twin:
            x = x + plain_mamba(block.twin, embedded)
    y = model.projection(x + residuals).reshape(len(history), 5, 6).mT
    return deviation * (y - model.shift) / (model.gain + 1e-10) + mean


def assert_follows_its_equations(model, history, device):
    # Near their starting values, the scans add too little to the forecast for an error in them to show.
    for name, parameter in model.named_parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
        if name.endswith("dt_proj.bias"):
            parameter.data.normal_()

    def results(forecaster, history):
        forecast = forecaster(history)
        gradients = torch.autograd.grad(forecast.square().mean(), [history, *model.parameters()])
        return dict(zip(["out", "history", *model.state_dict()], [forecast, *gradients], strict=True))

    actual = results(model.to(device), history.to(device, copy=True).requires_grad_())
    model.to("cpu", torch.float64)
    assert_results_match(actual, results(partial(plain_forecast, model), history.double().requires_grad_()))


@pytest.mark.parametrize("settings", VARIANTS, ids=str)
def test_every_variant_follows_its_equations_and_uses_every_parameter(settings):
    assert_follows_its_equations(make_model(**settings), torch.randn(8, 24, 5), "cpu")


def test_the_variants_with_real_scans_do_so_on_every_back_end(model_backend):
    for settings in ({"use_channel_independence": False, "use_twin": False}, {"transpose_twin": True}):
        model = make_model(use_second_block=False, **settings)
        assert_follows_its_equations(model, torch.randn(2, 24, 5), model_backend.device)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, 1_225_198),
        ({"horizon": 720}, 1_305_694),
        ({"use_residual": False}, 1_225_198 - 257 * 128 - 129 * 128),
        ({"use_channel_independence": False}, 1_225_198),
        ({"use_second_block": False}, 14 + 97 * 256 + 257 * 256 + 2 * 402_688 + 257 * 96),
        ({"use_twin": False}, 1_225_198 - 402_688 - 150_144),
        ({"transpose_twin": True}, 1_225_198 - 402_688 - 150_144 + 2 * 778),
    ],
    ids=str,
)
def test_parameter_count(settings, expected):
    model = DTMamba(DTMambaConfig(**{"lookback": 96, "horizon": 96, "variates": 7, **settings}))
    assert sum(parameter.numel() for parameter in model.parameters()) == expected


def test_rates_and_early_taps_get_zero_gradients_at_length_1():
    model = make_model(convolution_width=3)
    _, auxiliary = backward(model, torch.randn(3, 24, 5))
    assert auxiliary == 0
    for layer in [layer for block in model.blocks for layer in (block.mamba, block.twin)]:
        taps = layer.conv1d.weight.grad
        assert not layer.A_log.grad.any() and not taps[..., :2].any() and taps[..., 2].all()


def test_twins_share_a_dropout_mask_that_spares_the_residual():
    block, inputs = make_model(dropout=0.5).blocks[0], {}
    for name in ("mamba", "twin", "residual"):
        hook = lambda _, arguments, name=name: inputs.update({name: arguments[0]})  # noqa: E731
        block.get_submodule(name).register_forward_pre_hook(hook)
    block(torch.randn(50, 1, 24))
    kept = inputs["mamba"] != 0
    assert 0.4 < kept.float().mean() < 0.6 and inputs["residual"].all()
    torch.testing.assert_close([inputs["mamba"], inputs["twin"]], [2 * kept * inputs["residual"]] * 2)


@pytest.mark.parametrize("settings", VARIANTS, ids=str)
def test_batch_companions_do_not_change_a_forecast(settings):
    model = make_model(**settings)
    companions = 1e6 * torch.randn(31, 24, 5)
    companions[3, 7, 2] = math.nan
    torch.testing.assert_close(model(torch.cat([wave(24), companions]))[:1], model(wave(24)))


@pytest.mark.parametrize("level", [5.0, 0.0])
@pytest.mark.parametrize(("epsilon", "drift"), [(1e-5, 1e-5**0.5), (0.0, 1e-15)])
def test_a_constant_forecasts_itself_to_within_the_root_of_epsilon(level, epsilon, drift):
    model = make_model(variance_epsilon=epsilon)
    forecast, _ = backward(model, torch.full((2, 24, 5), level))
    assert (forecast - level).abs().max() < drift
    assert_finite_gradients(model)


@pytest.mark.parametrize("factor", [1e-8, 1e8])
def test_without_epsilon_a_rescaled_wave_keeps_its_forecasts_shape(factor):
    model = make_model(variance_epsilon=0.0)
    forecast, _ = backward(model, factor * wave(24))
    torch.testing.assert_close(forecast / factor, model(wave(24)))
    assert_finite_gradients(model)


@pytest.mark.parametrize("settings", PATHS, ids=str)
@pytest.mark.parametrize("autocast", [True, False], ids=["autocast", "converted"])
def test_bfloat16_stays_close_to_float32(settings, autocast):
    model, history = make_model(**settings), torch.randn(8, 24, 5)
    expected = model(history)
    if not autocast:
        model, history = model.bfloat16(), history.bfloat16()
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        forecast = model(history)
    forecast.square().mean().backward()
    assert forecast.dtype == torch.float32
    assert relative_error(forecast, expected) < 4 * torch.finfo(torch.bfloat16).eps
    assert_finite_gradients(model)


def test_compiles_to_one_graph_with_the_same_gradients():
    assert_compiles_whole(make_model(state=64, transpose_twin=True), torch.randn(5, 24, 5))


@pytest.mark.filterwarnings("ignore:var_mean")
@pytest.mark.parametrize("settings", PATHS, ids=str)
def test_an_empty_batch_has_an_empty_forecast(settings):
    assert make_model(**settings)(torch.zeros(0, 24, 5)).shape == (0, 6, 5)


@pytest.mark.parametrize("shape", [(2, 23, 5), (2, 24, 1), (24, 5)])
def test_a_history_of_the_wrong_shape_is_refused(shape):
    with pytest.raises(ValueError, match=r"expected \(batch, 24, 5\)"):
        make_model()(torch.zeros(shape))


def test_a_history_of_the_wrong_dtype_is_refused():
    with pytest.raises(TypeError, match=r"^history has dtype torch.float64; expected torch.float32"):
        make_model()(torch.zeros(2, 24, 5, dtype=torch.float64))
