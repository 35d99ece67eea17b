"""The fused short convolution: its buffers and its operator."""

from types import ModuleType
from typing import Any

import torch

from ssmkernels.ops.causal_conv1d.arguments import recheck
from ssmkernels.ops.causal_conv1d.problem import Gradients, Problem
from ssmkernels.ops.fused import FusedOp, Outputs


def _allocate_outputs(
    problem: Problem, kernels: ModuleType, return_final_states: bool, train: bool
) -> Outputs:
    x = problem.x
    final_states = None
    if return_final_states:
        (batch, channels, _), kept = x.shape, problem.weight.shape[1] - 1
        final_states = x.new_empty_strided((batch, channels, kept), (kept * channels, 1, channels))
    # The backward pass needs only the inputs, but would take None for checkpoints that are yet to be made.
    return Outputs(torch.empty_like(x), final_states, x.new_empty(0) if train else None)


def _allocate_gradients(problem: Problem) -> Gradients:
    tensors: Any = problem[: len(Gradients._fields)]
    return Gradients._make([None if tensor is None else torch.empty_like(tensor) for tensor in tensors])


convolve = FusedOp(
    "causal_conv1d_fn", Problem, Gradients, recheck, _allocate_outputs, _allocate_gradients
).run
