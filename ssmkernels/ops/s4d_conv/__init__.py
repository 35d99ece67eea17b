"""The whole map of an S4D layer."""

from typing import Any

import torch
from torch import Tensor

from ssmkernels import backends
from ssmkernels.ops.s4d_conv import reference, routes
from ssmkernels.ops.s4d_conv.arguments import check_rate, make_problem


def s4d_conv(
    u: Tensor,
    A: Tensor,
    C: Tensor,
    step: Tensor,
    *,
    rate: Tensor | float | None = None,
    skip: Tensor | None = None,
    gate: Tensor | None = None,
    initial_state: Tensor | None = None,
    return_last_state: bool = False,
) -> Any:
    """Run each channel through its own modes, held for a time Δ = rate · step at each sample.

        state[t] = exp(ΔA) · state[t-1] + (exp(ΔA) - 1) / A · u[t]
        out[t]   = (Re Σ C · state[t] + skip · u[t]) · silu(gate[t])

    From rest this is `fft_conv` with the filter of `s4d_kernel`. A length of 1 with a state is a single step.

    Args:
        u: (batch, channels, length).
        A, C: (channels, modes) complex, or real with a last axis of 2. B is folded into `C`.
        step: (channels,).
        rate: a positive number, or a tensor of shape () or (batch,).
        skip: (channels,).
        gate: (batch, channels, length).
        initial_state: (batch, channels, modes) complex, or real with a last axis of 2.
        return_last_state: whether to return the state after the last sample too.

    Returns:
        out, with the shape and dtype of `u` and its axes in the same order in memory. With
        `return_last_state`, the pair of out and the last state, which is complex if `A` is and has single
        precision unless `u` is float64.

    Example:
        A = torch.complex(-torch.rand(64, 32), torch.randn(64, 32))
        y = s4d_conv(torch.randn(8, 64, 1000), A, torch.randn_like(A), torch.full((64,), 0.01), rate=0.5)
    """
    problem = make_problem(u, A, C, step, skip, gate, initial_state)
    row_rates = None
    if rate is not None:
        check_rate(rate, u.shape[0], u.device)
        if not isinstance(rate, Tensor):
            problem = problem if rate == 1 else problem._replace(step=problem.step * rate)
        elif rate.ndim == 0:
            problem = problem._replace(step=problem.step * rate.to(problem.step.dtype))
        else:
            row_rates = rate.to(problem.step.dtype)
    backend = backends.choose("s4d_conv", u)
    if backend == "reference":
        out, last_state = reference.scan(routes.at_rate(problem, row_rates))
    else:
        out, last_state = routes.run(problem, row_rates, backend, bool(return_last_state))
    if not return_last_state:
        return out
    return out, torch.view_as_complex(last_state) if A.is_complex() else last_state
