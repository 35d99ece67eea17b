"""Decoding one token with a Mamba layer."""

from typing import Any

from torch import Tensor

from ssmkernels.nn.submodules import is_plain, project
from ssmkernels.ops.causal_conv1d_update import causal_conv1d_update
from ssmkernels.ops.linear import linear
from ssmkernels.ops.selective_state_update import selective_state_update


def decode(layer: Any, token: Tensor, conv_state: Tensor, ssm_state: Tensor) -> Tensor:
    """The output for `token`, both (batch, d_model). Advances the states in place and has no gradient.

    The layer's `conv1d` is plain. Its projections may be wrapped or hooked.
    """
    x, z = project(layer.in_proj, token).chunk(2, -1)
    u = causal_conv1d_update(x, conv_state, layer.conv1d.weight.squeeze(1), layer.conv1d.bias, "silu")
    low_rank, B, C = project(layer.x_proj, u).split([layer.dt_rank, layer.d_state, layer.d_state], -1)
    if is_plain(layer.dt_proj):
        delta, delta_bias = linear(low_rank, layer.dt_proj.weight), layer.dt_proj.bias
    else:
        delta, delta_bias = layer.dt_proj(low_rank), None
    y = selective_state_update(ssm_state, u, delta, layer.rates(), B, C, layer.D, z, delta_bias, True)
    return project(layer.out_proj, y)
