"""The C++ back end of `s4d_kernel`: packs the struct of csrc/cpu/s4d_kernel.cpp."""

from torch import Tensor

from ssmkernels.backends.cpu import addresses, call
from ssmkernels.ops.fused import Outputs
from ssmkernels.ops.s4d_kernel.problem import Gradients, Problem
from ssmkernels.ops.strided_call import sequence_fields


def forward(problem: Problem, outputs: Outputs) -> None:
    call("s4d_kernel_forward", *_problem(problem, outputs.out), 0, 0, 0)


def backward(
    problem: Problem, checkpoints: Tensor, d_out: Tensor, d_last_state: Tensor | None, gradients: Gradients
) -> None:
    call("s4d_kernel_backward", *_problem(problem, d_out), *addresses(gradients))


def _problem(problem: Problem, taps: Tensor) -> tuple[int, ...]:
    filters = taps.shape[0] if taps.ndim == 3 else 1
    sizes = (filters, *problem.A.shape[:2], problem.length)
    return *sizes, True, *addresses(problem[:3]), *sequence_fields(taps)
