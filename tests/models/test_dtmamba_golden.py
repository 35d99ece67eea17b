"""DTMamba against tensors from a separate reconstruction on mambapy, in float64 with random weights."""

from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from ssmkernels.models import DTMamba, DTMambaConfig
from tests.models.helpers import relative_error, renamed

GOLDEN = load_file(Path(__file__).parents[1] / "data" / "dtmamba.safetensors")

RENAMES = {
    r"^revin\.affine_weight": "gain",
    r"^revin\.affine_bias": "shift",
    r"\.embed\.": ".embedding.",
    r"\.res\.": ".residual.",
    r"\.mamba\.0\.": ".mamba.",
    r"\.mamba\.1\.": ".twin.",
    r"^proj": "projection",
}


def assert_matches(dtype, device, output_tolerance, gradient_tolerance):
    def given(key):
        return GOLDEN[key].to(device, dtype)

    config = DTMambaConfig(12, 5, 3, first_width=20, second_width=8, state=6, dropout=0.0)
    model = DTMamba(config).to(device, dtype)
    model.load_state_dict(renamed(GOLDEN, "param.", RENAMES))
    layer = model.blocks[0].mamba
    results = {"seq.output": layer(given("seq.input"))}
    layer.register_forward_hook(
        lambda _, inputs, output: results.update({"mid.mamba0.in": inputs[0], "mid.mamba0.out": output})
    )
    results["output"] = model(given("input"))
    results["loss.mse"] = F.mse_loss(results["output"], given("target"))
    results["loss.mse"].backward()

    assert len(results) == 5
    for key, result in results.items():
        assert result.shape == GOLDEN[key].shape, key
        assert relative_error(result, GOLDEN[key]) < output_tolerance, key
    gradients = renamed(GOLDEN, "grad.", RENAMES)
    for name, parameter in model.named_parameters():
        expected = gradients[name]
        assert not parameter.grad.cpu()[expected == 0].any(), name
        assert not expected.any() or relative_error(parameter.grad, expected) < gradient_tolerance, name


def test_outputs_and_every_gradient_in_float64():
    assert_matches(torch.float64, "cpu", 1e-12, 1e-10)


def test_outputs_and_every_gradient_in_float32(model_backend):
    assert_matches(torch.float32, model_backend.device, 2e-5, 1e-4)
