"""S4D's fused chunked scan: its buffers and its operator."""

from types import ModuleType

import torch

from ssmkernels.ops.fused import SPARE_CHECKPOINT_FLOATS, FusedOp, Outputs
from ssmkernels.ops.s4d_conv.arguments import recheck
from ssmkernels.ops.s4d_conv.problem import Gradients, Problem


def _allocate_outputs(problem: Problem, kernels: ModuleType, return_last_state: bool, train: bool) -> Outputs:
    u, A = problem.u, problem.A
    batch, _, length = u.shape
    last_state = A.new_empty(batch, *A.shape) if return_last_state else None
    checkpoints = None
    if train:
        # The first stretch starts from the initial state, so short sequences need no checkpoint.
        later_stretches = torch.sym_max(length - 1, 0) // kernels.CHECKPOINT_STEPS
        checkpoints = A.new_empty(batch * later_stretches * A.numel() + SPARE_CHECKPOINT_FLOATS)
    return Outputs(torch.empty_like(u), last_state, checkpoints)


scan = FusedOp("s4d_conv", Problem, Gradients, recheck, _allocate_outputs).run
