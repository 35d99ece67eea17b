"""What lies between a Mamba layer's input and output projections, for `nn.Mamba` and `mamba_inner_fn`.

    u = convolve(x)
    low_rank, B, C = select(u)
    y = selective_scan(u, widen(low_rank), A, B, C, D, z)

The projections take and give (batch, length, features), and the kernels get transposed views of that.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ssmkernels.ops.mamba_inner.recomputation import Recomputation
from ssmkernels.ops.selective_scan import selective_scan_fn


class Mixer(NamedTuple):
    convolve: Callable[[Tensor], Tensor]  # with its activation, on (batch, channels, length)
    select: Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]  # gives B and C as the scan takes them
    widen: Callable[[Tensor], Tensor]
    A: Tensor
    D: Tensor | None
    delta_bias: Tensor | None
    delta_softplus: bool = True


def mix(mixer: Mixer, x: Tensor, z: Tensor, recompute: bool, **scan_options: Any) -> Any:
    """What `selective_scan_fn` returns, for `x` and `z` of shape (batch, channels, length).

    With `recompute`, the backward pass runs `convolve` and `widen` again rather than keep their results.
    """
    memory = Recomputation(x, enabled=recompute)
    u = memory.run(mixer.convolve, x)
    with memory.dropping_results():
        low_rank, B, C = mixer.select(u.mT)
    delta = memory.run(mixer.widen, low_rank).mT
    with memory.dropping_results():
        return selective_scan_fn(
            u, delta, mixer.A, B, C, mixer.D, z, mixer.delta_bias, mixer.delta_softplus, **scan_options
        )


def mix_one_channel(mixer: Mixer, x: Tensor, z: Tensor) -> Tensor:
    """`mix` for one channel, real A and a linear `select`, with no (batch, state, length) tensor.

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
