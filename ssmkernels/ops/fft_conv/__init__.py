"""The long causal convolution, by FFT."""

from torch import Tensor

from ssmkernels import backends
from ssmkernels.ops.fft_conv import fused, reference
from ssmkernels.ops.fft_conv.arguments import make_problem
from ssmkernels.ops.fft_conv.problem import Problem


def fft_conv(u: Tensor, kernel: Tensor, *, skip: Tensor | None = None, gate: Tensor | None = None) -> Tensor:
    """Convolve each channel with its own causal filter, whose first tap meets the current sample.

        out[t] = (Σ kernel[k] · u[t - k] + skip · u[t]) · silu(gate[t])

    Args:
        u: (batch, channels, length).
        kernel: (channels, taps), with any number of taps.
        skip: (channels,).
        gate: (batch, channels, length).

    Returns:
        out, with the shape and dtype of `u` and its axes in the same order in memory.

    Example:
        y = fft_conv(torch.randn(8, 64, 1000), torch.randn(64, 1000))
    """
    return convolve(make_problem(u, kernel, skip, gate))


def convolve(problem: Problem) -> Tensor:
    backend = backends.choose("fft_conv", problem.u)
    if backend == "reference":
        return reference.convolve(problem)
    return fused.convolve(problem, backend, False)[0]
