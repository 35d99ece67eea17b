"""Checking the arguments of `s4d_kernel` and bringing them to one form."""

from numbers import Integral

import torch
from torch import Tensor

from ssmkernels.ops.checks import FLOATS, FLOATS_OR_COMPLEX, check_tensor, check_traced_dtypes
from ssmkernels.ops.modes import check_complex
from ssmkernels.ops.operators import as_pairs, dense
from ssmkernels.ops.s4d_kernel.problem import Problem
from ssmkernels.ops.skip_and_gate import working_dtype


def make_problem(A: Tensor, C: Tensor, step: Tensor, length: int) -> Problem:
    """Every conversion here is differentiable, and free for an argument that is already in form."""
    check_tensor("step", step, FLOATS)
    if step.ndim not in (1, 2):
        raise ValueError(f"step has shape {tuple(step.shape)}; expected (channels,) or (filters, channels)")
    if isinstance(length, bool) or not isinstance(length, int | torch.SymInt | Integral):
        raise TypeError(f"length is a {type(length).__name__}; expected an integer")
    if length < 0:
        raise ValueError(f"length is {length}; expected 0 or more")
    check_tensor("A", A, FLOATS_OR_COMPLEX)
    dtype = torch.promote_types(working_dtype(A), working_dtype(step))
    return Problem(*checked_modes(A, C, step.shape[-1], step.device, dtype), dense(step, dtype), length)


def recheck(problem: Problem) -> Problem:
    """Check a problem that a traced program rebuilt from new inputs, and restore its form."""
    check_traced_dtypes(problem)
    return make_problem(*problem)


def checked_modes(
    A: Tensor, C: Tensor, channels: int, device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Both as contiguous pairs of `dtype`."""
    check_tensor("A", A, FLOATS_OR_COMPLEX, device)
    pairs = as_pairs(A)
    if pairs.ndim != 3 or pairs.shape[0] != channels or pairs.shape[2] != 2:
        expected = f"complex ({channels}, modes) or real ({channels}, modes, 2)"
        raise ValueError(f"A has shape {tuple(A.shape)}; expected {expected}")
    check_complex("C", C, pairs.shape, device)
    return dense(pairs, dtype), dense(as_pairs(C), dtype)
