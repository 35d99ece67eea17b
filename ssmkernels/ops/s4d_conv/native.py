"""The C++ back end of S4D's scan: packs the structs of csrc/cpu/s4d_*."""

from torch import Tensor

from ssmkernels.backends.cpu import addresses, call
from ssmkernels.ops.fused import Outputs
from ssmkernels.ops.s4d_conv.problem import Gradients, Problem
from ssmkernels.ops.strided_call import sequence_fields

CHECKPOINT_STEPS = 1024  # kCheckpointSteps in csrc/cpu/s4d_scan.h


def forward(problem: Problem, outputs: Outputs) -> None:
    call("s4d_conv_forward", *_problem(problem), *sequence_fields(outputs.out), *addresses(outputs[1:]))


def backward(
    problem: Problem, checkpoints: Tensor, d_out: Tensor, d_last_state: Tensor | None, gradients: Gradients
) -> None:
    d_u, d_A, d_C, d_step, d_skip, d_gate, d_initial_state = gradients
    strided = (*sequence_fields(d_out), *sequence_fields(d_u), *sequence_fields(d_gate))
    dense = addresses((checkpoints, d_last_state, d_A, d_C, d_step, d_skip, d_initial_state))
    call("s4d_conv_backward", *_problem(problem), *strided, *dense)


def _problem(problem: Problem) -> tuple[int, ...]:
    u, A, C, step, skip, gate, initial_state = problem
    batch, channels, length = u.shape
    system = (batch, channels, A.shape[1], length, step.ndim == 2, *addresses((A, C, step)))
    return *system, *sequence_fields(u), *sequence_fields(gate), *addresses((skip, initial_state))
