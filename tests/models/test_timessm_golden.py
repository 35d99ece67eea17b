"""TimeSSM against tensors from a transcription of the author's code, in float64 with random weights."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from ssmkernels.models import TimeSSM, TimeSSMConfig
from tests.models.helpers import relative_error, renamed

GOLDEN = load_file(Path(__file__).parents[1] / "data" / "timessm.safetensors")
CONFIG = TimeSSMConfig(24, 7, width=16, blocks=2, state=4, heads=4, head_width=24, dropout=0.1)
PARAMETERS = renamed(GOLDEN, "param.", {})


def assert_matches(dtype, device, output_tolerance, gradient_tolerance):
    def given(key):
        return GOLDEN[key].to(device, dtype)

    model = TimeSSM(CONFIG).to(device, dtype).eval()
    model.load_state_dict(PARAMETERS)
    layer = model.blocks[0].ssm
    results = {"mid.block0.y": layer(given("mid.block0.u"), given("w"))}
    layer.register_forward_pre_hook(lambda _, inputs: results.update({"mid.block0.u": inputs[0]}))
    model.final_norm.register_forward_hook(lambda _, __, output: results.update({"mid.hidden": output}))
    forecast = model.forecast(given("input"), 7, given("w"))
    results |= {
        "output": forecast.quantiles,
        "output_norm": forecast.normalized,
        "mid.median": forecast.scaling.median,
        "mid.scale": forecast.scaling.scale,
        "mid.context_norm": forecast.scaling.normalize(given("input")),
        "loss.pinball": forecast.loss(given("target")),
    }
    results["loss.pinball"].backward()

    assert len(results) == 9
    for key, result in results.items():
        assert result.shape == GOLDEN[key].shape, key
        assert relative_error(result, GOLDEN[key]) < output_tolerance, key
    for name, parameter in model.named_parameters():
        assert relative_error(parameter.grad, GOLDEN[f"grad.{name}"]) < gradient_tolerance, name


def test_outputs_and_every_gradient_in_float64():
    assert_matches(torch.float64, "cpu", 1e-12, 1e-10)


def test_outputs_and_every_gradient_in_float32(model_backend):
    assert_matches(torch.float32, model_backend.device, 2e-5, 1e-4)


def test_the_authors_unused_keys_are_ignored_and_no_others():
    unused = ["patching.value_embedding.weight", "decoder.output_norm.bias", "robust_scaler.is_robust"]
    unused += ["revin.mean", "revin.std", "decoder.revin.mean", "decoder.revin.std"]
    authors = PARAMETERS | dict.fromkeys(unused, torch.ones(3))
    model = TimeSSM(CONFIG).double()
    model.load_state_dict(authors)
    torch.testing.assert_close(dict(model.state_dict()), PARAMETERS, rtol=0, atol=0)
    assert len(authors) == len(PARAMETERS) + len(unused)
    torch.nn.ModuleDict({"model": model}).load_state_dict({f"model.{key}": t for key, t in authors.items()})
    with pytest.raises(RuntimeError, match=r"Unexpected key.*revin\.affine_weight"):
        model.load_state_dict(authors | {"revin.affine_weight": torch.ones(1)})
