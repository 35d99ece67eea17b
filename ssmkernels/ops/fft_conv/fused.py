"""The fused long convolution: its buffers and its operator."""

from types import ModuleType

import torch

from ssmkernels.ops.fft_conv.arguments import recheck
from ssmkernels.ops.fft_conv.problem import Gradients, Problem
from ssmkernels.ops.fused import FusedOp, Outputs, no_checkpoints


def _allocate_outputs(problem: Problem, kernels: ModuleType, return_last_state: bool, train: bool) -> Outputs:
    return Outputs(torch.empty_like(problem.u), None, no_checkpoints(problem.u, train))


convolve = FusedOp("fft_conv", Problem, Gradients, recheck, _allocate_outputs).run
