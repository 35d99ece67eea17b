"""The short causal convolution in front of Mamba's scan."""

from typing import Any

import torch
from torch import Tensor

from ssmkernels import backends
from ssmkernels.ops.causal_conv1d import fused, reference
from ssmkernels.ops.causal_conv1d.arguments import check_states, make_problem


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Any:
    """Convolve each channel with its own filter, whose last tap meets the current sample.

        out[t] = activation(bias + Σ weight[k] · x[t - (width - 1) + k])

    Args:
        x: (batch, channels, length).
        weight: (channels, width).
        bias: (channels,).
        seq_idx: integers (batch, length). A tap counts only if its sample has the id of the output's
            position. Negative ids are padding, where the output is zero.
        initial_states: (batch, channels, width - 1), the samples before the first, oldest first. They have
            the id of the first token.
        return_final_states: whether to return the last `width - 1` samples too. With `seq_idx`, those that
            would not count for the last token are zero.
        final_states_out: a tensor to write those into. It may be `initial_states`. It is returned too,
            unless they need a gradient: then the result is another tensor with the same values.
        activation: None, or "silu" or its other name "swish".

    Returns:
        out, with the shape and dtype of `x` and its axes in the same order in memory. With
        `return_final_states`, the pair of out and the final states, which are channel-last and have the dtype
        of `x` unless they go to `final_states_out`.
    """
    problem = make_problem(x, weight, bias, initial_states, seq_idx, activation)
    if return_final_states and final_states_out is not None:
        check_states("final_states_out", final_states_out, x, weight)
        if problem.initial_states is not None and torch.is_grad_enabled():
            # The backward pass needs them, and they may be about to be overwritten.
            problem = problem._replace(initial_states=problem.initial_states.clone())
    backend = backends.choose("causal_conv1d_fn", x)
    if backend == "reference":
        out, final_states = reference.convolve(problem)
    else:
        out, final_states = fused.convolve(problem, backend, bool(return_final_states))
    if not return_final_states:
        return out
    return out, final_states if final_states_out is None else _write(final_states, final_states_out)


def _write(final_states: Tensor, buffer: Tensor) -> Tensor:
    # The buffer gets no history, or using it again would tie each step's graph to the last.
    buffer.copy_(final_states.detach())
    return final_states.to(buffer.dtype) if final_states.requires_grad else buffer
