"""The selective scan in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ssmkernels.ops.selective_scan.problem import Problem, count_groups, is_complex, varies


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

    def coefficients(tensor: Tensor) -> Tensor:
        if varies(tensor):
            return numbers(tensor)[:, :, None]
        return grouped(numbers(tensor), 0)[None, ..., None].expand(-1, -1, -1, -1, length)

    # These broadcast to (batch, groups, channels of a group, state), and all but A and h have time last.
    A, B, C = grouped(numbers(problem.A), 0), coefficients(problem.B), coefficients(problem.C)
    steps, drives = grouped(delta, 1)[:, :, :, None], grouped(delta * u, 1)[:, :, :, None]
    h = (
        A.new_zeros(batch, *A.shape)
        if problem.initial_state is None
        else grouped(numbers(problem.initial_state), 1)
    )

    order = -1 if problem.reverse else 1
    tokens = list(zip(range(length), *[tensor.unbind(-1) for tensor in (steps, drives, B, C)], strict=True))
    sums: list[Tensor] = []
    for time, step, drive, B_t, C_t in tokens[::order]:
        if problem.seq_idx is not None and sums:
            goes_on = problem.seq_idx[:, time] == problem.seq_idx[:, time - order]
            h = torch.where(goes_on[:, None, None, None], h, 0)
        h = torch.exp(step * A) * h + drive * B_t
        sums.append((C_t * h).sum(-1))
    # An empty sequence still has to depend on its inputs, so that they get zero gradients.
    y = torch.stack(sums[::order], -1) if length else ((h * A)[..., None] * drives * B * C).sum(-2)

    out = (2 * y.real if is_complex(problem) else y).flatten(1, 2)
    if problem.D is not None:
        out = out + problem.D[:, None] * u
    if problem.z is not None:
        out = out * F.silu(problem.z.to(dtype))
    h = h.flatten(1, 2)
    return out.to(problem.u.dtype), torch.stack([h.real, h.imag], -1) if is_complex(problem) else h
