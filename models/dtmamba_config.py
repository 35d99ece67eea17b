"""The settings of DTMamba."""

from dataclasses import dataclass

from ssmkernels.models.settings import Settings


@dataclass(frozen=True)
class DTMambaConfig(Settings):
    """The defaults are the `default` preset. docs/dtmamba.md describes each field.

    Checkpoints store these fields by name. A field that is added later needs a default under which older
    checkpoints forecast as they did.
    """

    lookback: int
    horizon: int
    variates: int
    first_width: int = 256
    second_width: int = 128
    state: int = 256
    convolution_width: int = 2
    expand: int = 1
    dropout: float = 0.05
    variance_epsilon: float = 1e-5
    use_residual: bool = True
    use_channel_independence: bool = True
    use_second_block: bool = True
    use_twin: bool = True
    transpose_twin: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_at_least(
            1, "horizon", "variates", "first_width", "second_width", "state", "convolution_width", "expand"
        )
        self.require_at_least(2, "lookback")
        self.require_at_least(0, "variance_epsilon")
        self.require("dropout", 0 <= self.dropout < 1, "0 <= dropout < 1")
        self.require(
            "transpose_twin", self.use_twin or not self.transpose_twin, "false, since use_twin is false"
        )
