"""The fused short convolution: its buffers and its operator."""

from types import ModuleType

import torch

from ssmkernels.ops.causal_conv1d.arguments import recheck
from ssmkernels.ops.causal_conv1d.problem import Gradients, Problem
from ssmkernels.ops.fused import FusedOp, Outputs, no_checkpoints


def _allocate_outputs(
    problem: Problem, kernels: ModuleType, return_final_states: bool, train: bool
) -> Outputs:
    x = problem.x
    final_states = None
    if return_final_states:
        (batch, channels, _), kept = x.shape, problem.weight.shape[1] - 1
        final_states = x.new_empty_strided((batch, channels, kept), (kept * channels, 1, channels))
    return Outputs(torch.empty_like(x), final_states, no_checkpoints(x, train))


convolve = FusedOp("causal_conv1d_fn", Problem, Gradients, recheck, _allocate_outputs).run
