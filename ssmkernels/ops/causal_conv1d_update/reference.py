"""The convolution of new tokens in plain PyTorch."""

import torch
from torch import Tensor

from ssmkernels.ops import pools
from ssmkernels.ops.causal_conv1d import problem as sequences
from ssmkernels.ops.causal_conv1d.reference import convolve
from ssmkernels.ops.causal_conv1d_update.problem import Problem


def update(problem: Problem) -> Tensor:
    state, indices, counts = problem.conv_state, problem.conv_state_indices, problem.cache_seqlens
    pools.check_slots("conv_state_indices", indices, state.shape[0])
    x = problem.x if problem.x.ndim == 3 else problem.x[..., None]
    kept, length = state.shape[2], x.shape[2]

    def rotated(rows: Tensor, first: Tensor) -> Tensor:
        places = (first[:, None, None] + torch.arange(kept, device=x.device)) % kept
        return rows.gather(2, places.expand_as(rows))

    # A ring is the plain form, rotated: its oldest sample lies where the next token goes.
    oldest = counts.long() % kept if counts is not None and kept else None
    old = pools.read_rows(state, indices)
    if oldest is not None:
        old = rotated(old, oldest)
    history = old[..., kept - (problem.weight.shape[1] - 1) :]
    out, _ = convolve(sequences.Problem(x, problem.weight, problem.bias, history, None, problem.silu))
    new = torch.cat([old, x.to(state.dtype)], 2)[..., length:]
    pools.write_rows(state, indices, new if oldest is None else rotated(new, -(oldest + length)))
    return pools.blank_rows_without_slot(out if problem.x.ndim == 3 else out[..., 0], state, indices)
