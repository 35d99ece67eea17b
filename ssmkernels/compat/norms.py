"""`mamba_ssm.ops.triton.layer_norm` in plain PyTorch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssmkernels.ops.checks import FLOATS, check_shape, check_tensor


def layer_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
    return_dropout_mask: bool = False,
) -> Any:
    """Normalise `total = dropout(rowscale · x) + dropout(x1) + residual` over its last axis.

    Returns:
        The result in the dtype of `x`. A tuple continues with the result for `weight1` and `bias1` if those
        are given; with `prenorm`, `total`; and with `return_dropout_mask`, what each dropout kept, or None.
        `total` has the dtype of `residual`, or else float32 with `residual_in_fp32`, or else that of `x`.
    """
    check_tensor("x", x, FLOATS)
    like_x = {"residual": residual, "x1": x1}
    like_a_row = {"weight": weight, "bias": bias, "weight1": weight1, "bias1": bias1}
    for name, tensor in (like_x | like_a_row).items():
        if tensor is not None:
            check_tensor(name, tensor, FLOATS, x.device)
            check_shape(name, tensor, x.shape if name in like_x else x.shape[-1:])
    if not 0 <= dropout_p < 1:
        raise ValueError(f"dropout_p is {dropout_p}; expected at least 0 and less than 1")
    wide = torch.promote_types(x.dtype, torch.float32)

    total = x.to(wide)
    if rowscale is not None:
        total = total * rowscale.reshape(*x.shape[:-1], 1).to(wide)
    total, kept = _drop(total, dropout_p)
    kept1 = None
    if x1 is not None:
        x1, kept1 = _drop(x1.to(wide), dropout_p)
        total = total + x1
    if residual is not None:
        total = total + residual.to(wide)

    def normalise(scale: Tensor, shift: Tensor | None) -> Tensor:
        shift = None if shift is None else shift.to(wide)
        if not is_rms_norm:
            return F.layer_norm(total, scale.shape, scale.to(wide), shift, eps).to(x.dtype)
        scaled = F.rms_norm(total, scale.shape, scale.to(wide), eps)
        return (scaled if shift is None else scaled + shift).to(x.dtype)

    results: list[Tensor | None] = [normalise(weight, bias)]
    if weight1 is not None:
        results.append(normalise(weight1, bias1))
    if prenorm and residual is not None:
        results.append(total.to(residual.dtype))
    elif prenorm:
        results.append(total if residual_in_fp32 else total.to(x.dtype))
    if return_dropout_mask:
        results += [kept, kept1]
    return tuple(results) if len(results) > 1 else results[0]


def rms_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    return_dropout_mask: bool = False,
) -> Any:
    """`layer_norm_fn` without subtracting the mean."""
    tensors = x, weight, bias, residual, x1, weight1, bias1
    return layer_norm_fn(
        *tensors, eps, dropout_p, rowscale, prenorm, residual_in_fp32, True, return_dropout_mask
    )


def _drop(x: Tensor, probability: float) -> tuple[Tensor, Tensor | None]:
    return torch.native_dropout(x, probability, True) if probability else (x, None)


class RMSNorm(nn.Module):
    """`rms_norm_fn` with a learnt weight."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        dropout_p: float = 0.0,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.eps, self.drop = eps, nn.Dropout(dropout_p) if dropout_p else None
        self.weight = nn.Parameter(torch.ones(hidden_size, device=device, dtype=dtype))
        self.bias = None

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(
        self, x: Tensor, residual: Tensor | None = None, prenorm: bool = False, residual_in_fp32: bool = False
    ) -> Any:
        return rms_norm_fn(
            x,
            self.weight,
            self.bias,
            residual,
            eps=self.eps,
            dropout_p=self.drop.p if self.training and self.drop else 0.0,
            prenorm=prenorm,
            residual_in_fp32=residual_in_fp32,
        )
