"""S4D's filter in plain PyTorch."""

import torch
from torch import Tensor

from ssmkernels.ops.modes import from_pairs, zero_order_hold
from ssmkernels.ops.s4d_kernel.problem import Problem

# Taps for each inner block. A tap's power splits into its block's and its place's, so that no tensor has both
# an axis of modes and the whole length.
_BLOCK = 64


def generate(problem: Problem) -> Tensor:
    A, C, step = from_pairs(problem.A), from_pairs(problem.C), problem.step[..., None]
    weights = C * zero_order_hold(A, step)[1]
    rates = (step * A)[..., None, :]
    places = torch.arange(min(_BLOCK, problem.length), device=step.device)[:, None]
    starts = torch.arange(0, problem.length, _BLOCK, device=step.device)[:, None]
    blocks = (weights[..., None, :] * torch.exp(rates * starts)) @ torch.exp(rates * places).mT
    return blocks.real.flatten(-2)[..., : problem.length].contiguous()
