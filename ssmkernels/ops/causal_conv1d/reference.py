"""The short convolution in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ssmkernels.ops.causal_conv1d.problem import Problem


def convolve(problem: Problem) -> tuple[Tensor, Tensor]:
    """The output and the final states."""
    x, ids = problem.x, problem.seq_idx
    dtype = torch.promote_types(x.dtype, torch.float32)
    weight = problem.weight.to(dtype)
    (batch, channels, length), width = x.shape, weight.shape[1]
    history = problem.initial_states
    if history is None:
        history = x.new_zeros(batch, channels, width - 1)
    samples = torch.cat([history.to(dtype), x.to(dtype)], 2)
    final_states = samples[..., length:]
    taps = [samples[..., k : k + length] for k in range(width)]

    if ids is not None and length:
        ids = ids[:, None]
        sample_ids = torch.cat([ids[..., :1].expand(-1, -1, width - 1), ids], 2)
        taps = [_only_of(ids, tap, sample_ids[..., k : k + length]) for k, tap in enumerate(taps)]
        final_states = _only_of(ids[..., -1:], final_states, sample_ids[..., length:])

    out = sum((weight[:, k, None] * taps[k] for k in range(1, width)), weight[:, :1] * taps[0])
    if problem.bias is not None:
        out = out + problem.bias.to(dtype)[:, None]
    if problem.silu:
        out = F.silu(out)
    if ids is not None and length:
        out = torch.where(ids >= 0, out, 0)
    final_states = final_states.mT.to(x.dtype, copy=True).contiguous().mT
    return torch.empty_like(x).copy_(out), final_states


def _only_of(ids: Tensor, samples: Tensor, sample_ids: Tensor) -> Tensor:
    return torch.where((sample_ids == ids) & (ids >= 0), samples, 0)
