"""The causal convolution by `torch.fft`, as it is usually written and as fast as PyTorch allows."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.timing import Run, medians, waiter

# Samples in a piece. On a CPU its temporaries then stay in cache and need no fresh pages, which is four times
# as fast at (32, 1280, 384). On a GPU pieces only bound the memory.
_PIECE = {"cpu": 2**19, "cuda": 2**28}


def gated(y: Tensor, gate: Tensor) -> Tensor:
    return (y * F.silu(gate)).to(gate.dtype)


def with_skip(kernel: Tensor, skip: Tensor) -> Tensor:
    """The skip term as part of the first tap, which saves its passes over the sequences."""
    return torch.cat([kernel[..., :1] + skip[..., None], kernel[..., 1:]], -1)


@functools.cache
def best_size(rows: int, length: int, device: torch.device) -> int:
    """The fastest on this device of the transform sizes with small factors at which nothing wraps round."""
    least = 2 * length - 1
    sizes = {odd << (-(-least // odd) - 1).bit_length() for odd in (1, 3, 5, 7, 9, 15, 25, 35, 45)}
    probe = torch.randn(min(rows, 1 + _PIECE[device.type] // length, 4096), length, device=device)

    def there_and_back(size: int) -> Run:
        return Run(lambda: torch.fft.irfft(torch.fft.rfft(probe, size), size), waiter(device))

    times = medians({size: there_and_back(size) for size in sizes}, 5, 0)
    return min(times, key=times.__getitem__)


def by_autograd(u: Tensor, kernel: Tensor, size: int, filter_of_row: Tensor | None = None) -> Tensor:
    """`u` is (batch, channels, length), and `kernel` (channels, taps) or (filters, channels, taps)."""
    response = torch.fft.rfft(kernel, size)
    if filter_of_row is not None:
        response = response[filter_of_row]
    return torch.fft.irfft(torch.fft.rfft(u.float(), size) * response, size)[..., : u.shape[-1]]


class WithAdjoint(torch.autograd.Function):
    """One filter (..., 1, length) for each set of rows (..., rows, length).

    Autograd would differentiate `rfft` by a complex transform of the whole size, which is twice the work.
    """

    @staticmethod
    def forward(ctx: Any, u: Tensor, kernel: Tensor, size: int) -> Tensor:
        spectrum, response = torch.fft.rfft(u.float(), size), torch.fft.rfft(kernel, size, norm="forward")
        ctx.save_for_backward(spectrum, response)
        ctx.size = size
        return torch.fft.irfft(spectrum * response, size, norm="forward")[..., : u.shape[-1]]

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor, Tensor, None]:
        (spectrum, response), size, length = ctx.saved_tensors, ctx.size, d_y.shape[-1]
        d_spectrum = torch.fft.rfft(d_y, size)
        d_kernel = torch.fft.irfft((d_spectrum * spectrum.conj()).sum(-2, keepdim=True), size)
        d_u = torch.fft.irfft(d_spectrum * response.conj(), size, norm="forward")
        return d_u[..., :length], d_kernel[..., :length], None


def in_pieces(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`function` on a few channels at a time. They are the first axis of all its tensors."""

    def run(*inputs: Tensor) -> Tensor:
        u = inputs[0]
        most = max(1, _PIECE[u.device.type] // u[0].numel())
        if len(u) <= most:
            return function(*inputs)
        # Equal pieces need only one compilation.
        channels = next((count for count in range(most, most // 2, -1) if len(u) % count == 0), most)
        pieces = zip(*(tensor.split(channels) for tensor in inputs), strict=True)
        return torch.cat([function(*piece) for piece in pieces])

    return run
