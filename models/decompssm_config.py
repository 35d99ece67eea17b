"""The settings of DecompSSM."""

from dataclasses import dataclass
from typing import Literal

from ssmkernels.models.mamba2 import HEAD_WIDTH
from ssmkernels.models.settings import Settings

Direction = Literal["forward", "both"]
ATTENTION_HEADS = 8
MAMBA_EXPAND = 2


@dataclass(frozen=True)
class DecompSSMConfig(Settings):
    """The defaults are the `default` preset. docs/decompssm.md describes each field.

    Checkpoints store these fields by name. A field that is added later needs a default under which older
    checkpoints forecast as they did.
    """

    lookback: int
    horizon: int
    variates: int
    width: int = 128
    state: int = 64
    dropout: float = 0.1
    # A small step means slow dynamics, so the trend has the smallest.
    trend_steps: tuple[float, float] = (1e-4, 1e-3)
    seasonal_steps: tuple[float, float] = (1e-3, 1e-2)
    residual_steps: tuple[float, float] = (1e-2, 1e-1)
    trend_direction: Direction = "forward"
    seasonal_direction: Direction = "both"
    residual_direction: Direction = "forward"
    predictor_input: Literal["features", "mean"] = "features"
    # Anything above zero flattens windows that vary by less, and makes a constant window's forecast drift.
    variance_epsilon: float = 0.0
    context_gate_logit: float = 0.1
    auxiliary_weight: float = 0.1
    reconstruction_weight: float = 1.0
    orthogonality_weight: float = 0.1
    use_adl: bool = True
    use_gcrm: bool = True
    use_gt_ssm: bool = True
    mixer: Literal["s5", "attention", "mamba", "mamba2"] = "s5"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_at_least(1, "horizon", "variates", "state")
        self.require_at_least(2, "lookback", "width")
        self.require_at_least(
            0, "variance_epsilon", "auxiliary_weight", "reconstruction_weight", "orthogonality_weight"
        )
        self.require("dropout", 0 <= self.dropout < 1, "0 <= dropout < 1")
        for name in ("trend_steps", "seasonal_steps", "residual_steps"):
            smallest, largest = getattr(self, name)
            self.require(name, 1e-4 <= smallest <= largest <= 1, "an ascending pair between 0.0001 and 1")
        multiple = {"attention": ATTENTION_HEADS, "mamba2": HEAD_WIDTH // MAMBA_EXPAND}.get(self.mixer, 1)
        self.require("width", self.width % multiple == 0, f"a multiple of {multiple} for {self.mixer}")
