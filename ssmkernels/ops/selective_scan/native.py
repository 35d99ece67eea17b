"""The C++ back end of the selective scan: packs the structs of csrc/cpu/selective_problem.h."""

from torch import Tensor

from ssmkernels.backends.cpu import DTYPE_CODES, addresses, call
from ssmkernels.ops.fused import Outputs
from ssmkernels.ops.selective_scan.problem import (
    Gradients,
    Problem,
    count_groups,
    has_closed_form,
    is_complex,
    varies,
)

CHECKPOINT_STEPS = 32  # kChunkSteps


def forward(problem: Problem, outputs: Outputs) -> None:
    if not problem.u.shape[1]:
        return
    head = _problem(problem, outputs.last_state)
    call("selective_scan_forward", *head, *_sequence(outputs.out), *addresses(outputs[1:]))


def backward(
    problem: Problem, checkpoints: Tensor, d_out: Tensor, d_last_state: Tensor | None, gradients: Gradients
) -> None:
    if not problem.u.shape[1]:
        gradients.B.zero_()
        gradients.C.zero_()
        return
    dense = (
        checkpoints,
        d_last_state,
        gradients.A,
        gradients.D,
        gradients.delta_bias,
        gradients.initial_state,
    )
    head = _problem(problem, d_last_state)
    call("selective_scan_backward", *head, *_sequence(d_out), *_strided(gradients), *addresses(dense))


def _problem(problem: Problem, last_state: Tensor | None) -> tuple[int, ...]:
    sizes = (*problem.u.shape, problem.A.shape[1], count_groups(problem))
    flags = (is_complex(problem), problem.softplus, problem.reverse, has_closed_form(problem, last_state))
    dense = (problem.A, problem.D, problem.delta_bias, problem.initial_state, problem.seq_idx)
    return *sizes, *flags, *_strided(problem), *addresses(dense)


def _strided(of: Problem | Gradients) -> tuple[int, ...]:
    return (
        *_sequence(of.u),
        *_sequence(of.delta),
        *_sequence(of.z),
        *_coefficients(of.B),
        *_coefficients(of.C),
    )


def _sequence(tensor: Tensor | None) -> tuple[int, ...]:
    return (0,) * 5 if tensor is None else (tensor.data_ptr(), DTYPE_CODES[tensor.dtype], *tensor.stride())


def _coefficients(tensor: Tensor) -> tuple[int, ...]:
    strides = (*tensor.stride(), 0)  # A real tensor has no stride between parts.
    layout = (1, *strides[:5]) if varies(tensor) else (0, 0, strides[0], strides[1], 0, strides[2])
    return tensor.data_ptr(), DTYPE_CODES[tensor.dtype], *layout
