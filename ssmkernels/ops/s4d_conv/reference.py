"""S4D's recurrence in plain PyTorch."""

import torch
from torch import Tensor

from ssmkernels.ops import skip_and_gate
from ssmkernels.ops.modes import from_pairs, to_pairs, zero_order_hold
from ssmkernels.ops.s4d_conv.problem import Problem


def scan(problem: Problem) -> tuple[Tensor, Tensor]:
    """The output, and the last state as real pairs."""
    u, C = problem.u, from_pairs(problem.C)
    decay, gain = zero_order_hold(from_pairs(problem.A), problem.step[..., None])
    state = C.new_zeros(u.shape[0], *C.shape)
    if problem.initial_state is not None:
        state = from_pairs(problem.initial_state)

    samples = u.to(problem.step.dtype)
    # An empty sequence still has to depend on its inputs, so that they get zero gradients.
    outputs = [samples[..., :0] * (C * gain).real.sum(-1, keepdim=True)]
    for sample in samples[..., None].unbind(2):
        state = decay * state + gain * sample
        outputs.append((C * state).real.sum(-1, keepdim=True))
    return skip_and_gate.apply(torch.cat(outputs, 2), u, problem.skip, problem.gate), to_pairs(state)
