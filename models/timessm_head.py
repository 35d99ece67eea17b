"""TimeSSM's quantile head and its loss."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssmkernels.models.timessm_config import TimeSSMConfig
from ssmkernels.nn.dropout import Dropout
from ssmkernels.nn.linear import Linear, linear

LEVELS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
MEDIAN = LEVELS.index(0.5)


class QuantileHead(nn.Module):
    """From the future's tokens and the context's to the normalised fan, (batch, steps, levels)."""

    def __init__(self, config: TimeSSMConfig) -> None:
        super().__init__()
        width = config.width
        self.context_attn = CrossAttention(config) if config.quantile_use_context else None
        if config.quantile_use_context:
            self.context_norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(
            Linear(width, config.head_width),
            nn.GELU(),
            Dropout(config.dropout),
            Linear(config.head_width, width),
        )
        self.mlp_norm = nn.LayerNorm(width)
        self.unpatching = nn.ModuleDict({"projection": Linear(width, len(LEVELS))})

    def forward(self, future: Tensor, context: Tensor, real: Tensor | None = None) -> Tensor:
        if self.context_attn is not None:
            future = self.context_norm(future + self.context_attn(future, context, real))
        raw = self.unpatching["projection"](self.mlp_norm(future + self.mlp(future)))
        # Half precision would round neighbouring levels together.
        below, median, above = raw.to(torch.promote_types(raw.dtype, torch.float32)).split(
            [MEDIAN, 1, len(LEVELS) - MEDIAN - 1], -1
        )
        below, above = F.softplus(below).flip(-1).cumsum(-1).flip(-1), F.softplus(above).cumsum(-1)
        return torch.cat([median - below, median, median + above], -1)


class CrossAttention(nn.Module):
    """`nn.MultiheadAttention`'s map and parameters, for queries that read a context."""

    def __init__(self, config: TimeSSMConfig) -> None:
        super().__init__()
        width = config.width
        self.heads = config.heads
        self.in_proj_weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(3 * width, width)))
        self.in_proj_bias = nn.Parameter(torch.zeros(3 * width))
        self.out_proj = Linear(width, width)
        nn.init.zeros_(self.out_proj.bias)
        self.dropout = Dropout(config.dropout)

    def forward(self, future: Tensor, context: Tensor, real: Tensor | None = None) -> Tensor:
        """`real`, (batch, context), is false for the tokens that no query may read."""
        query, key, value = (
            linear(tokens, weight, bias).unflatten(2, (self.heads, -1)).transpose(1, 2)
            for tokens, weight, bias in zip(
                (future, context, context),
                self.in_proj_weight.chunk(3),
                self.in_proj_bias.chunk(3),
                strict=True,
            )
        )
        mask = None if real is None else real[:, None, None]
        dropout = self.dropout.p if self.training else 0.0
        if dropout and query.is_cpu:
            # torch's fused CPU attention has no dropout, and its fallback takes three times as long as this.
            scores = (query * query.shape[-1] ** -0.5) @ key.mT
            scores = scores if mask is None else scores.masked_fill_(~mask, -torch.inf)
            mixed = self.dropout(scores.softmax(-1)) @ value
        else:
            mixed = F.scaled_dot_product_attention(query, key, value, mask, dropout)
        return self.out_proj(mixed.transpose(1, 2).flatten(2))


def pinball(quantiles: Tensor, target: Tensor) -> Tensor:
    """2 · max(τe, (τ - 1)e) with e = target - quantile, averaged over the last axis of `quantiles`."""
    error = target[..., None] - quantiles
    # Built on the device, since a CUDA graph cannot copy from the host.
    levels = torch.linspace(LEVELS[0], LEVELS[-1], len(LEVELS), dtype=error.dtype, device=error.device)
    return (error.abs() + (2 * levels - 1) * error).mean(-1)
