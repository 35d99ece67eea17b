"""Our Mamba-2 block against transformers' plain PyTorch one, which works through chunked matrix products."""

import pytest
import torch

from ssmkernels.models.mamba2 import Mamba2
from tests.models.helpers import assert_results_match

modeling = pytest.importorskip("transformers.models.mamba2.modeling_mamba2")


def layer_results(layer, tokens, d_out):
    """The output and every gradient, by name."""
    tokens = tokens.detach().requires_grad_()
    out = layer(tokens)
    out.backward(d_out)
    return {"out": out, "tokens": tokens.grad, **{name: p.grad for name, p in layer.named_parameters()}}


def test_output_and_every_gradient_equal_transformers(model_backend):
    device = model_backend.device
    config = modeling.Mamba2Config(
        hidden_size=64,
        num_heads=2,
        head_dim=64,
        state_size=5,
        n_groups=1,
        conv_kernel=4,
        expand=2,
        chunk_size=4,
    )
    theirs, ours = modeling.Mamba2Mixer(config, layer_idx=0), Mamba2(64, 5, 4, 2, steps=(0.05, 0.5))
    for parameter in (ours.D, ours.norm.weight):
        parameter.data.normal_()
    theirs.load_state_dict(ours.state_dict())
    tokens, d_out = torch.randn(2, 2, 7, 64)

    actual = layer_results(ours.to(device), tokens.to(device), d_out.to(device))
    assert_results_match(actual, layer_results(theirs, tokens, d_out))
