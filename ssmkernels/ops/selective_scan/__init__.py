"""Mamba's selective scan."""

from typing import Any

import torch
from torch import Tensor

from ssmkernels import backends
from ssmkernels.ops.selective_scan import fused, reference
from ssmkernels.ops.selective_scan.arguments import make_problem


def selective_scan_fn(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    *,
    initial_state: Tensor | None = None,
    seq_idx: Tensor | None = None,
    reverse: bool = False,
) -> Any:
    """Scan each channel with a step size, an input vector and an output vector for each token.

        Δ[t] = delta[t] + delta_bias, then softplus if asked
        h[t] = exp(Δ[t] · A) · h[t-1] + Δ[t] · u[t] · B[t]
        out[t] = (Σ C[t] · h[t] + D · u[t]) · silu(z[t])

    The sum runs over the state. With complex A it is twice the real part.

    Args:
        u, delta, z: (batch, channels, length).
        A: (channels, state), real or complex.
        B, C: each (batch, state, length), (batch, groups, state, length), or (channels, state) if constant in
            time. With complex A, a constant one is complex, and a varying one is real with twice the length:
            real and imaginary parts alternate.
        D, delta_bias: (channels,).
        delta_softplus: whether Δ passes through softplus.
        return_last_state: whether to return the state after the last step too.
        initial_state: (batch, channels, state), the state before the first step; complex if A is.
        seq_idx: integers (batch, length). The state restarts from zero wherever the value changes.
        reverse: whether to scan from the last token to the first.

    Returns:
        out, with the shape and dtype of `u`. Its axes lie in memory as those of `z` do, or else of `delta`.
        With `return_last_state`, the pair of out and the last state, which is complex if A is and has single
        precision unless `u` is float64.
    """
    problem = make_problem(
        u, delta, A, B, C, D, z, delta_bias, initial_state, seq_idx, bool(delta_softplus), bool(reverse)
    )
    backend = backends.choose("selective_scan_fn", u)
    if backend == "reference":
        out, last_state = reference.scan(problem)
    else:
        out, last_state = fused.scan(problem, backend, bool(return_last_state))
    if not return_last_state:
        return out
    return out, torch.view_as_complex(last_state) if A.is_complex() else last_state
