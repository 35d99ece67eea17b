"""The routes between the data's steps and the model's tokens: decimation, upsampling and the knob."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Route:
    """The model runs at the knob `w`, on means of `block` steps or on `split` tokens for each step."""

    w: float = 1.0
    block: int = 1
    split: int = 1

    def context_tokens(self, points: np.ndarray, lookback: int) -> np.ndarray:
        """The length of the context that a past of `points` steps gives."""
        return np.minimum(points // self.block, lookback // self.split) * self.split

    def future_tokens(self, horizons: np.ndarray) -> np.ndarray:
        return -(-horizons // self.block) * self.split

    def contexts(self, values: Tensor, origins: Tensor, tokens: Tensor, width: int) -> Tensor:
        """(rows, width): row i ends with the `tokens[i]` tokens before `values[origins[i]]`, after NaNs.

        Every index is held inside the row's own past, so nothing at or after an origin is ever read.
        """
        columns = width // self.split
        first = (columns - tokens // self.split)[:, None]
        blocks_back = columns - torch.arange(columns, device=values.device).clamp(min=first)
        points = values.unfold(0, self.block, 1)[origins[:, None] - blocks_back * self.block].mean(-1)
        if self.split > 1:
            positions = _centred_positions(width, self.split, values.device)
            points = _interpolate(points[..., None], positions, first, first.new_tensor(columns - 1))[..., 0]
        return points.masked_fill(torch.arange(width, device=values.device) < first * self.split, torch.nan)

    def to_native(self, fans: Tensor, tokens: Tensor, horizon: int) -> Tensor:
        """(rows, horizon, levels) from the model's fans, of which row i asked for `tokens[i]` steps."""
        if self.block == 1:
            return fans[:, : horizon * self.split].unflatten(1, (horizon, self.split)).mean(2)
        last = tokens[:, None] - 1
        positions = _centred_positions(horizon, self.block, fans.device).clamp(min=0).minimum(last)
        return _interpolate(fans, positions, torch.zeros_like(last), last)


def fill_gaps(rows: Tensor) -> Tensor:
    """Interpolate each row's NaNs linearly, and hold it constant at the ends. A row of NaNs stays one."""
    width = rows.shape[1]
    steps = torch.arange(width, device=rows.device)
    missing = rows.isnan()
    before = torch.where(missing, -1, steps).cummax(1).values
    after = torch.where(missing, width, steps).flip(1).cummin(1).values.flip(1)
    before = torch.where(before < 0, after, before).clamp(max=width - 1)
    after = torch.where(after == width, before, after)
    share = (steps - before).to(rows.dtype) / (after - before).clamp(min=1)
    return torch.lerp(rows.gather(1, before), rows.gather(1, after), share)


def _centred_positions(count: int, factor: int, device: torch.device) -> Tensor:
    """Where `count` fine steps lie on a grid `factor` times coarser, whose points sit mid-block."""
    return (torch.arange(count, dtype=torch.float64, device=device) - (factor - 1) / 2) / factor


def _interpolate(knots: Tensor, positions: Tensor, first: Tensor, last: Tensor) -> Tensor:
    """Read (rows, knots, levels) between each row's knots `first` and `last`, extrapolating beyond them.

    A position on a knot reads that knot alone, so a NaN beside it does no harm.
    """
    left = torch.where(positions > last, last - 1, positions.floor().long()).maximum(first)
    right = torch.where(positions < first, first + 1, positions.ceil().long()).minimum(last)
    lower, upper = (knots.gather(1, side[..., None].expand(-1, -1, knots.shape[2])) for side in (left, right))
    return torch.lerp(lower, upper, (positions - left)[..., None])
