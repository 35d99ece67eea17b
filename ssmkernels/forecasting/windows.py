"""Look-back windows with their targets, as views of series that stay on the device."""

import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Batch(NamedTuple):
    history: Tensor  # (batch, lookback, variates)
    target: Tensor  # (batch, horizon, variates)
    valid: Tensor  # Like `target`: true where the value was observed.


class Panel:
    """Several series laid end to end. Each is (length, variates), with NaN for a missing value."""

    def __init__(self, series: Sequence[Tensor]) -> None:
        self.lengths = [len(one) for one in series]
        self.values = torch.cat([_fill_forward(one) for one in series])
        self.valid = torch.cat([~one.isnan() for one in series])


class Windows:
    """Every window, at stride 1, whose target lies in `spans`, a range of rows for each series of `panel`.

    A history may reach back before its span, but never into another series.
    """

    def __init__(self, panel: Panel, spans: Sequence[range], lookback: int, horizon: int) -> None:
        self._panel, self.lookback, self.horizon = panel, lookback, horizon
        self.device = panel.values.device
        offsets = itertools.accumulate(panel.lengths[:-1], initial=0)
        starts = []
        for number, (offset, length, span) in enumerate(zip(offsets, panel.lengths, spans, strict=True)):
            first, last = max(span.start - lookback, 0), min(span.stop, length) - lookback - horizon
            if last < first:
                raise ValueError(
                    f"series {number} has {length} rows and no window with its target in {span}; "
                    f"a window needs {lookback} rows of history and {horizon} of target"
                )
            starts.append(torch.arange(offset + first, offset + last + 1))
        self._starts = torch.cat(starts).to(self.device)
        self._values = panel.values.unfold(0, lookback + horizon, 1).mT
        self._valid = panel.valid[lookback:].unfold(0, horizon, 1).mT

    def __len__(self) -> int:
        return len(self._starts)

    def thinned(self, count: int) -> "Windows":
        """At most `count` of the windows with an observed target, and the same ones at every call."""
        seen = self._panel.valid.any(1).cumsum(0)
        before = self._starts + self.lookback - 1
        observed = (seen[before + self.horizon] > seen[before]).nonzero()[:, 0]
        # An even stride could meet a season at one phase only.
        chosen = torch.randperm(len(observed), generator=torch.Generator().manual_seed(0))[:count]
        thinned = copy.copy(self)
        thinned._starts = self._starts[observed[chosen.to(self.device)]]
        return thinned

    def batches(self, indices: Tensor, batch_size: int) -> Iterator[Batch]:
        """The windows numbered `indices`, in that order. The last batch may be short."""
        starts = self._starts[indices.to(self.device)]
        for first in range(0, len(starts), batch_size):
            chosen = starts[first : first + batch_size]
            values = self._values[chosen]
            yield Batch(values[:, : self.lookback], values[:, self.lookback :], self._valid[chosen])


def _fill_forward(series: Tensor) -> Tensor:
    """A gap repeats the last value, so no history sees its future. Leading gaps get 0, the scaled mean."""
    missing = series.isnan()
    if not missing.any():
        return series
    rows = torch.arange(len(series), device=series.device)[:, None]
    last_observed = torch.where(missing, 0, rows).cummax(0).values
    return series.gather(0, last_observed).nan_to_num(0.0)
