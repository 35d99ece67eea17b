"""`causal_conv1d.cpp_functions`, which forks of upstream's `mamba_inner_fn` call without autograd."""

import torch
from torch import Tensor

from ssmkernels.ops.causal_conv1d import causal_conv1d_fn
from ssmkernels.ops.causal_conv1d_update import causal_conv1d_update


@torch.no_grad()
def causal_conv1d_fwd_function(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    final_states_out: Tensor | None,
    silu_activation: bool,
) -> Tensor:
    activation = "silu" if silu_activation else None
    if final_states_out is None:
        return causal_conv1d_fn(x, weight, bias, seq_idx, initial_states, activation=activation)
    return causal_conv1d_fn(x, weight, bias, seq_idx, initial_states, True, final_states_out, activation)[0]


def causal_conv1d_bwd_function(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dout: Tensor,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    dfinal_states: Tensor | None,
    dx: Tensor | None,
    return_dinitial_states: bool,
    silu_activation: bool,
) -> tuple[Tensor | None, ...]:
    """The gradients of `x`, written into `dx` if that is given, `weight`, `bias` and `initial_states`."""
    if return_dinitial_states and initial_states is None:
        initial_states = x.new_zeros(*x.shape[:2], weight.shape[1] - 1)
    x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
    if bias is not None:
        bias = bias.detach().requires_grad_()
    if initial_states is not None:
        initial_states = initial_states.detach().requires_grad_(bool(return_dinitial_states))
    with torch.enable_grad():
        activation = "silu" if silu_activation else None
        outputs = causal_conv1d_fn(x, weight, bias, seq_idx, initial_states, True, None, activation)
    incoming = [dout] if dfinal_states is None else [dout, dfinal_states]
    torch.autograd.backward(outputs[: len(incoming)], incoming)
    d_x, *others = [None if leaf is None else leaf.grad for leaf in (x, weight, bias, initial_states)]
    return d_x if dx is None or d_x is None else dx.copy_(d_x), *others


@torch.no_grad()
def causal_conv1d_update_function(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    silu_activation: bool,
    cache_seqlens: Tensor | None,
    conv_state_indices: Tensor | None,
) -> Tensor:
    activation = "silu" if silu_activation else None
    return causal_conv1d_update(x, conv_state, weight, bias, activation, cache_seqlens, conv_state_indices)
