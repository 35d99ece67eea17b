"""Checking the arguments of `causal_conv1d_fn` and bringing them to one form."""

import torch
from torch import Tensor

from ssmkernels.ops.causal_conv1d.problem import Problem
from ssmkernels.ops.checks import FLOATS, INTEGERS, check_shape, check_tensor


def make_problem(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    initial_states: Tensor | None,
    seq_idx: Tensor | None,
    activation: str | None,
) -> Problem:
    """Every conversion here is differentiable, and free for an argument that is already in form."""
    check_tensor("x", x, FLOATS)
    if x.ndim != 3:
        raise ValueError(f"x has shape {tuple(x.shape)}; expected (batch, channels, length)")
    weight, bias = checked_filter(weight, bias, x)
    if initial_states is not None:
        check_states("initial_states", initial_states, x, weight)
        initial_states = _for_kernels(initial_states, x)
    if seq_idx is not None:
        check_tensor("seq_idx", seq_idx, INTEGERS, x.device)
        check_shape("seq_idx", seq_idx, (x.shape[0], x.shape[2]))
        seq_idx = (seq_idx.int() if seq_idx.itemsize < 4 else seq_idx).contiguous()
    return Problem(x, weight, bias, initial_states, seq_idx, is_silu(activation))


def recheck(problem: Problem) -> Problem:
    """Check a problem that a traced program rebuilt from new inputs, and restore its form."""
    for name, tensor in zip(Problem._fields, problem[:4], strict=False):
        # A gradient must have the dtype that the traced program gave its argument, so none is converted.
        if tensor is not None:
            check_tensor(name, tensor, FLOATS[:3])
    return make_problem(*problem[:5], "silu" if problem.silu else None)


def checked_filter(weight: Tensor, bias: Tensor | None, x: Tensor) -> tuple[Tensor, Tensor | None]:
    """The weight and bias for an `x` with channels on axis 1: contiguous, and float64 only if `x` is."""
    channels, device = x.shape[1], x.device
    check_tensor("weight", weight, FLOATS, device)
    if weight.ndim != 2 or weight.shape[0] != channels or weight.shape[1] == 0:
        raise ValueError(
            f"weight has shape {tuple(weight.shape)}; expected ({channels}, width) with a width of at least 1"
        )
    if bias is not None:
        check_tensor("bias", bias, FLOATS, device)
        check_shape("bias", bias, (channels,))
        bias = _for_kernels(bias, x).contiguous()
    return _for_kernels(weight, x).contiguous(), bias


def check_states(name: str, states: Tensor, x: Tensor, weight: Tensor) -> None:
    check_tensor(name, states, FLOATS, x.device)
    check_shape(name, states, (x.shape[0], x.shape[1], weight.shape[1] - 1))


def is_silu(activation: str | None) -> bool:
    if activation is not None and activation not in ("silu", "swish"):
        # The kind of error that causal-conv1d raises.
        raise NotImplementedError(f"activation is {activation!r}; expected None, 'silu' or 'swish'")
    return activation is not None


def _for_kernels(tensor: Tensor, x: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype == torch.float64 and x.dtype != torch.float64 else tensor
