"""Decoding one token with a Mamba layer."""

from typing import Any

import torch
from torch import Tensor

from ssmkernels.nn.submodules import check_dtype, is_plain, project
from ssmkernels.ops.causal_conv1d_update import causal_conv1d_update
from ssmkernels.ops.linear import linear
from ssmkernels.ops.mamba_token import decode_token
from ssmkernels.ops.mamba_token.problem import Problem
from ssmkernels.ops.selective_state_update import selective_state_update

# The fused kernels multiply one row at a time. With more rows than this, matrix products are faster.
_MOST_FUSED_CPU_ROWS = 8


def decode(layer: Any, token: Tensor, conv_state: Tensor, ssm_state: Tensor, usual_rates: bool) -> Tensor:
    """The output for `token`, both (batch, 1, d_model). Advances the states in place and has no gradient.

    The layer's `conv1d` is plain. Its projections may be wrapped or hooked. `usual_rates` says that
    `layer.rates()` is -exp(A_log), which the fused kernels compute for themselves.
    """
    fusible = usual_rates and _suits_fused_kernels(token)
    problem = fused_problem(layer, token, conv_state, ssm_state) if fusible else None
    out = None if problem is None else decode_token(problem)
    return _composed(layer, token[:, 0], conv_state, ssm_state)[:, None] if out is None else out


def _suits_fused_kernels(token: Tensor) -> bool:
    rows = token.shape[0]
    if token.is_cpu:
        # Comparing a traced size with the limit would tie the program to one side of it.
        few = rows == 1 or (not torch.compiler.is_compiling() and rows <= _MOST_FUSED_CPU_ROWS)
        return few and not torch.is_autocast_enabled("cpu")
    return token.is_cuda and rows == 1 and not torch.is_autocast_enabled("cuda")


def fused_problem(layer: Any, token: Tensor, conv_state: Tensor, ssm_state: Tensor) -> Problem | None:
    """What the fused kernels take, or None if calling a projection would do anything else."""
    projections = in_proj, x_proj, dt_proj, out_proj = (
        layer.in_proj,
        layer.x_proj,
        layer.dt_proj,
        layer.out_proj,
    )
    if not all(map(is_plain, projections)):
        return None
    conv = layer.conv1d
    problem = Problem(
        conv_state, ssm_state, token, in_proj.weight, in_proj.bias, conv.weight, conv.bias, x_proj.weight,
        x_proj.bias, dt_proj.weight, dt_proj.bias, layer.A_log, layer.D, out_proj.weight, out_proj.bias,
    )  # fmt: skip
    return problem if problem.in_weight.dtype == token.dtype else None


def _composed(layer: Any, token: Tensor, conv_state: Tensor, ssm_state: Tensor) -> Tensor:
    check_dtype("hidden_states", token, layer.in_proj)
    x, z = project(layer.in_proj, token).chunk(2, -1)
    u = causal_conv1d_update(x, conv_state, layer.conv1d.weight.squeeze(1), layer.conv1d.bias, "silu")
    low_rank, B, C = project(layer.x_proj, u).split([layer.dt_rank, layer.d_state, layer.d_state], -1)
    if is_plain(layer.dt_proj):
        delta, delta_bias = linear(low_rank, layer.dt_proj.weight), layer.dt_proj.bias
    else:
        delta, delta_bias = layer.dt_proj(low_rank), None
    y = selective_state_update(ssm_state, u, delta, layer.rates(), B, C, layer.D, z, delta_bias, True)
    return project(layer.out_proj, y)
