"""Drop-in layers on the fused ops."""

from ssmkernels.nn.mamba import InferenceParams, Mamba
from ssmkernels.nn.s5 import S5

__all__ = ["S5", "InferenceParams", "Mamba"]
