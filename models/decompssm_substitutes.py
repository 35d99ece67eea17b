"""The layers that take the place of S5 in DecompSSM's ablations."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from ssmkernels.models.decompssm_config import ATTENTION_HEADS, MAMBA_EXPAND, DecompSSMConfig, Direction
from ssmkernels.models.mamba2 import Mamba2
from ssmkernels.nn import Mamba

_CONVOLUTION_WIDTH = 4


def make_substitute(config: DecompSSMConfig, steps: tuple[float, float], direction: Direction) -> nn.Module:
    """One branch's `config.mixer`, which maps (batch, variates, width) to the same shape."""
    if config.mixer == "attention":
        return SelfAttention(config.width, ATTENTION_HEADS, config.dropout, bias=False, batch_first=True)
    sizes = (config.width, config.state, _CONVOLUTION_WIDTH, MAMBA_EXPAND)
    make_block = partial(Mamba, *sizes) if config.mixer == "mamba" else partial(Mamba2, *sizes, steps)
    return Directions(make_block, direction)


class SelfAttention(nn.MultiheadAttention):
    def forward(self, tokens: Tensor) -> Tensor:  # type: ignore[override]
        # Asking for the weights keeps torch off its fused GPU attention, whose backward is not repeatable.
        return super().forward(tokens, tokens, tokens, need_weights=True)[0]


class Directions(nn.Module):
    """A causal block, or its mean with a second block that reads the tokens from last to first."""

    def __init__(self, make_block: Callable[[], nn.Module], direction: Direction) -> None:
        super().__init__()
        self.ordered = make_block()
        self.reversed = make_block() if direction == "both" else None

    def forward(self, tokens: Tensor) -> Tensor:
        mixed = self.ordered(tokens)
        if self.reversed is None:
            return mixed
        # The block's convolution has a direction too, so the scan's `reverse` would not be enough.
        return (mixed + self.reversed(tokens.flip(1)).flip(1)) / 2
