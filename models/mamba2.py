"""The Mamba-2 block (Dao and Gu, 2024) on the selective scan, for DecompSSM's ablation.

Mamba-2's recurrence is Mamba's, with one rate, one step and one skip for each head of channels. Δ, B and C
come from the first projection, and a norm follows the gate. Parameters have the usual block's names.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssmkernels import causal_conv1d_fn, selective_scan_fn
from ssmkernels.nn.linear import Linear

HEAD_WIDTH = 64


class Mamba2(nn.Module):
    """Maps (batch, length, width) to the same shape. `HEAD_WIDTH` must divide expand · width."""

    def __init__(
        self, width: int, state: int, convolution_width: int, expand: int, steps: tuple[float, float]
    ) -> None:
        super().__init__()
        self.inner, self.state = expand * width, state
        heads, convolved = self.inner // HEAD_WIDTH, self.inner + 2 * state
        self.in_proj = Linear(width, self.inner + convolved + heads, bias=False)
        self.conv1d = nn.Conv1d(convolved, convolved, convolution_width, groups=convolved)
        step = torch.empty(heads).uniform_(*map(math.log, steps)).exp()
        self.dt_bias = nn.Parameter(step.expm1().log())
        self.A_log = nn.Parameter(torch.empty(heads).uniform_(1, 16).log())
        self.D = nn.Parameter(torch.ones(heads))
        self.norm = nn.RMSNorm(self.inner, eps=1e-5)
        self.out_proj = Linear(self.inner, width, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        inner, state = self.inner, self.state
        z, uBC, delta = self.in_proj(tokens).split([inner, inner + 2 * state, len(self.D)], dim=-1)
        uBC = causal_conv1d_fn(uBC.mT, self.conv1d.weight[:, 0], self.conv1d.bias, activation="silu").mT
        u, B, C = uBC.split([inner, state, state], dim=-1)
        delta = _for_each_channel(F.softplus(delta + self.dt_bias))
        A = _for_each_channel(-self.A_log.exp())[:, None].expand(-1, state)
        gated = selective_scan_fn(u.mT, delta.mT, A, B.mT, C.mT, _for_each_channel(self.D), z.mT).mT
        return self.out_proj(self.norm(gated.to(self.norm.weight.dtype)))


def _for_each_channel(of_heads: Tensor) -> Tensor:
    return of_heads[..., None].expand(*of_heads.shape, HEAD_WIDTH).flatten(-2)
