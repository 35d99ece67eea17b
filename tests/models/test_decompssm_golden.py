"""The `authors` preset against tensors from the authors' code, run in float64 with random weights."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from ssmkernels.models import DecompSSM
from ssmkernels.models.recipes import configure
from tests.models.helpers import relative_error, renamed

GOLDEN = load_file(Path(__file__).parents[1] / "data" / "decompssm.safetensors")

# From the authors' parameter names to ours, applied in order.
RENAMES = {
    r"^value_embedding": "embedding",
    r"^(\w+)_s5": r"branches.\1",
    r"position_embedding": "position",
    r"step_proj\.0": "step_predictor.first",
    r"step_proj\.1": "step_predictor.second",
    r"model\.seq": "s5.seq",
    r"freq_gate": "gate",
    r"^output_projection": "head",
    r"\.0\.": ".first.",
    r"\.1\.": ".norm.",
    r"\.4\.": ".second.",
    r"^global_context_proj": "context.projection",
    r"^channel_interaction_strength": "context.gate_logit",
    r"^channel_norm": "context.norm",
}


def golden_by_our_names(prefix):
    return {
        name: torch.view_as_complex(tensor) if name.endswith((".Lambda", ".C")) else tensor
        for name, tensor in renamed(GOLDEN, prefix, RENAMES).items()
    }


def golden_model(dtype, **settings):
    sizes = {"lookback": 12, "horizon": 5, "variates": 7, "width": 16, "state": 8}
    model = DecompSSM(configure("decompssm", "authors", dropout=0.0, **sizes, **settings)[0])
    weights = {
        name: tensor.to(dtype.to_complex() if tensor.is_complex() else dtype)
        for name, tensor in golden_by_our_names("param.").items()
        if name in model.state_dict()
    }
    model.load_state_dict(weights, assign=True)
    return model


@pytest.mark.parametrize(
    ("dtype", "output_tolerance", "gradient_tolerance"),
    [(torch.float64, 1e-12, 1e-10), (torch.float32, 2e-5, 1e-4)],
    ids=["float64", "float32"],
)
def test_output_loss_and_every_gradient(dtype, output_tolerance, gradient_tolerance):
    model = golden_model(dtype)
    history = GOLDEN["input"].to(dtype)
    forecast, auxiliary = model.forecast_with_auxiliary_loss(history)
    loss = F.mse_loss(forecast, GOLDEN["target"].to(dtype)) + auxiliary
    loss.backward()

    assert torch.equal(model(history), forecast)
    assert relative_error(forecast, GOLDEN["output"]) < output_tolerance
    assert relative_error(loss, GOLDEN["loss.total"]) < output_tolerance
    gradients = golden_by_our_names("grad.")
    for name, parameter in model.named_parameters():
        assert relative_error(parameter.grad, gradients[name]) < gradient_tolerance, name


@pytest.mark.parametrize(
    ("key", "reconstruction", "orthogonality"), [("loss.rec", 1, 0), ("loss.orth", 0, 1)]
)
def test_each_term_of_the_auxiliary_loss(key, reconstruction, orthogonality):
    model = golden_model(
        torch.float64,
        auxiliary_weight=1,
        reconstruction_weight=reconstruction,
        orthogonality_weight=orthogonality,
    )
    _, auxiliary = model.forecast_with_auxiliary_loss(GOLDEN["input"])
    assert relative_error(auxiliary, GOLDEN[key]) < 1e-12


def golden_head(components):
    """The forecast from three components, by the paper's equations and the golden weights."""
    weights = golden_by_our_names("param.")
    hidden = F.linear(torch.cat(components, -1), weights["head.first.weight"], weights["head.first.bias"])
    hidden = F.gelu(F.layer_norm(hidden, (16,), weights["head.norm.weight"], weights["head.norm.bias"]))
    forecast = F.linear(hidden, weights["head.second.weight"], weights["head.second.bias"]).mT
    variance, mean = torch.var_mean(GOLDEN["input"], dim=1, correction=0, keepdim=True)
    return forecast * (variance + 1e-5).sqrt() + mean


@pytest.mark.parametrize(
    ("switches", "components"),
    [
        ({"use_adl": False}, ["mid.trend.Z", "mid.seasonal.Z", "mid.residual.Z"]),
        ({"use_gcrm": False}, ["mid.trend.G", "mid.seasonal.G", "mid.residual.G"]),
        ({"use_gcrm": False, "use_gt_ssm": False}, ["mid.E"] * 3),
    ],
    ids=["without ADL", "without GCRM", "without GCRM and GT-SSM"],
)
def test_an_ablation_feeds_the_head_from_the_stage_before(switches, components):
    forecast = golden_model(torch.float64, **switches)(GOLDEN["input"])
    assert relative_error(forecast, golden_head([GOLDEN[key] for key in components])) < 1e-12
