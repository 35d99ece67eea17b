"""Checking the arguments of `fft_conv` and bringing them to one form."""

from torch import Tensor

from ssmkernels.ops import skip_and_gate
from ssmkernels.ops.checks import FLOATS, check_tensor, check_traced_dtypes
from ssmkernels.ops.fft_conv.problem import Problem
from ssmkernels.ops.operators import dense


def make_problem(u: Tensor, kernel: Tensor, skip: Tensor | None, gate: Tensor | None) -> Problem:
    """Every conversion here is differentiable, and free for an argument that is already in form."""
    skip, gate = skip_and_gate.checked(u, skip, gate)
    check_tensor("kernel", kernel, FLOATS, u.device)
    if kernel.ndim != 2 or kernel.shape[0] != u.shape[1]:
        raise ValueError(f"kernel has shape {tuple(kernel.shape)}; expected ({u.shape[1]}, taps)")
    return Problem(u, dense(kernel, skip_and_gate.working_dtype(u)), skip, gate, None)


def recheck(problem: Problem) -> Problem:
    """Check a problem that a traced program rebuilt from new inputs, and restore its form."""
    check_traced_dtypes(problem, any_precision=("u", "gate"))
    return make_problem(*problem[:4])
