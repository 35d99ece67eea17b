"""The selective scan in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ssmkernels.ops.selective_scan.problem import Problem, count_groups, is_complex, varies

# So many steps are discretised at once, which leaves the loop over time one operation for each.
_PIECE_STEPS = 32


def scan(problem: Problem) -> tuple[Tensor, Tensor]:
    """The output and the last state, the latter as real pairs if it is complex."""
    dtype = problem.A.dtype
    batch, channels, length = problem.u.shape
    groups = count_groups(problem)
    u, delta = problem.u.to(dtype), problem.delta.to(dtype)
    if problem.delta_bias is not None:
        delta = delta + problem.delta_bias[:, None]
    if problem.softplus:
        delta = F.softplus(delta)

    def numbers(tensor: Tensor) -> Tensor:
        return torch.complex(*tensor.to(dtype).unbind(-1)) if is_complex(problem) else tensor.to(dtype)

    def grouped(tensor: Tensor, dim: int) -> Tensor:
        return tensor.unflatten(dim, (groups, channels // groups))

    def in_scan_order(tensor: Tensor) -> Tensor:
        return tensor.flip(-1) if problem.reverse else tensor

    def coefficients(tensor: Tensor) -> Tensor:
        if varies(tensor):
            return numbers(tensor)[:, :, None]
        return grouped(numbers(tensor), 0)[None, ..., None].expand(-1, -1, -1, -1, length)

    # These broadcast to (batch, groups, channels of a group, state), and all but h get time as a last axis.
    A, B, C = grouped(numbers(problem.A), 0), coefficients(problem.B), coefficients(problem.C)
    steps, drives = grouped(delta, 1)[:, :, :, None], grouped(delta * u, 1)[:, :, :, None]
    h = (
        A.new_zeros(batch, *A.shape)
        if problem.initial_state is None
        else grouped(numbers(problem.initial_state), 1)
    )

    A = A[..., None]
    goes_on = torch.ones(batch, 1, 1, 1, length, dtype=torch.bool, device=u.device)
    if problem.seq_idx is not None:
        ids = in_scan_order(problem.seq_idx)[:, None, None, None]
        goes_on = ids == torch.cat([ids[..., :1], ids[..., :-1]], dim=-1)

    sums = []
    pieces = [in_scan_order(tensor).split(_PIECE_STEPS, -1) for tensor in (steps, drives, B, C)]
    for step, drive, B_piece, C_piece, keep in zip(*pieces, goes_on.split(_PIECE_STEPS, -1), strict=True):
        decay, inflow = torch.where(keep, torch.exp(step * A), 0), drive * B_piece
        states = []
        for decay_t, inflow_t in zip(decay.unbind(-1), inflow.unbind(-1), strict=True):
            h = torch.addcmul(inflow_t, decay_t, h)
            states.append(h)
        # An empty sequence still has to depend on its inputs, so that they get zero gradients.
        sums.append((C_piece * (torch.stack(states, -1) if states else decay * inflow)).sum(-2))
    y = in_scan_order(torch.cat(sums, -1))

    out = (2 * y.real if is_complex(problem) else y).flatten(1, 2)
    if problem.D is not None:
        out = out + problem.D[:, None] * u
    if problem.z is not None:
        out = out * F.silu(problem.z.to(dtype))
    h = h.flatten(1, 2)
    return out.to(problem.u.dtype), torch.stack([h.real, h.imag], -1) if is_complex(problem) else h
