"""TimeSSM's gated block and its S4D layer. Tensors are (batch, length, channels), whatever their strides."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssmkernels.models.timessm_config import TimeSSMConfig
from ssmkernels.nn.dropout import Dropout
from ssmkernels.nn.linear import Linear
from ssmkernels.nn.precision import PreciseModes
from ssmkernels.nn.submodules import is_plain, project_parts
from ssmkernels.ops.causal_conv1d import causal_conv1d_fn
from ssmkernels.ops.linear import cast_for_products
from ssmkernels.ops.s4d_conv import s4d_conv


class GatedBlock(nn.Module):
    """h + dropout(out_proj(S4D(silu(p)) · silu(z))), where p and z are the halves of in_proj(norm(h))."""

    def __init__(self, config: TimeSSMConfig) -> None:
        super().__init__()
        inner = config.expand * config.width
        self.norm = nn.LayerNorm(config.width)
        self.in_proj = Linear(config.width, 2 * inner)
        self.conv = nn.Conv1d(inner, inner, config.d_conv, groups=inner) if config.d_conv else None
        self.ssm = RateS4D(inner, config.state, config.steps, config.real)
        self.readout_gate = Linear(inner, inner) if config.selective_readout else None
        self.out_proj = Linear(inner, config.width)
        self.dropout = Dropout(config.dropout)

    def forward(self, hidden: Tensor, rate: Tensor | float = 1.0, real: Tensor | None = None) -> Tensor:
        """`real`, (batch, length), is false on the padding before a series, which then leaves no trace."""
        p, gate = self._project(self.norm(hidden))
        u = _without_padding(p, real)
        if self.conv is None:
            u = F.silu(u)
        else:
            u = causal_conv1d_fn(u.mT, self.conv.weight[:, 0], self.conv.bias, activation="silu").mT
            u = _without_padding(u, real)
        y = self.ssm(u, rate, gate)
        if self.readout_gate is not None:
            y = y * self.readout_gate(u).sigmoid()
        return hidden + self.dropout(self.out_proj(y))

    def _project(self, tokens: Tensor) -> Sequence[Tensor]:
        if tokens.is_cpu or not is_plain(self.in_proj):
            return project_parts(self.in_proj, tokens, [self.in_proj.out_features // 2] * 2)
        return project_time_last(self.in_proj, tokens)


class RateS4D(PreciseModes):
    """An S4D layer with the author's parameters, and no factor 2 on the real part of its output."""

    precise = ("log_dt", "log_a_re", "a_im")

    def __init__(self, channels: int, modes: int, steps: tuple[float, float], real: bool = False) -> None:
        super().__init__()
        index = torch.arange(float(modes)).repeat(channels, 1)

        def imaginary(start: Tensor) -> nn.Parameter | None:
            return None if real else nn.Parameter(start)

        self.log_a_re = nn.Parameter((index + 1 if real else torch.full_like(index, 0.5)).log())
        self.a_im = imaginary(math.pi * index)
        self.B_re = nn.Parameter(torch.ones_like(index))
        self.B_im = imaginary(torch.zeros_like(index))
        self.C_re = nn.Parameter(math.sqrt(0.5) * torch.randn_like(index))
        self.C_im = imaginary(math.sqrt(0.5) * torch.randn_like(index))
        self.log_dt = nn.Parameter(torch.empty(channels).uniform_(*map(math.log, steps)))
        self.D = nn.Parameter(torch.ones(channels))

    def forward(
        self,
        u: Tensor,
        rate: Tensor | float = 1.0,
        gate: Tensor | None = None,
        *,
        initial_state: Tensor | None = None,
        return_last_state: bool = False,
    ) -> Any:
        """S4D(u) · silu(gate). States are those of `s4d_conv`, as real pairs and without the factor B."""
        decay = -self.log_a_re.exp()
        if self.a_im is None or self.B_im is None or self.C_im is None:
            A, C = (F.pad(part[..., None], (0, 1)) for part in (decay, self.C_re * self.B_re))
        else:
            A = torch.stack([decay, self.a_im], -1)
            real = self.C_re * self.B_re - self.C_im * self.B_im
            C = torch.stack([real, self.C_re * self.B_im + self.C_im * self.B_re], -1)
        result = s4d_conv(
            u.mT,
            A,
            C,
            self.log_dt.exp(),
            rate=rate,
            skip=self.D,
            gate=None if gate is None else gate.mT,
            initial_state=initial_state,
            return_last_state=return_last_state,
        )
        return (result[0].mT, result[1]) if return_last_state else result.mT


def project_time_last(projection: nn.Linear, tokens: Tensor) -> list[Tensor]:
    """The halves of `projection(tokens)`, written with time last in memory, as a GPU's scan wants them.

    Batch and time stay adjacent, so the output projection and all gradients are single products with no copy.
    """
    columns = cast_for_products(tokens.flatten(0, 1).T)
    return [
        torch.addmm(bias[:, None], weight, columns).T.unflatten(0, tokens.shape[:2])
        for weight, bias in zip(projection.weight.chunk(2), projection.bias.chunk(2), strict=True)
    ]


def _without_padding(values: Tensor, real: Tensor | None) -> Tensor:
    # Padded tokens are finite, and a product keeps the layout of its first factor.
    return values if real is None else values * real[..., None]
