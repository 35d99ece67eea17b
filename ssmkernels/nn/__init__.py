"""Drop-in layers on the fused ops."""

from ssmkernels.nn.mamba import Mamba
from ssmkernels.nn.mamba_cache import InferenceParams
from ssmkernels.nn.s4d import S4D
from ssmkernels.nn.s5 import S5

__all__ = ["S4D", "S5", "InferenceParams", "Mamba"]
