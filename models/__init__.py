"""Forecasters built on the fused layers. They need only torch."""

from ssmkernels.models.decompssm import DecompSSM
from ssmkernels.models.decompssm_config import DecompSSMConfig
from ssmkernels.models.dtmamba import DTMamba
from ssmkernels.models.dtmamba_config import DTMambaConfig

__all__ = ["DTMamba", "DTMambaConfig", "DecompSSM", "DecompSSMConfig"]
