"""The diagonal complex scan of S5, with a step size for each token."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ssmkernels import backends
from ssmkernels.ops.s5_scan import fused, reference
from ssmkernels.ops.s5_scan.arguments import make_problem


def s5_scan(
    x: Tensor,
    Lambda: Tensor,
    step: Tensor,
    step_scale: Tensor | float | None = None,
    *,
    direction: str | Sequence[str] = "forward",
    discretization: str = "zoh",
    initial_state: Tensor | None = None,
    return_last_state: bool = False,
    seq_idx: Tensor | None = None,
) -> Any:
    """Discretise a diagonal complex state-space model at every token, and scan it.

        Δ[t] = step_scale[t] · step,   z = Δ[t] · Λ,   h[t] = a · h[t-1] + b · x[t]

        "zoh":       a = exp(z)                  b = (a - 1) / Λ
        "bilinear":  a = (1 + z/2) / (1 - z/2)   b = Δ[t] / (1 - z/2)

    Groups are independent models that share a launch; brackets mark their optional axis.

    Args:
        x: the projected input, (batch, length, [groups], state, 2), real and imaginary parts last.
        Lambda: ([groups], state) complex, or real with a last axis of 2.
        step: ([groups], state).
        step_scale: a number, or a tensor of shape (), (batch,), (batch, length) or (batch, length, groups).
        direction: "forward", "backward" or "both", or a list with one of these for each group.
        discretization: "zoh" or "bilinear".
        initial_state: each scan's state before its first token, (batch, [scans], state) complex, or real
            with a last axis of 2.
        return_last_state: whether to return each scan's state after its last token too.
        seq_idx: integers (batch, length). The state restarts from zero wherever the value changes.

    Returns:
        h, of shape (batch, length, [scans], state, 2) in the dtype of `x`. The scans axis is there with
        groups or with "both". It lists the groups in order, one that runs both ways twice, forward first.
        With `return_last_state`, the pair of h and the last state, which is complex if `Lambda` is and
        has single precision unless `x` is float64.
    """
    problem = make_problem(x, Lambda, step, step_scale, direction, discretization, initial_state, seq_idx)
    backend = backends.choose("s5_scan", x)
    if backend == "reference":
        out, last_state = reference.scan(problem)
    else:
        out, last_state = fused.scan(problem, backend, bool(return_last_state))
    if not return_last_state:
        return out
    return out, torch.view_as_complex(last_state) if Lambda.is_complex() else last_state
