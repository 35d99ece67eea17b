"""S4D as it is usually written, and the rates that the benchmarks give it."""

from typing import NamedTuple

import torch
from torch import Tensor

from bench.cases import long_convolution
from bench.contest import require_memory

NAME = "usual S4D"
_MOST_BYTES = 10e9
# The rates of TimeSSM's training, without the smallest.
_RATES = (1, 1 / 2, 2, 1 / 4, 4, 1 / 3, 1 / 6, 1 / 8, 1 / 12, 1 / 16, 1 / 24, 1 / 32)
MOST_RATES = len(_RATES)


class Rates(NamedTuple):
    """Peers are told beforehand which rows share a rate. Ours has to find that out, or do without."""

    distinct: Tensor  # (rates,)
    index_of_row: Tensor | None  # (batch,), or None if there is one rate

    @classmethod
    def in_turn(cls, count: int, batch: int, device: torch.device) -> "Rates":
        distinct = torch.tensor(_RATES[:count], dtype=torch.float32, device=device)
        return cls(distinct, None if count == 1 else torch.arange(batch, device=device) % count)

    def as_argument(self) -> Tensor | float:
        return 1.0 if self.index_of_row is None else self.distinct[self.index_of_row]


def make_filter(A: Tensor, C: Tensor, step: Tensor, length: int) -> Tensor:
    """From the whole (channels, modes, length) tensor of powers."""
    z = step[:, None] * A
    powers = torch.exp(z[..., None] * torch.arange(length, device=A.device))
    return torch.einsum("cm,cml->cl", C * (torch.exp(z) - 1) / A, powers).real


def convolve(
    rates: Rates, u: Tensor, gate: Tensor, A: Tensor, C: Tensor, step: Tensor, skip: Tensor
) -> Tensor:
    """On (batch, channels, length), in float32, with a filter for each distinct rate."""
    length = u.shape[2]
    filters = torch.stack([make_filter(A, C, rate * step, length) for rate in rates.distinct])
    y = long_convolution.by_autograd(u, filters, 2 * length, rates.index_of_row)
    return long_convolution.gated(y + skip[:, None] * u, gate)


def require_room(length: int, channels: int, modes: int, filters: int, device: torch.device) -> None:
    """Autograd keeps each filter's powers, and its backward holds three more such tensors."""
    require_memory(8.0 * channels * modes * length * (filters + 3), device, _MOST_BYTES)
