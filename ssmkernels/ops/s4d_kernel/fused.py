"""The fused S4D filter: its buffers and its operator."""

from types import ModuleType

from ssmkernels.ops.fused import FusedOp, Outputs, no_checkpoints
from ssmkernels.ops.s4d_kernel.arguments import recheck
from ssmkernels.ops.s4d_kernel.problem import Gradients, Problem


def _allocate_outputs(problem: Problem, kernels: ModuleType, return_last_state: bool, train: bool) -> Outputs:
    step = problem.step
    return Outputs(step.new_empty(*step.shape, problem.length), None, no_checkpoints(step, train))


generate = FusedOp("s4d_kernel", Problem, Gradients, recheck, _allocate_outputs).run
