"""Exact shortcuts for the two shapes at which B = W_B u and C = W_C u are most of a Mamba layer's work.

Both need an `x_proj` that is plain and has no bias, and a call with no cache and no `seq_idx`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ssmkernels.ops.linear import linear
from ssmkernels.ops.mamba_inner.mixer import Mixer
from ssmkernels.ops.operators import is_traced
from ssmkernels.ops.selective_scan import selective_scan_fn

# Folding gains nothing until it saves about three times the multiply-adds that it costs.
_FOLD_RETURN = 3


def folding_pays(x: Tensor, state: int) -> bool:
    """For `x` of shape (batch, channels, length). A GPU is bound by launches here, and folding adds some."""
    batch, channels, length = x.shape
    if not (x.is_cpu and 2 * state > channels and length == 1):
        return False
    # A traced program has to serve every batch size.
    return is_traced(x) or batch * (2 * state - channels) >= _FOLD_RETURN * state * channels


def fold(mixer: Mixer, x_proj_weight: Tensor) -> Mixer:
    """At length 1 only ⟨B, C⟩ matters, and that is ⟨u, W_Bᵀ W_C u⟩ with the matrices multiplied first."""
    channels, state = mixer.A.shape
    W_low_rank, W_B, W_C = x_proj_weight.split([x_proj_weight.shape[0] - 2 * state, state, state])
    folded = W_B.T @ W_C

    def select(u: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return linear(u, W_low_rank), u.mT, linear(u, folded).mT

    # Any rates would do. These give A_log its gradient of zero.
    return mixer._replace(select=select, A=mixer.A[:, :1].expand(-1, channels))


def mix_one_channel(mixer: Mixer, x: Tensor, z: Tensor) -> Tensor:
    """`mix` for one channel, with no (batch, state, length) tensor.

    B and C are then u times fixed vectors b and c, so y = (u · scan(u², b, c) + D · u) · silu(z). All rows
    share b and c, and can be the channels of one scan.
    """
    batch, _, length = x.shape
    u = mixer.convolve(x)
    low_rank, b, c = mixer.select(u.new_ones(1, 1, 1))
    delta = mixer.widen(u.mT * low_rank).mT
    u = u.to(torch.promote_types(u.dtype, torch.float32))  # Its square can pass float16's range.
    sums = selective_scan_fn(
        u.square().transpose(0, 1),
        delta.transpose(0, 1),
        mixer.A.expand(batch, -1),
        b.to(u.dtype).expand(-1, -1, length),
        c.to(u.dtype).expand(-1, -1, length),
        delta_bias=None if mixer.delta_bias is None else mixer.delta_bias.expand(batch),
        delta_softplus=mixer.delta_softplus,
    ).transpose(0, 1)
    return (u * (sums if mixer.D is None else sums + mixer.D) * F.silu(z)).to(x.dtype)
