"""The S5 scan in plain PyTorch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ssmkernels.ops.modes import from_pairs, to_pairs, zero_order_hold
from ssmkernels.ops.operators import as_pairs
from ssmkernels.ops.s5_scan.problem import BACKWARD, FORWARD, Problem, count_groups, state_shape


def scan(problem: Problem) -> tuple[Tensor, Tensor]:
    """Every state and the last one, as real pairs."""
    batch, length, *_, state, _ = problem.x.shape
    groups = count_groups(problem.x)
    shape = state_shape(problem.x, problem.directions)
    scans = [
        (group, way == BACKWARD)
        for group in range(groups)
        for way in (FORWARD, BACKWARD)
        if way & problem.directions[group % len(problem.directions)]
    ]

    x = from_pairs(problem.x.to(problem.step.dtype)).reshape(batch, length, groups, state)
    delta = problem.step.reshape(groups, state)
    if problem.step_scale is not None:
        delta = problem.step_scale.reshape(batch, length, groups, 1) * delta
    decay, gain = _discretize(
        from_pairs(as_pairs(problem.Lambda)).reshape(groups, state), delta, problem.bilinear
    )
    if problem.initial_state is None:
        initial = x.new_zeros(batch, len(scans), state)
    else:
        initial = from_pairs(problem.initial_state).reshape(batch, len(scans), state)

    def in_scan_order(tensor: Tensor, sources: Sequence[int]) -> Tensor:
        """One slice of the third axis for each scan, with time reversed for those that run backward."""
        slices = tensor.split(1, dim=2)
        turned = [slices[i].flip(1) if back else slices[i] for i, back in zip(sources, backward, strict=True)]
        return torch.cat(turned, dim=2) if scans else tensor

    sources, backward = [group for group, _ in scans], [back for _, back in scans]
    decay, drive = in_scan_order(decay.expand_as(x), sources), in_scan_order(gain * x, sources)
    if problem.seq_idx is not None:
        ids = in_scan_order(problem.seq_idx[:, :, None, None], [0] * len(scans))
        decay = torch.where(ids == torch.cat([ids[:, :1], ids[:, :-1]], dim=1), decay, 0)

    states = [initial]
    for decay_t, drive_t in zip(decay.unbind(1), drive.unbind(1), strict=True):
        states.append(decay_t * states[-1] + drive_t)

    # An empty sequence still has to depend on its inputs, so that they get zero gradients.
    out = in_scan_order(torch.stack(states[1:], dim=1), range(len(scans))) if length else drive
    return (
        to_pairs(out).reshape(batch, length, *shape).to(problem.x.dtype),
        to_pairs(states[-1]).reshape(batch, *shape),
    )


def _discretize(Lambda: Tensor, delta: Tensor, bilinear: bool) -> tuple[Tensor, Tensor]:
    """The decay a and the gain b of h ← a·h + b·x."""
    if not bilinear:
        return zero_order_hold(Lambda, delta)
    z = delta * Lambda
    return (1 + z / 2) / (1 - z / 2), delta / (1 - z / 2)
