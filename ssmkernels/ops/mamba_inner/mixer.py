"""What lies between a Mamba layer's input and output projections, for `nn.Mamba` and `mamba_inner_fn`.

    u = convolve(x)
    low_rank, B, C = select(u)
    y = selective_scan(u, widen(low_rank), A, B, C, D, z)

The projections take and give (batch, length, features), and the kernels get transposed views of that.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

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
