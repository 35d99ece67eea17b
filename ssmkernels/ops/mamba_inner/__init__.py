"""A Mamba layer after its input projection, as one function."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ssmkernels.ops.causal_conv1d import causal_conv1d_fn
from ssmkernels.ops.linear import linear
from ssmkernels.ops.mamba_inner.arguments import check_arguments
from ssmkernels.ops.mamba_inner.mixer import Mixer, mix


def mamba_inner_fn(
    xz: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    x_proj_weight: Tensor,
    delta_proj_weight: Tensor,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    A: Tensor,
    B: Tensor | None = None,
    C: Tensor | None = None,
    D: Tensor | None = None,
    delta_bias: Tensor | None = None,
    B_proj_bias: Tensor | None = None,
    C_proj_bias: Tensor | None = None,
    delta_softplus: bool = True,
    checkpoint_lvl: int = 1,
    b_rms_weight: Tensor | None = None,
    c_rms_weight: Tensor | None = None,
    dt_rms_weight: Tensor | None = None,
    b_c_dt_rms_eps: float = 1e-6,
    *,
    seq_idx: Tensor | None = None,
) -> Tensor:
    """Convolve, project, scan and project again.

        x, z = the halves of xz
        u = silu(causal_conv1d(x))
        low_rank, B, C = x_proj_weight · u
        out = out_proj_weight · selective_scan(u, delta_proj_weight · low_rank, A, B, C, D, z) + out_proj_bias

    Below, `width` is the state size, or twice that with complex A: real and imaginary parts then alternate.

    Args:
        xz: (batch, 2 · channels, length). Channels last in memory is the faster layout.
        conv1d_weight, conv1d_bias: (channels, 1, taps) and (channels,).
        x_proj_weight: (rank + 2 · width, channels), less `width` rows for each of B and C that is given.
        delta_proj_weight: (channels, rank).
        out_proj_weight, out_proj_bias: (features, channels) and (features,).
        A, B, C, D, delta_bias, delta_softplus, seq_idx: as for `selective_scan_fn`.
        B_proj_bias, C_proj_bias: (width,), added to a projected B or C.
        checkpoint_lvl: with 1, the backward pass recomputes u and delta rather than keep them. 0 keeps them.
        b_rms_weight, c_rms_weight: (state,), the weights of an RMS norm of B or C over the state.
        dt_rms_weight: (channels,), the weight of an RMS norm of delta over the channels, before its bias.
        b_c_dt_rms_eps: added to the mean square in those norms.

    Returns:
        (batch, length, features), in the dtype of `xz` or of autocast.
    """
    check_arguments(
        xz,
        conv1d_weight,
        x_proj_weight,
        delta_proj_weight,
        out_proj_weight,
        A,
        B,
        C,
        checkpoint_lvl,
        conv1d_bias=conv1d_bias,
        out_proj_bias=out_proj_bias,
        B_proj_bias=B_proj_bias,
        C_proj_bias=C_proj_bias,
        b_rms_weight=b_rms_weight,
        c_rms_weight=c_rms_weight,
        dt_rms_weight=dt_rms_weight,
    )
    rank, width = delta_proj_weight.shape[1], A.shape[1] * (2 if A.is_complex() else 1)

    def convolve(x: Tensor) -> Tensor:
        return causal_conv1d_fn(x, conv1d_weight.squeeze(1), conv1d_bias, seq_idx, activation="silu")

    def coefficients(given: Any, projected: Tensor, bias: Tensor | None, rms_weight: Tensor | None) -> Tensor:
        if given is None:
            given = _time_last(projected if bias is None else projected + bias, A.is_complex())
        if rms_weight is None:
            return given
        return _normalise(given, rms_weight, b_c_dt_rms_eps, -1 if given.ndim == 2 else -2)

    def select(u: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        sizes = [rank, width if B is None else 0, width if C is None else 0]
        low_rank, for_B, for_C = _project(u, x_proj_weight).split(sizes, -1)
        return (
            low_rank,
            coefficients(B, for_B, B_proj_bias, b_rms_weight),
            coefficients(C, for_C, C_proj_bias, c_rms_weight),
        )

    def widen(low_rank: Tensor) -> Tensor:
        delta = _project(low_rank, delta_proj_weight)
        return delta if dt_rms_weight is None else _normalise(delta, dt_rms_weight, b_c_dt_rms_eps, -1)

    mixer = Mixer(convolve, select, widen, A, D, delta_bias, delta_softplus)
    x, z = _halves(xz)
    y = mix(mixer, x, z, checkpoint_lvl == 1, seq_idx=seq_idx)
    return _project(y.mT, out_proj_weight, out_proj_bias)


def _halves(xz: Tensor) -> list[Tensor]:
    """Autograd joins the halves' gradients in the order of the axes that were split, so follow memory's."""
    channels = xz.shape[1] // 2
    if xz.stride(1) == 1:
        return [half.mT for half in xz.mT.split([channels, channels], 2)]
    return list(xz.split([channels, channels], 1))


def _project(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if x.is_meta or not torch.is_autocast_enabled(x.device.type):
        weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
    return linear(x, weight, bias)


def _time_last(projected: Tensor, is_complex: bool) -> Tensor:
    """(batch, length, width) as the scan takes a varying B or C."""
    if is_complex:
        return projected.unflatten(2, (projected.shape[2] // 2, 2)).transpose(1, 2).flatten(2)
    return projected.mT


def _normalise(x: Tensor, weight: Tensor, eps: float, dim: int) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    rows = F.rms_norm(x.movedim(dim, -1).to(wide), weight.shape, weight.to(wide), eps)
    return rows.movedim(-1, dim).to(x.dtype)
