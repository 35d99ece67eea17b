"""DecompSSM (Nagashima, Suzuki, Koyama and Hirano, ICASSP 2026), a multivariate point forecaster.

Each variate's look-back window becomes one token, and three branches scan those tokens. The scans
therefore run over the variates, not over time. Checkpoints store the parameters under their names here.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssmkernels.models.decompssm_config import DecompSSMConfig, Direction
from ssmkernels.models.decompssm_substitutes import make_substitute
from ssmkernels.models.gram import gram
from ssmkernels.models.history import check_history, window_statistics
from ssmkernels.nn.dropout import Dropout
from ssmkernels.nn.linear import Linear, linear
from ssmkernels.nn.s5 import S5
from ssmkernels.ops.s5_scan import s5_scan


class DecompSSM(nn.Module):
    """Forecasts (batch, horizon, variates) from a history (batch, lookback, variates)."""

    def __init__(self, config: DecompSSMConfig) -> None:
        super().__init__()
        self.config = config
        width = config.width
        self.embedding = Linear(config.lookback, width)
        self.branches = Branches(config) if config.use_gt_ssm else None
        self.context = GlobalContext(width, config.context_gate_logit) if config.use_gcrm else None
        self.head = Perceptron(3 * width, width, config.horizon, nn.GELU(), config.dropout)

    def forward(self, history: Tensor) -> Tensor:
        return self._forecast(history)[0]

    def forecast_with_auxiliary_loss(self, history: Tensor) -> tuple[Tensor, Tensor]:
        """The forecast, and the weighted decomposition loss (ADL) that training adds to its error."""
        forecast, embedded, components = self._forecast(history)
        config = self.config
        if not config.use_adl:
            return forecast, forecast.new_zeros(())
        # Sums over whole samples need the forecast's precision, also under autocast.
        products = gram([part.to(forecast.dtype).flatten(1) for part in (*components, embedded)])
        # ‖trend + seasonal + residual − embedded‖², multiplied out.
        squared_error = products[:, :3, :3].sum() - 2 * products[:, :3, 3].sum() + products[:, 3, 3].sum()
        loss = config.reconstruction_weight * squared_error / embedded.numel()
        loss = loss + config.orthogonality_weight * _overlap(products[:, :3, :3])
        return forecast, config.auxiliary_weight * loss

    def _forecast(self, history: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
        """The forecast, the embedded tokens (batch, variates, width), and their three components."""
        config = self.config
        check_history(history, config.lookback, config.variates)
        mean, deviation = window_statistics(history, config.variance_epsilon)
        embedded = self.embedding(((history - mean) / deviation).mT.to(history.dtype))
        components = [embedded] * 3 if self.branches is None else self.branches(embedded)
        if self.context is not None:
            components = [self.context(component) for component in components]
        forecast = self.head(*components).mT
        return forecast * deviation + mean, embedded, components


class Branches(nn.Module):
    """The three gated-time SSM (GT-SSM) branches, which share one launch of the scan."""

    def __init__(self, config: DecompSSMConfig) -> None:
        super().__init__()
        self.mixer = config.mixer
        self.trend = Branch(config, config.trend_steps, config.trend_direction, nn.Tanh())
        self.seasonal = Branch(config, config.seasonal_steps, config.seasonal_direction, nn.GELU())
        self.residual = Branch(config, config.residual_steps, config.residual_direction, nn.ReLU())

    def forward(self, embedded: Tensor) -> list[Tensor]:
        branches = (self.trend, self.seasonal, self.residual)
        tokens = [branch.prepare(embedded) for branch in branches]
        if self.mixer == "s5":
            mixed = _scan_together(branches, tokens)
        else:
            mixed = [branch.get_submodule(self.mixer)(u) for branch, u in zip(branches, tokens, strict=True)]
        return [branch.finish(y) for branch, y in zip(branches, mixed, strict=True)]


class Branch(nn.Module):
    """One branch's parameters, and its work before and after the tokens are mixed."""

    def __init__(
        self, config: DecompSSMConfig, steps: tuple[float, float], direction: Direction, activation: nn.Module
    ) -> None:
        super().__init__()
        width = config.width
        self.position = nn.Parameter(torch.randn(config.variates, width))
        self.input_norm = nn.LayerNorm(width)
        if config.mixer == "s5":
            self.step_predictor = StepPredictor(width, reads_mean=config.predictor_input == "mean")
            self.s5 = S5(width, config.state, dt_min=steps[0], dt_max=steps[1], bidir=direction == "both")
        else:
            self.add_module(config.mixer, make_substitute(config, steps, direction))
        self.gate = Perceptron(width, width // 2, width, activation, config.dropout)
        self.output_norm = nn.LayerNorm(width)
        self.dropout = Dropout(config.dropout)

    def prepare(self, embedded: Tensor) -> Tensor:
        return self.input_norm(embedded + self.position)

    def finish(self, mixed: Tensor) -> Tensor:
        return self.dropout(self.output_norm(mixed * self.gate(mixed).sigmoid_()))


class StepPredictor(nn.Module):
    """The adaptive step predictor (ASP): a scale for Δ, (batch, variates), from each token or its mean."""

    def __init__(self, width: int, reads_mean: bool) -> None:
        super().__init__()
        self.reads_mean = reads_mean
        hidden = max(4, width // 8)
        self.first = Linear(1 if reads_mean else width, hidden)
        self.second = Linear(hidden, 1)
        nn.init.normal_(self.second.weight, std=0.001)
        nn.init.constant_(self.second.bias, -2.0)

    def forward(self, tokens: Tensor) -> Tensor:
        # No activation parts the two layers, so they are one affine map. They stay two parameters because
        # Adam's path depends on that. The intercept is added outside the product, where autocast cannot
        # round the small variation away.
        mixing = self.second.weight[0]
        slope = (mixing[:, None] * self.first.weight).sum(0)
        intercept = (mixing * self.first.bias).sum() + self.second.bias
        logit = (_mean(tokens, -1) * slope if self.reads_mean else tokens @ slope) + intercept
        return (F.softplus(logit.clamp(-5, 5)) + 0.01).clamp(max=2)


class GlobalContext(nn.Module):
    """Global context refinement (GCRM): adds to each token a projection of its sample's mean token."""

    def __init__(self, width: int, gate_logit: float) -> None:
        super().__init__()
        self.projection = Linear(width, width, bias=False)
        self.gate_logit = nn.Parameter(torch.tensor(float(gate_logit)))
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.norm(tokens + self.gate_logit.sigmoid() * self.projection(_mean(tokens, 1)[:, None]))


class Perceptron(nn.Module):
    """Two linear layers around a norm, an activation and dropout: the form of the gates and of the head."""

    def __init__(self, inputs: int, hidden: int, outputs: int, activation: nn.Module, dropout: float) -> None:
        super().__init__()
        self.first = Linear(inputs, hidden)
        self.norm = nn.LayerNorm(hidden)
        self.activation = activation
        self.dropout = Dropout(dropout)
        self.second = Linear(hidden, outputs)

    def forward(self, *parts: Tensor) -> Tensor:
        """The input is `parts` side by side. Each meets its own columns of the weight, so none is copied."""
        weights = self.first.weight.chunk(len(parts), dim=1) if len(parts) > 1 else [self.first.weight]
        hidden = linear(parts[0], weights[0], self.first.bias)
        for part, weight in zip(parts[1:], weights[1:], strict=True):
            hidden += linear(part, weight)
        return self.second(self.dropout(self.activation(self.norm(hidden))))


def _scan_together(branches: Sequence[Branch], tokens: Sequence[Tensor]) -> list[Tensor]:
    """Each branch's S5 layer on its tokens. Scans this short are bound by launches, so there is only one."""
    cores = [branch.s5.seq for branch in branches]
    states = s5_scan(
        torch.stack([core.project(u) for core, u in zip(cores, tokens, strict=True)], dim=2),
        torch.stack([torch.view_as_real(core.Lambda) for core in cores]),
        torch.stack([core.log_step for core in cores]).exp(),
        torch.stack([branch.step_predictor(u) for branch, u in zip(branches, tokens, strict=True)], dim=2),
        direction=[core.direction for core in cores],
    ).split([1 + core.bidir for core in cores], dim=2)
    return [core.read_out(h, u) for core, h, u in zip(cores, states, tokens, strict=True)]


def _overlap(products: Tensor) -> Tensor:
    """The sum over pairs of components of |cosine|, with the cosine averaged over the batch first."""
    norms = products.diagonal(dim1=1, dim2=2).clamp(min=1e-16).sqrt()
    return (products / (norms[:, :, None] * norms[:, None])).mean(0).abs().triu(1).sum()


def _mean(tokens: Tensor, dim: int) -> Tensor:
    """`Tensor.mean` would write out a full-size gradient, where a sum's stays a view."""
    return tokens.sum(dim) / tokens.shape[dim]
