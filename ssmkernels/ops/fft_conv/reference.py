"""The long convolution in plain PyTorch."""

import torch
from torch import Tensor

from ssmkernels.ops import skip_and_gate
from ssmkernels.ops.fft_conv.problem import Problem


def convolve(problem: Problem) -> Tensor:
    u, kernel, skip, gate, filter_of_row = problem
    length = u.shape[2]
    kernel = kernel[..., :length] if filter_of_row is None else kernel[filter_of_row, :, :length]
    if u.numel() and kernel.numel():
        size = 2 * length  # so that nothing wraps round
        spectrum = torch.fft.rfft(u.to(kernel.dtype), size) * torch.fft.rfft(kernel, size)
        y = torch.fft.irfft(spectrum, size)[..., :length]
    else:  # torch.fft refuses empty tensors. This is zero, and gives both a gradient.
        y = u * kernel.sum(-1, keepdim=True)
    return skip_and_gate.apply(y, u, skip, gate)
