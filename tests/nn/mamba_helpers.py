"""What the Mamba layer's tests share."""

import torch

from ssmkernels.nn import InferenceParams, Mamba
from tests.contract.running import random_gradient
from tests.contract.tolerance import float32_bound, relative_error


def make_layer(d_model=16, **options):
    """At the initial step sizes and rates the state is a thousandth of the output, and would go untested."""
    layer = Mamba(d_model, **{"layer_idx": 0, "dt_min": 0.2, "dt_max": 1.0} | options)
    with torch.no_grad():
        layer.A_log.normal_(-1, 1)
        layer.D.normal_()
        layer.x_proj.weight.mul_(4)
    return layer


def train_step(layer, x, call=None):
    """The output and every gradient."""
    leaves = {"x": x.detach().requires_grad_(), **dict(layer.named_parameters())}
    out = (layer if call is None else call)(leaves["x"])
    gradients = torch.autograd.grad(out, list(leaves.values()), random_gradient("out", out))
    return {"out": out.detach()} | {
        f"d_{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)
    }


def assert_agree(results, expected):
    assert results.keys() == expected.keys()
    for name in expected:
        assert relative_error(results[name], expected[name]) <= float32_bound(name), name


def in_pieces(layer, x, lengths, cache=None):
    cache, outputs = cache or InferenceParams(x.shape[1], len(x)), []
    for piece in x.split(lengths, 1):
        outputs.append(layer(piece, cache))
        cache.seqlen_offset += piece.shape[1]
    return torch.cat(outputs, 1)
