"""The settings of TimeSSM."""

from dataclasses import dataclass

from ssmkernels.models.settings import Settings


@dataclass(frozen=True)
class TimeSSMConfig(Settings):
    """The defaults are the `default` preset. docs/timessm.md describes each field.

    Checkpoints store these fields by name. A field that is added later needs a default under which older
    checkpoints forecast as they did.
    """

    lookback: int = 96
    horizon: int = 96
    width: int = 32
    blocks: int = 2
    state: int = 16
    expand: int = 2
    heads: int = 2
    head_width: int = 64
    dropout: float = 0.0
    steps: tuple[float, float] = (1e-3, 1e-1)
    d_conv: int = 0
    selective_readout: bool = False
    real: bool = False
    quantile_use_context: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_at_least(
            1, "lookback", "horizon", "width", "blocks", "state", "expand", "heads", "head_width"
        )
        self.require_at_least(0, "d_conv")
        self.require("dropout", 0 <= self.dropout < 1, "0 <= dropout < 1")
        self.require("steps", 0 < self.steps[0] <= self.steps[1], "an ascending pair of positive numbers")
        if self.quantile_use_context:
            self.require("width", self.width % self.heads == 0, f"a multiple of the {self.heads} heads")
