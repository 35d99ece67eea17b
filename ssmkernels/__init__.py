"""Fused state-space kernels for PyTorch."""

from ssmkernels import compat, nn
from ssmkernels.backends import backend
from ssmkernels.ops.causal_conv1d import causal_conv1d_fn
from ssmkernels.ops.causal_conv1d_update import causal_conv1d_update
from ssmkernels.ops.fft_conv import fft_conv
from ssmkernels.ops.mamba_inner import mamba_inner_fn
from ssmkernels.ops.s4d_conv import s4d_conv
from ssmkernels.ops.s4d_kernel import s4d_kernel
from ssmkernels.ops.s5_scan import s5_scan
from ssmkernels.ops.selective_scan import selective_scan_fn
from ssmkernels.ops.selective_state_update import selective_state_update

__version__ = "0.1.0"
__all__ = [
    "backend",
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "compat",
    "fft_conv",
    "mamba_inner_fn",
    "nn",
    "s4d_conv",
    "s4d_kernel",
    "s5_scan",
    "selective_scan_fn",
    "selective_state_update",
]
