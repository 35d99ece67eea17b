"""DTMamba, a point forecaster, after the published description (Wu, Gong and Zhang, arXiv 2405.07022).

Each variate's look-back window becomes one token, and by default each token is a sequence of its own. The
scans then have length 1, where they take a closed form. Checkpoints store the parameters under their names
here.
"""

import itertools

import torch
from torch import Tensor, nn

from ssmkernels.models.dtmamba_config import DTMambaConfig
from ssmkernels.models.history import check_history, window_statistics
from ssmkernels.nn import Mamba
from ssmkernels.nn.dropout import Dropout
from ssmkernels.nn.linear import Linear
from ssmkernels.nn.submodules import check_dtype

# Keeps the inverse normalisation finite at a gain of zero.
_GAIN_EPSILON = 1e-10


class DTMamba(nn.Module):
    """Forecasts (batch, horizon, variates) from a history (batch, lookback, variates)."""

    def __init__(self, config: DTMambaConfig) -> None:
        super().__init__()
        self.config = config
        widths = [config.lookback, config.first_width]
        if config.use_second_block:
            widths.append(config.second_width)
        self.length = 1 if config.use_channel_independence else config.variates
        # The affine map of reversible instance normalisation (RevIN).
        self.gain = nn.Parameter(torch.ones(config.variates))
        self.shift = nn.Parameter(torch.zeros(config.variates))
        self.blocks = nn.ModuleList(
            TwinBlock(config, self.length, inputs, width, widths[-1])
            for inputs, width in itertools.pairwise(widths)
        )
        self.projection = Linear(widths[-1], config.horizon)

    def forward(self, history: Tensor) -> Tensor:
        config = self.config
        check_history(history, config.lookback, config.variates)
        check_dtype("history", history, self.get_submodule("blocks.0.embedding"))
        mean, deviation = window_statistics(history.detach(), config.variance_epsilon)
        normalized = torch.addcmul(self.shift, history - mean, self.gain / deviation)
        tokens = normalized.mT.to(history.dtype).reshape(-1, self.length, config.lookback)

        residuals = []
        for block in self.blocks:
            tokens, residual = block(tokens)
            if residual is not None:
                residuals.append(residual)
        projected = self.projection(sum(residuals, tokens)).view(-1, config.variates, config.horizon).mT
        return torch.addcmul(mean, projected - self.shift, deviation / (self.gain + _GAIN_EPSILON))

    def forecast_with_auxiliary_loss(self, history: Tensor) -> tuple[Tensor, Tensor]:
        """The forecast and zero, since training adds nothing to this model's error."""
        forecast = self(history)
        return forecast, forecast.new_zeros(())


class TwinBlock(nn.Module):
    """A TMamba block: an embedding, then a residual branch beside the sum of two Mamba layers."""

    def __init__(self, config: DTMambaConfig, length: int, inputs: int, width: int, last_width: int) -> None:
        super().__init__()

        def mamba(features: int) -> Mamba:
            return Mamba(features, config.state, config.convolution_width, config.expand)

        self.transpose_twin = config.transpose_twin
        self.embedding = Linear(inputs, width)
        self.residual = Linear(width, last_width) if config.use_residual else None
        self.dropout = Dropout(config.dropout)
        self.mamba = mamba(width)
        self.twin = mamba(length if config.transpose_twin else width) if config.use_twin else None

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor | None]:
        """From (sequences, length, inputs), the next tokens and this block's term of the final sum."""
        embedded = self.embedding(tokens)
        dropped = self.dropout(embedded)
        mixed = self.mamba(dropped)
        if self.twin is not None:
            mixed = mixed + (self.twin(dropped.mT).mT if self.transpose_twin else self.twin(dropped))
        return mixed, None if self.residual is None else self.residual(embedded)
