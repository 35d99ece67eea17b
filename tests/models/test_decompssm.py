import math
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from ssmkernels.models import DecompSSM, decompssm
from ssmkernels.models.recipes import configure
from tests.models.helpers import assert_compiles_whole, assert_finite_gradients, backward, wave

SMALL = {"lookback": 24, "horizon": 6, "variates": 5, "width": 16, "state": 8, "dropout": 0.0}
MAMBAS = [{"mixer": "mamba"}, {"mixer": "mamba2", "width": 32}]
VARIANTS = [
    {},
    {"use_adl": False},
    {"use_gcrm": False},
    {"use_gt_ssm": False},
    {"mixer": "attention"},
    *MAMBAS,
]


def make_model(preset="default", **settings):
    return DecompSSM(configure("decompssm", preset, **{**SMALL, **settings})[0])


def record_scans(monkeypatch):
    """The list that receives the step scale of every launch."""
    scales, scan = [], decompssm.s5_scan

    def recording(x, Lambda, step, step_scale, **options):
        scales.append(step_scale.detach())
        return scan(x, Lambda, step, step_scale, **options)

    monkeypatch.setattr(decompssm, "s5_scan", recording)
    return scales


@pytest.mark.parametrize(("variates", "expected"), [(21, 2_440_164), (321, 2_900_964)])
def test_authors_preset_has_the_parameter_count_of_their_code(variates, expected):
    model = DecompSSM(configure("decompssm", "authors", lookback=96, horizon=96, variates=variates)[0])
    assert sum(p.numel() * (1 + p.is_complex()) for p in model.parameters()) == expected


@pytest.mark.parametrize(("preset", "slowest_first"), [("default", True), ("authors", False)])
def test_order_of_the_branches_steps(preset, slowest_first):
    branches = make_model(preset).branches
    ordered = [branches.trend, branches.seasonal, branches.residual][:: 1 if slowest_first else -1]
    for branch, smallest in zip(ordered, (1e-4, 1e-3, 1e-2), strict=True):
        steps = branch.s5.seq.log_step.exp()
        assert smallest <= steps.min() and steps.max() <= 10 * smallest


@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "bfloat16"])
def test_default_step_varies_with_the_input(monkeypatch, autocast):
    scales = record_scans(monkeypatch)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        make_model()(torch.randn(32, 24, 5))
    (scale,) = scales  # One launch serves all three branches.
    assert scale.std(dim=0).min() > 1e-5


def test_authors_step_starts_constant(monkeypatch):
    scales = record_scans(monkeypatch)
    make_model("authors")(torch.randn(32, 24, 5))
    assert scales[0].std(dim=0).max() < 1e-7


def test_step_predictor_equals_its_two_layers_including_the_clips():
    predictor = make_model().branches.trend.step_predictor
    torch.nn.init.normal_(predictor.second.weight, std=5)
    tokens = torch.randn(64, 5, 16)
    logit = predictor.second(predictor.first(tokens))[..., 0]
    assert logit.min() < -5 and logit.max() > 5
    torch.testing.assert_close(predictor(tokens), (F.softplus(logit.clip(-5, 5)) + 0.01).clip(0.01, 2))


@pytest.mark.parametrize("settings", VARIANTS, ids=str)
def test_every_parameter_of_every_variant_is_trained(settings):
    model = make_model(**settings)
    forecast, auxiliary = backward(model, torch.randn(3, 24, 5))
    assert forecast.shape == (3, 6, 5)
    assert (auxiliary > 0) == model.config.use_adl
    assert_finite_gradients(model)


def test_attention_is_unmasked_self_attention_over_the_variates():
    branches = make_model(mixer="attention").branches
    embedded = torch.randn(3, 5, 16)
    branch = branches.seasonal
    projected = F.linear(branch.prepare(embedded), branch.attention.in_proj_weight)
    query, key, value = projected.unflatten(-1, (3, 8, 2)).permute(2, 0, 3, 1, 4)
    mixed = (query @ key.mT / math.sqrt(2)).softmax(-1) @ value
    expected = branch.finish(F.linear(mixed.transpose(1, 2).flatten(2), branch.attention.out_proj.weight))
    torch.testing.assert_close(branches(embedded)[1], expected)


@pytest.mark.parametrize("settings", MAMBAS, ids=str)
def test_a_mamba_mixer_scans_the_variates_in_its_branchs_directions(settings):
    branches = make_model(**settings).branches
    embedded = torch.randn(3, 5, branches.trend.position.shape[1])
    trend, seasonal, _ = branches(embedded)

    branch = branches.trend
    mixer = branch.get_submodule(settings["mixer"])
    assert mixer.reversed is None
    torch.testing.assert_close(trend, branch.finish(mixer.ordered(branch.prepare(embedded))))

    branch, last_first = branches.seasonal, [4, 3, 2, 1, 0]
    mixer, tokens = branch.get_submodule(settings["mixer"]), branch.prepare(embedded)
    both = torch.stack([mixer.ordered(tokens), mixer.reversed(tokens[:, last_first])[:, last_first]])
    torch.testing.assert_close(seasonal, branch.finish(both.mean(0)))
    assert not torch.equal(mixer.ordered.in_proj.weight, mixer.reversed.in_proj.weight)


def test_sizes_and_steps_of_the_mamba_mixers():
    block = make_model(mixer="mamba", state=64).branches.trend.mamba.ordered
    assert (block.A_log.shape, block.conv1d.weight.shape) == ((32, 64), (32, 1, 4))

    branches = make_model(mixer="mamba2", width=256, state=64).branches
    for branch, smallest in [(branches.trend, 1e-4), (branches.seasonal, 1e-3), (branches.residual, 1e-2)]:
        block = branch.mamba2.ordered
        assert (block.A_log.shape, block.conv1d.weight.shape) == ((8,), (640, 1, 4))
        steps = F.softplus(block.dt_bias)
        assert smallest <= steps.min() and steps.max() <= 10 * smallest


@pytest.mark.parametrize("level", [5.0, 0.1, 0.0])
def test_a_constant_forecasts_itself(level):
    model = make_model()
    forecast, _ = backward(model, torch.full((2, 24, 5), level))
    torch.testing.assert_close(forecast, torch.full((2, 6, 5), level), rtol=1e-6, atol=1e-15)
    assert_finite_gradients(model)


@pytest.mark.parametrize("factor", [1e-8, 1e8])
def test_a_rescaled_wave_keeps_its_forecasts_shape(factor):
    model = make_model()
    forecast, _ = backward(model, factor * wave(24))
    torch.testing.assert_close(forecast / factor, model(wave(24)))
    assert_finite_gradients(model)


@pytest.mark.parametrize("settings", VARIANTS, ids=str)
def test_batch_companions_do_not_change_a_forecast(settings):
    model = make_model(**settings).eval()
    companions = 1e6 * torch.randn(31, 24, 5)
    companions[3, 7, 2] = math.nan
    torch.testing.assert_close(model(torch.cat([wave(24), companions]))[:1], model(wave(24)))


@pytest.mark.parametrize("settings", [{}, *MAMBAS], ids=str)
def test_bfloat16_autocast_stays_close_to_float32(settings):
    model, history = make_model(**settings), torch.randn(4, 24, 5)
    with torch.autocast("cpu", torch.bfloat16):
        forecast, auxiliary = model.forecast_with_auxiliary_loss(history)
    (forecast.square().mean() + auxiliary).backward()
    assert forecast.dtype == auxiliary.dtype == torch.float32
    expected = model(history)
    assert (forecast - expected).norm() < 4 * torch.finfo(torch.bfloat16).eps * expected.norm()
    assert_finite_gradients(model)


@pytest.mark.parametrize("settings", [{}, MAMBAS[1]], ids=str)
def test_compiles_to_one_graph_with_the_same_gradients(settings):
    assert_compiles_whole(make_model(**settings), torch.randn(4, 24, 5))


@pytest.mark.parametrize("shape", [(2, 23, 5), (2, 24, 1), (24, 5)])
def test_a_history_of_the_wrong_shape_is_refused(shape):
    with pytest.raises(ValueError, match=r"expected \(batch, 24, 5\)"):
        make_model()(torch.zeros(shape))


def test_models_and_the_training_step_need_only_torch():
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['accelerate', 'pandas', 'safetensors', 'tqdm']))\n"
        "import ssmkernels.models.recipes, ssmkernels.forecasting.step"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
