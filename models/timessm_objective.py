"""TimeSSM's training loss, over random rates and context lengths."""

import torch
from torch import Tensor, nn

from ssmkernels.models.recipes import QuantileRecipe
from ssmkernels.models.timessm import TimeSSM, as_series

# Of a context of 1,024, these are the author's lengths: 128, 192, 256, 384, 512, 640, 768 and 1,024.
_CONTEXT_SHARES = (1 / 8, 3 / 16, 1 / 4, 3 / 8, 1 / 2, 5 / 8, 3 / 4, 1)
_NOISE = 0.01


class QuantileObjective(nn.Module):
    """The pinball loss of `model` on windows, with each variate as a sample.

    Every draw is a tensor from the device's generator, so a compiled or replayed step draws afresh. A short
    context is therefore padding, which the model cuts off where it can read the lengths.
    """

    rates: Tensor
    lengths: Tensor

    def __init__(self, model: TimeSSM, recipe: QuantileRecipe) -> None:
        super().__init__()
        self.model, self.recipe = model, recipe
        device = model.future_token.device
        lengths = [max(1, round(share * model.config.lookback)) for share in _CONTEXT_SHARES]
        self.register_buffer("rates", torch.tensor(recipe.rates, device=device).float(), persistent=False)
        self.register_buffer("lengths", torch.tensor(lengths, device=device), persistent=False)

    def forward(self, history: Tensor, target: Tensor, valid: Tensor) -> Tensor:
        """For `history` (batch, length, variates), and `target` and `valid` (batch, horizon, variates)."""
        recipe, x = self.recipe, as_series(history)
        samples, length = x.shape
        rate: Tensor | float = 1.0
        lengths = None
        if recipe.rate_probability:
            shape = (samples,) if recipe.rate_per_sample else ()
            rate = _draw(self.rates, recipe.rate_probability, 1.0, shape)
        if recipe.crop_probability:
            lengths = (
                _draw(self.lengths, recipe.crop_probability, length, ()).clamp(max=length).expand(samples)
            )
        if recipe.noise_probability:
            noisy = torch.rand_like(x[:, :1]) < recipe.noise_probability
            x = torch.addcmul(x, torch.randn_like(x), noisy * _NOISE * x.std(1, correction=0, keepdim=True))
        forecast = self.model.forecast(x, target.shape[1], rate, lengths)
        return forecast.loss(as_series(target), as_series(valid))


def _draw(options: Tensor, probability: float, otherwise: float, shape: tuple[int, ...]) -> Tensor:
    """With `probability` one of `options`, each as likely as another, and else `otherwise`."""
    # An index with no axes would be read on the host.
    chosen = options[torch.randint(len(options), (*shape, 1), device=options.device)][..., 0]
    return torch.where(torch.rand(shape, device=options.device) < probability, chosen, otherwise)
