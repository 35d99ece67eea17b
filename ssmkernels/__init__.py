"""Fused state-space kernels for PyTorch."""

from ssmkernels import nn
from ssmkernels.backends import backend
from ssmkernels.ops.s5_scan import s5_scan
from ssmkernels.ops.selective_scan import selective_scan_fn

__version__ = "0.1.0"
__all__ = ["backend", "nn", "s5_scan", "selective_scan_fn"]
