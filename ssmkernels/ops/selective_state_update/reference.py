"""One step of the selective scan in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ssmkernels.ops import pools
from ssmkernels.ops.selective_state_update.problem import Problem


def update(problem: Problem) -> Tensor:
    state, indices = problem.state, problem.state_batch_indices
    pools.check_slots("state_batch_indices", indices, state.shape[0])
    dtype = torch.float64 if torch.float64 in (state.dtype, problem.x.dtype) else torch.float32
    x, step = problem.x.to(dtype), problem.dt.to(dtype)
    if problem.dt_bias is not None:
        step = step + problem.dt_bias.to(dtype)
    if problem.softplus:
        step = F.softplus(step)

    def for_each_channel(tensor: Tensor) -> Tensor:
        grouped = tensor.to(dtype) if tensor.ndim == 3 else tensor.to(dtype)[:, None]
        repeated = grouped[:, :, None].expand(-1, -1, x.shape[1] // grouped.shape[1], -1).flatten(1, 2)
        return repeated if x.ndim == 2 else repeated[:, :, None]

    h = torch.exp(step[..., None] * problem.A.to(dtype)) * pools.read_rows(state, indices).to(dtype)
    h = h + (step * x)[..., None] * for_each_channel(problem.B)
    out = (h * for_each_channel(problem.C)).sum(-1)
    if problem.D is not None:
        out = out + problem.D.to(dtype) * x
    if problem.z is not None:
        out = out * F.silu(problem.z.to(dtype))
    pools.write_rows(state, indices, h)
    return pools.blank_rows_without_slot(out, state, indices).to(problem.x.dtype)
