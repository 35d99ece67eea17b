"""The C++ back end of the long convolution: packs the structs of csrc/cpu/fft_*."""

import torch
from torch import Tensor

from ssmkernels.backends.cpu import addresses, call
from ssmkernels.ops.fft_conv.problem import Gradients, Problem
from ssmkernels.ops.fused import Outputs
from ssmkernels.ops.strided_call import sequence_fields


def forward(problem: Problem, outputs: Outputs) -> None:
    if problem.u.numel():
        _call("fft_conv_forward", _with_a_tap(problem), *sequence_fields(outputs.out))


def backward(
    problem: Problem, checkpoints: Tensor, d_out: Tensor, d_last_state: None, gradients: Gradients
) -> None:
    d_u, d_kernel, d_skip, d_gate = gradients
    if not problem.u.numel():
        d_kernel.zero_()
        if d_skip is not None:
            d_skip.zero_()
        return
    if not d_kernel.shape[-1]:
        problem = _with_a_tap(problem)
        d_kernel = torch.empty_like(problem.kernel)
    tensors = (
        *sequence_fields(d_out),
        *sequence_fields(d_u),
        *sequence_fields(d_kernel),
        *sequence_fields(d_gate),
    )
    _call("fft_conv_backward", problem, *tensors, *addresses([d_skip]))


def _with_a_tap(problem: Problem) -> Problem:
    """The kernels count the skip term as part of the first tap, so there must be one."""
    kernel = problem.kernel
    return problem if kernel.shape[-1] else problem._replace(kernel=kernel.new_zeros(*kernel.shape[:-1], 1))


def _call(name: str, problem: Problem, *fields: int) -> None:
    u, kernel, skip, gate, filter_of_row = problem
    sizes = (*u.shape, kernel.shape[0] if kernel.ndim == 3 else 1, kernel.shape[-1])
    tensors = (*sequence_fields(u), *sequence_fields(kernel), *sequence_fields(gate))
    call(name, *sizes, *tensors, *addresses([skip, filter_of_row]), *fields)
