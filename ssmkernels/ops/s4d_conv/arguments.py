"""Checking the arguments of `s4d_conv` and bringing them to one form."""

import math
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ssmkernels.ops import operators, skip_and_gate
from ssmkernels.ops.checks import FLOATS, check_shape, check_tensor, check_traced_dtypes
from ssmkernels.ops.modes import check_complex
from ssmkernels.ops.operators import as_pairs, dense
from ssmkernels.ops.s4d_conv.problem import Problem
from ssmkernels.ops.s4d_kernel.arguments import checked_modes


def make_problem(
    u: Tensor,
    A: Tensor,
    C: Tensor,
    step: Tensor,
    skip: Tensor | None,
    gate: Tensor | None,
    initial_state: Tensor | None,
    step_for_each_row: bool = False,
) -> Problem:
    """Every conversion here is differentiable, and free for an argument that is already in form."""
    skip, gate = skip_and_gate.checked(u, skip, gate)
    (batch, channels, _), device, dtype = u.shape, u.device, skip_and_gate.working_dtype(u)
    A, C = checked_modes(A, C, channels, device, dtype)
    check_tensor("step", step, FLOATS, device)
    check_shape("step", step, (batch, channels) if step_for_each_row else (channels,))
    if initial_state is not None:
        check_complex("initial_state", initial_state, (batch, *A.shape), device)
        initial_state = dense(as_pairs(initial_state), dtype)
    return Problem(u, A, C, dense(step, dtype), skip, gate, initial_state)


def recheck(problem: Problem) -> Problem:
    """Check a problem that a traced program rebuilt from new inputs, and restore its form."""
    check_traced_dtypes(problem, any_precision=("u", "gate"))
    return make_problem(*problem, step_for_each_row=problem.step.ndim == 2)


def check_rate(rate: Tensor | float, batch: int, device: torch.device | None = None) -> None:
    """Check one rate, or one for each of `batch` rows, and the values too if they can be read at once."""
    if isinstance(rate, int | float | Real):
        values: list[Any] = [rate]
    else:
        check_tensor("rate", rate, FLOATS, device)
        check_shape("rate", rate, (), (batch,))
        values = rate.reshape(-1).tolist() if is_readable(rate) else []
    for value in values:
        if not 0 < value < math.inf:
            raise ValueError(f"rate has the value {value}; expected a positive, finite number")


def is_readable(tensor: Tensor) -> bool:
    """Whether Python can see a tensor's values without waiting for a device or breaking a trace."""
    return tensor.is_cpu and not operators.is_traced(tensor) and not operators.is_transformed()
