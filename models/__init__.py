"""Forecasters built on the fused layers. They need only torch."""

from ssmkernels.models.decompssm import DecompSSM
from ssmkernels.models.decompssm_config import DecompSSMConfig

__all__ = ["DecompSSM", "DecompSSMConfig"]
