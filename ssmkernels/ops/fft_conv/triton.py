"""The long convolution on a GPU without the CUDA library. Triton has no fast FFT, so torch.fft serves.

Unlike autograd through the reference, it keeps no spectra between the passes and bounds its working memory.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fft import irfft, rfft

from ssmkernels.ops.fft_conv.problem import Gradients, Problem
from ssmkernels.ops.fused import Outputs

# Enough to fill a card, and a few gigabytes of spectra at most.
_SLAB_SAMPLES = 2**27


def forward(problem: Problem, outputs: Outputs) -> None:
    u, gate = problem.u, problem.gate
    length, size = u.shape[2], _transform_size(problem)
    for channels in _slabs(u, size):
        spectrum = rfft(u[:, channels].float(), size).mul_(_filter_spectrum(problem, channels, size))
        y = irfft(spectrum, size)[..., :length]
        if gate is None:
            outputs.out[:, channels] = y
        else:
            torch.mul(y, F.silu(gate[:, channels].float()), out=outputs.out[:, channels])


def backward(
    problem: Problem, checkpoints: Tensor, d_out: Tensor, d_last_state: None, gradients: Gradients
) -> None:
    u, gate = problem.u, problem.gate
    length, size = u.shape[2], _transform_size(problem)
    taps = min(problem.kernel.shape[1], length)
    gradients.kernel.zero_()
    if gradients.skip is not None:
        gradients.skip.zero_()
    for channels in _slabs(u, size):
        spectrum, response = rfft(u[:, channels].float(), size), _filter_spectrum(problem, channels, size)
        d_y = d_out[:, channels].float()
        if gate is not None and gradients.gate is not None:
            z = gate[:, channels].float()
            d_activation = irfft(spectrum * response, size)[..., :length] * d_y
            gradients.gate[:, channels] = torch.ops.aten.silu_backward(d_activation, z)
            d_y = d_y * F.silu(z)
        d_spectrum = rfft(d_y, size)
        lags = irfft(spectrum.conj_physical_().mul_(d_spectrum).sum(0), size)
        gradients.kernel[channels, :taps] = lags[:, :taps]
        if gradients.skip is not None:
            gradients.skip[channels] = lags[:, 0]
        gradients.u[:, channels] = irfft(d_spectrum.mul_(response.conj_physical_()), size)[..., :length]


def _transform_size(problem: Problem) -> int:
    """An even size at which nothing wraps round, and whose only prime factors are 2, 3 and 5."""
    length = problem.u.shape[2]
    least = length + min(problem.kernel.shape[1], length)
    return min(odd << max((-(-least // odd) - 1).bit_length(), 1) for odd in (1, 3, 5, 9, 15))


def _slabs(u: Tensor, size: int) -> Iterator[slice]:
    """Ranges of channels. There are none if `u` is empty, which torch.fft would refuse."""
    if u.numel():
        width = max(_SLAB_SAMPLES // (len(u) * size), 1)
        yield from (slice(first, first + width) for first in range(0, u.shape[1], width))


def _filter_spectrum(problem: Problem, channels: slice, size: int) -> Tensor:
    taps = problem.kernel[channels, : problem.u.shape[2]]
    padded = F.pad(taps, (0, size - taps.shape[1]))
    if problem.skip is not None:
        padded[:, 0] += problem.skip[channels]
    return rfft(padded)
