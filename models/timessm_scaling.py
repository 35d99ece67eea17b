"""TimeSSM's two normalisations, robust scaling and then RevIN, from each context's own statistics."""

from typing import NamedTuple

import torch
from torch import Tensor

_NORMAL_MAD = 1.4826  # Makes the median absolute deviation estimate a normal distribution's deviation.
_CONSTANT_SCALE = 1e-3
_VARIANCE_EPSILON = 1e-5
_CLIP_RANGES = 10


class Scaling(NamedTuple):
    """The statistics of a batch of contexts, each (batch,) and without gradient.

    normalized = (asinh((x - median) / scale) - mean) / deviation
    """

    median: Tensor
    scale: Tensor
    mean: Tensor
    deviation: Tensor
    lowest: Tensor  # Forecasts are clipped to these two.
    highest: Tensor

    def normalize(self, x: Tensor) -> Tensor:
        """From raw units, for `x` of shape (batch, ...)."""
        median, scale, mean, deviation, _, _ = self._for(x)
        return (_compress(x, median, scale) - mean) / deviation

    def restore(self, normalized: Tensor) -> Tensor:
        """To raw units, for `normalized` of shape (batch, ...)."""
        median, scale, mean, deviation, lowest, highest = self._for(normalized)
        compressed = torch.addcmul(mean, deviation, normalized)
        # Far past the clip, and short of where sinh overflows and its gradient turns into NaN.
        return torch.addcmul(median, scale, compressed.clamp(-80, 80).sinh()).clamp(lowest, highest)

    def _for(self, x: Tensor) -> list[Tensor]:
        return [statistic.view(-1, *[1] * (x.ndim - 1)) for statistic in self]


def fit_scaling(x: Tensor, real: Tensor | None = None) -> Scaling:
    """The statistics of each row of `x`, (batch, length), over the entries where `real` is true.

    The last entry of each row is real, and the padding repeats it.
    """
    x = x.detach()
    low, high = x.amin(1, keepdim=True), x.amax(1, keepdim=True)
    count = torch.full_like(low, x.shape[1], dtype=torch.int64) if real is None else real.sum(1, keepdim=True)

    def total(values: Tensor) -> Tensor:
        return (values if real is None else torch.where(real, values, 0)).sum(1, keepdim=True)

    def lower_median(values: Tensor) -> Tensor:
        values = values if real is None else torch.where(real, values, torch.inf)
        return values.sort(1).values.gather(1, (count - 1) // 2)

    def mean_and_squares(values: Tensor) -> tuple[Tensor, Tensor]:
        mean = total(values) / count
        return mean, total((values - mean).square())

    tiny = torch.finfo(x.dtype).tiny
    median, spread = lower_median(x), _saturate(high - low)
    centered = _saturate(x - median)
    mad = _NORMAL_MAD * lower_median(centered.abs())
    # In units of the spread, since the squares of raw values can overflow or vanish.
    _, squares = mean_and_squares(centered / spread.clamp(min=tiny))
    sd = spread * (squares / (count - 1).clamp(min=1)).sqrt()
    scale = _saturate(torch.where(mad > 0.01 * sd, mad, 0.1 * sd)).clamp(min=tiny)
    scale = torch.where(spread == 0, _CONSTANT_SCALE, scale)

    mean, squares = mean_and_squares(_compress(x, median, scale))
    deviation = (squares / count + _VARIANCE_EPSILON).sqrt()
    margin = _CLIP_RANGES * torch.maximum(spread, scale)
    statistics = median, scale, mean, deviation, _saturate(low - margin), _saturate(high + margin)
    return Scaling(*(statistic[:, 0] for statistic in statistics))


def _compress(x: Tensor, median: Tensor, scale: Tensor) -> Tensor:
    # Compiled code forms asinh from the square, which must not overflow.
    limit = torch.finfo(scale.dtype).max ** 0.5 / 2
    return (_saturate(x - median) / scale).clamp(-limit, limit).asinh()


def _saturate(values: Tensor) -> Tensor:
    largest = torch.finfo(values.dtype).max
    return values.clamp(-largest, largest)
