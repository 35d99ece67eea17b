"""What the tests of the models share."""

import math
import re

import torch


def wave(length):
    return torch.sin(2 * math.pi * torch.arange(length) / 24)[None, :, None].repeat(1, 1, 5)


def backward(model, history):
    forecast, auxiliary = model.forecast_with_auxiliary_loss(history)
    (forecast.square().mean() + auxiliary).backward()
    return forecast, auxiliary


def assert_finite_gradients(model):
    for name, parameter in model.named_parameters():
        assert parameter.grad is not None and parameter.grad.isfinite().all(), name


def assert_compiles_whole(model, history):
    def results(function):
        forecast, auxiliary = function(history)
        return forecast, torch.autograd.grad(forecast.square().mean() + auxiliary, list(model.parameters()))

    eager = model.forecast_with_auxiliary_loss
    torch.testing.assert_close(
        results(torch.compile(eager, fullgraph=True, backend="aot_eager")), results(eager)
    )


def relative_error(actual, expected):
    return (torch.linalg.vector_norm(actual.cpu() - expected) / torch.linalg.vector_norm(expected)).item()


def assert_results_match(actual, expected):
    """Within the accuracy that the ops guarantee in float32, and exactly where a result is zero."""
    assert actual.keys() == expected.keys()
    for name, truth in expected.items():
        assert (actual[name].cpu() - truth).norm() <= (2e-5 if name == "out" else 1e-4) * truth.norm(), name


def renamed(tensors, prefix, renames):
    """The tensors under `prefix`, with that removed and the patterns of `renames` replaced in order."""
    found = {}
    for key, tensor in tensors.items():
        if key.startswith(prefix):
            name = key.removeprefix(prefix)
            for pattern, replacement in renames.items():
                name = re.sub(pattern, replacement, name)
            found[name] = tensor
    return found
