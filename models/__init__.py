"""Forecasters built on the fused layers. They need only torch."""

from ssmkernels.models.decompssm import DecompSSM
from ssmkernels.models.decompssm_config import DecompSSMConfig
from ssmkernels.models.dtmamba import DTMamba
from ssmkernels.models.dtmamba_config import DTMambaConfig
from ssmkernels.models.timessm import TimeSSM
from ssmkernels.models.timessm_config import TimeSSMConfig

__all__ = ["DTMamba", "DTMambaConfig", "DecompSSM", "DecompSSMConfig", "TimeSSM", "TimeSSMConfig"]
