"""Casting a layer without spoiling its modes."""

from collections.abc import Callable
from typing import ClassVar, Self

import torch
from torch import Tensor, nn


class PreciseModes(nn.Module):
    """A module whose complex tensors, and those named in `precise`, keep at least single precision in a cast.

    A step or a frequency rounded to half precision would turn the fast modes by whole radians.
    """

    precise: ClassVar[tuple[str, ...]]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Every cast and move comes through here. torch's `.to(dtype)` would drop the imaginary parts."""

        def convert(tensor: Tensor) -> Tensor:
            if tensor.is_complex():
                return torch.view_as_complex(_at_least_single(fn, torch.view_as_real(tensor.data)))
            named = (getattr(self, name) for name in self.precise)
            if any(own is not None and (tensor is own or tensor is own.grad) for own in named):
                return _at_least_single(fn, tensor)
            return fn(tensor)

        return super()._apply(convert, recurse)


def _at_least_single(convert: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    converted = convert(tensor)
    return converted if converted.itemsize >= 4 else tensor.to(converted.device, torch.float32)
