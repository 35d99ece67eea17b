"""The fused S5 scan: its buffers and its operator."""

import math
from types import ModuleType
from typing import Any

import torch

from ssmkernels.ops.fused import FusedOp, Outputs
from ssmkernels.ops.s5_scan.arguments import recheck
from ssmkernels.ops.s5_scan.problem import Gradients, Problem, state_shape


def _allocate_outputs(problem: Problem, kernels: ModuleType, return_last_state: bool, train: bool) -> Outputs:
    """All contiguous: `out` is (batch, length, [scans], state, 2), and the last state lacks the length."""
    x, step = problem.x, problem.step
    batch, length = x.shape[0], x.shape[1]
    shape = state_shape(x, problem.directions)
    last_state = step.new_empty(batch, *shape) if return_last_state else None
    checkpoints = None
    if train:
        every = kernels.CHECKPOINT_STEPS
        # Flat, because a chunk axis of size 1 would make torch.compile specialise on short lengths.
        checkpoints = step.new_empty(batch * ((length + every - 1) // every) * math.prod(shape))
    return Outputs(x.new_empty(batch, length, *shape), last_state, checkpoints)


def _allocate_gradients(problem: Problem) -> Gradients:
    dense: Any = problem[1 : len(Gradients._fields)]
    others: Any = [None if tensor is None else torch.empty_like(tensor) for tensor in dense]
    return Gradients(torch.empty_like(problem.x, memory_format=torch.contiguous_format), *others)


scan = FusedOp("s5_scan", Problem, Gradients, recheck, _allocate_outputs, _allocate_gradients).run
