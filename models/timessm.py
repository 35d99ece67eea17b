"""TimeSSM (Yvann Vincent), a univariate quantile forecaster with a rate knob.

Each step of the context is a token, and each step to forecast is a copy of one learned token. Gated S4D
blocks run once over all of them. The parameters have the author's names, and checkpoints store them so.
"""

from numbers import Integral
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssmkernels.models.timessm_block import GatedBlock
from ssmkernels.models.timessm_config import TimeSSMConfig
from ssmkernels.models.timessm_head import LEVELS, MEDIAN, QuantileHead, pinball
from ssmkernels.models.timessm_scaling import Scaling, fit_scaling
from ssmkernels.ops.checks import FLOATS, INTEGERS, check_shape, check_tensor
from ssmkernels.ops.s4d_conv.arguments import check_rate, is_readable

__all__ = ["LEVELS", "MEDIAN", "Forecast", "TimeSSM", "as_series", "pinball"]

# What the author's checkpoints hold beside the parameters that the forward pass reads.
_UNUSED_KEYS = (
    "patching.value_embedding.",
    "decoder.output_norm.",
    "robust_scaler.",
    *(f"{owner}revin.{name}" for owner in ("", "decoder.") for name in ("mean", "std")),
)


class Forecast(NamedTuple):
    quantiles: Tensor  # (batch, n, levels) in raw units, rising along the last axis
    normalized: Tensor  # The same fan in the model's units
    scaling: Scaling

    @property
    def median(self) -> Tensor:
        """The point forecast, (batch, n)."""
        return self.quantiles[..., MEDIAN]

    def loss(self, target: Tensor, valid: Tensor | None = None) -> Tensor:
        """The mean pinball loss in the model's units, for `target` (batch, n) where `valid` is true."""
        check_tensor("target", target, FLOATS, self.normalized.device)
        check_shape("target", target, self.normalized.shape[:2])
        if valid is None:
            return pinball(self.normalized, self.scaling.normalize(target)).mean()
        check_tensor("valid", valid, [torch.bool], target.device)
        check_shape("valid", valid, target.shape)
        losses = pinball(self.normalized, self.scaling.normalize(torch.where(valid, target, 0)))
        return (losses * valid).sum() / valid.sum().clamp(min=1)


class TimeSSM(nn.Module):
    """Forecasts the quantiles `LEVELS` of a series' next steps. `forecast` is the main call."""

    def __init__(self, config: TimeSSMConfig) -> None:
        super().__init__()
        self.config = config
        self.patching = nn.ModuleDict({"projection": nn.Linear(1, config.width)})
        self.future_token = nn.Parameter(0.02 * torch.randn(config.width))
        self.blocks = nn.ModuleList(GatedBlock(config) for _ in range(config.blocks))
        self.final_norm = nn.LayerNorm(config.width)
        self.decoder = nn.ModuleDict({"decoder": QuantileHead(config)})

    def forward(self, history: Tensor) -> Tensor:
        """Each variate's median on its own: (batch, length, variates) to (batch, horizon, variates)."""
        check_tensor("history", history, FLOATS)
        if history.ndim != 3:
            raise ValueError(
                f"history has shape {tuple(history.shape)}; expected (batch, length, variates). "
                "For (batch, length), call forecast"
            )
        median = self.forecast(as_series(history), self.config.horizon).median
        return median.unflatten(0, (history.shape[0], history.shape[2])).mT

    def forecast(self, x: Tensor, n: int, w: Tensor | float = 1.0, lengths: Tensor | None = None) -> Forecast:
        """The next `n` steps of each row of `x`.

        Args:
            x: (batch, length) in raw units. Only the last `config.lookback` steps are read.
            w: the rate, which multiplies every layer's step: a positive number, or a tensor () or (batch,).
            lengths: (batch,) integers. Only the last `lengths[i]` entries of row i are real, and the others
                may hold anything.

        Returns:
            The quantiles, in float64 if `x` or the model is, and otherwise in float32.
        """
        self._check(x, n, w, lengths)
        if x.shape[1] > self.config.lookback:  # A bare slice would put a maximum in every compiled size.
            x = x[:, -self.config.lookback :]
        x = x.to(torch.promote_types(torch.promote_types(x.dtype, self.future_token.dtype), torch.float32))
        real = None
        if lengths is not None:
            x, real = _mark_padding(x, lengths)
        if is_readable(x) and not x.isfinite().all():
            row, step = (~x.isfinite()).nonzero()[-1].tolist()
            raise ValueError(
                f"x[{row}, {step - x.shape[1]}] is {x[row, step].item()}; expected finite numbers. "
                "Fill gaps, and mark padding with lengths"
            )
        scaling = fit_scaling(x, real)
        hidden = self._encode(scaling.normalize(x), n, w, real)
        context, future = hidden.split([x.shape[1], n], 1)
        normalized = self.decoder["decoder"](future, context, real)
        # sinh need not be monotonic in its last bit.
        return Forecast(scaling.restore(normalized).cummax(-1).values, normalized, scaling)

    def _encode(self, context: Tensor, n: int, w: Tensor | float, real: Tensor | None) -> Tensor:
        embedding: Any = self.patching["projection"]
        # Not a matrix product, for which autocast would round the series to 8 bits.
        tokens = torch.addcmul(
            embedding.bias, context[..., None].to(embedding.bias.dtype), embedding.weight.T
        )
        hidden = torch.cat([tokens, self.future_token.expand(context.shape[0], n, -1)], 1)
        real = None if real is None else F.pad(real, (0, n), value=True)
        for block in self.blocks:
            hidden = block(hidden, w, real)
        return self.final_norm(hidden)

    def _check(self, x: Tensor, n: int, w: Tensor | float, lengths: Tensor | None) -> None:
        check_tensor("x", x, FLOATS)
        if x.device != self.future_token.device:
            raise ValueError(f"x is on {x.device}; expected {self.future_token.device}, where the model is")
        if x.ndim != 2 or x.shape[1] == 0:
            raise ValueError(
                f"x has shape {tuple(x.shape)}; expected (batch, length) with a length of 1 or more"
            )
        if isinstance(n, bool) or not isinstance(n, (int, torch.SymInt, Integral)):
            raise TypeError(f"n is a {type(n).__name__}; expected an integer")
        if n < 1:
            raise ValueError(f"n is {n}; expected 1 or more")
        try:
            check_rate(w, x.shape[0], x.device)
        except (TypeError, ValueError) as error:
            raise type(error)(f"w: {error}") from None
        if not isinstance(w, Tensor) and w > torch.finfo(torch.float32).max:
            raise ValueError(f"w is {w}; expected a number within the range of float32")
        if lengths is not None:
            check_tensor("lengths", lengths, INTEGERS, x.device)
            check_shape("lengths", lengths, x.shape[:1])
            for length in lengths.tolist() if is_readable(lengths) else []:
                if not 1 <= length <= x.shape[1]:
                    raise ValueError(f"lengths has the value {length}; expected 1 to {x.shape[1]}, that of x")

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        # torch hands each module its own copy of the dictionary.
        for key in [key for key in state_dict if key.removeprefix(prefix).startswith(_UNUSED_KEYS)]:
            del state_dict[key]
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def as_series(windows: Tensor) -> Tensor:
    """From (batch, length, variates) to (batch · variates, length)."""
    return windows.mT.flatten(0, 1)


def _mark_padding(x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor | None]:
    """`x` with its last entries in place of the padding, and where it is real, or None for everywhere."""
    if is_readable(lengths) and len(lengths):
        x = x[:, -int(lengths.max()) :]
        if int(lengths.min()) >= x.shape[1]:
            return x, None
    real = torch.arange(x.shape[1], 0, -1, device=x.device) <= lengths[:, None].clamp(min=1)
    return torch.where(real, x, x[:, -1:]), real
