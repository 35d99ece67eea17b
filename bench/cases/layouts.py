"""Handing each contender the same sequences in the layout that suits it."""

from collections.abc import Callable, Sequence

from torch import Tensor

from bench.contest import Contender, differentiated

# Orders of the axes (batch, channels, length) in memory.
TIME_LAST, CHANNEL_LAST, TIME_FIRST, CHANNEL_FIRST = (0, 1, 2), (0, 2, 1), (2, 0, 1), (1, 0, 2)
Order = tuple[int, int, int]


def permuted(tensors: Sequence[Tensor], order: Order) -> list[Tensor]:
    """Dense copies of the sequences among `tensors`, with their axes in `order`, and the rest as given."""
    return [tensor.permute(order).contiguous() if tensor.ndim == 3 else tensor for tensor in tensors]


def restored(tensors: Sequence[Tensor], order: Order) -> list[Tensor]:
    """Views that undo `permuted`."""
    back = [order.index(axis) for axis in range(3)]
    return [tensor.permute(back) if tensor.ndim == 3 else tensor for tensor in tensors]


def with_strides(
    function: Callable[..., Tensor], order: Order, inputs: Sequence[Tensor], d_out: Tensor
) -> Contender:
    """A contender whose sequences are indexed (batch, channels, length), and lie in memory in `order`."""
    *inputs, d_out = restored(permuted([*inputs, d_out], order), order)
    return differentiated(function, inputs, d_out)


def with_axes(
    function: Callable[..., Tensor], order: Order, inputs: Sequence[Tensor], d_out: Tensor
) -> Contender:
    """A contender whose sequences are dense, and indexed in `order`."""
    *inputs, d_out = permuted([*inputs, d_out], order)
    contender = differentiated(function, inputs, d_out)
    results = contender.results
    contender.results = lambda: restored(results(), order)
    return contender
