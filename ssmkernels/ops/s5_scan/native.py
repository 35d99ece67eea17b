"""The C++ back end of the S5 scan: packs the structs of csrc/cpu/s5_*."""

import ctypes
import functools

from torch import Tensor

from ssmkernels.backends.cpu import DTYPE_CODES, addresses, call
from ssmkernels.ops.fused import Outputs
from ssmkernels.ops.s5_scan.problem import Gradients, Problem, count_groups, count_scans, five_strides

CHECKPOINT_STEPS = 16  # kChunkSteps in csrc/cpu/s5_task.h


def forward(problem: Problem, outputs: Outputs) -> None:
    call("s5_scan_forward", *_problem(problem), *addresses(outputs))


def backward(
    problem: Problem, checkpoints: Tensor, d_out: Tensor, d_last_state: Tensor | None, gradients: Gradients
) -> None:
    dense = addresses((checkpoints, d_last_state, *gradients))
    call("s5_scan_backward", *_problem(problem), *_sequence(d_out), *dense)


def _problem(problem: Problem) -> tuple[int, ...]:
    x = problem.x
    shape, groups = x.shape, count_groups(x)
    directions, scans = _direction_table(tuple(problem.directions), groups)
    sizes = (shape[0], shape[1], groups, scans, shape[-2], problem.bilinear)
    return *sizes, ctypes.addressof(directions), *_sequence(x), *addresses(problem[1:6])


def _sequence(tensor: Tensor) -> tuple[int, ...]:
    return tensor.data_ptr(), DTYPE_CODES[tensor.dtype], *five_strides(tensor)


@functools.lru_cache(maxsize=64)
def _direction_table(directions: tuple[int, ...], groups: int) -> tuple[ctypes.Array[ctypes.c_uint8], int]:
    """Each group's direction bits, and the number of scans."""
    table = (ctypes.c_uint8 * groups)(*directions * (groups // len(directions)))
    return table, count_scans(groups, directions)
