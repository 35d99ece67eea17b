"""The fused selective scan: its buffers and its operator."""

from types import ModuleType

import torch

from ssmkernels.ops.fused import SPARE_CHECKPOINT_FLOATS, FusedOp, Outputs
from ssmkernels.ops.selective_scan.arguments import recheck
from ssmkernels.ops.selective_scan.problem import Gradients, Problem


def _allocate_outputs(problem: Problem, kernels: ModuleType, return_last_state: bool, train: bool) -> Outputs:
    u, A = problem.u, problem.A
    batch, _, length = u.shape
    out = torch.empty_like(problem.delta if problem.z is None else problem.z, dtype=u.dtype)
    last_state = A.new_empty(batch, *A.shape) if return_last_state else None
    checkpoints = None
    if train:
        # The first chunk starts from the initial state and gets no checkpoint, so short sequences need none.
        later_chunks = torch.sym_max(length - 1, 0) // kernels.CHECKPOINT_STEPS
        checkpoints = A.new_empty(batch * later_chunks * A.numel() + SPARE_CHECKPOINT_FLOATS)
    return Outputs(out, last_state, checkpoints)


scan = FusedOp("selective_scan_fn", Problem, Gradients, recheck, _allocate_outputs).run
