"""The models that `ssmkernels train` knows, each with its named presets of settings and training recipe."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from torch import nn

from ssmkernels.models.decompssm import DecompSSM
from ssmkernels.models.decompssm_config import DecompSSMConfig
from ssmkernels.models.dtmamba import DTMamba
from ssmkernels.models.dtmamba_config import DTMambaConfig
from ssmkernels.models.settings import Settings
from ssmkernels.models.timessm import TimeSSM
from ssmkernels.models.timessm_config import TimeSSMConfig
from ssmkernels.ops.checks import check_choice

_FIRST_RATE_SHARE = 0.01
_LAST_RATE = 1e-6


@dataclass(frozen=True)
class Recipe(Settings):
    """How a model is trained with AdamW. docs/training.md describes each field."""

    learning_rate: float = 1e-3
    steady_epochs: int = 2
    decay: float = 0.5
    epochs: int = 10
    patience: int = 3
    batch_size: int = 32
    loss: Literal["mse", "mae"] = "mse"
    schedule: Literal["stepped", "cosine"] = "stepped"
    warmup: float = 0.1
    beta2: float = 0.999
    weight_decay: float = 0.0
    # Zero means no limit in these three.
    gradient_clip: float = 0.0
    epoch_samples: int = 0
    validation_samples: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_at_least(1, "steady_epochs", "epochs", "patience", "batch_size")
        self.require("learning_rate", self.learning_rate > 0, "a positive number")
        self.require("decay", 0 < self.decay <= 1, "0 < decay <= 1")
        self.require_at_least(0, "weight_decay", "gradient_clip", "epoch_samples", "validation_samples")
        for name in ("warmup", "beta2"):
            self.require(name, 0 <= getattr(self, name) < 1, f"0 <= {name} < 1")

    def learning_rate_in(self, epoch: int, done: float = 0.0) -> float:
        """The rate in an epoch, counted from 1, once the share `done` of its steps is taken."""
        peak = self.learning_rate
        if self.schedule == "stepped":
            return peak * self.decay ** max(epoch - self.steady_epochs, 0)
        progress = (epoch - 1 + done) / self.epochs
        if progress < self.warmup:
            return peak * (_FIRST_RATE_SHARE + (1 - _FIRST_RATE_SHARE) * progress / self.warmup)
        last = min(_LAST_RATE, peak)
        return (
            last + (peak - last) * math.cos(math.pi / 2 * (progress - self.warmup) / (1 - self.warmup)) ** 2
        )


@dataclass(frozen=True)
class QuantileRecipe(Recipe):
    """How TimeSSM is trained. The defaults are its `default` preset. docs/timessm.md describes each field."""

    learning_rate: float = 3e-3
    epochs: int = 8
    patience: int = 8
    loss: Literal["pinball"] = "pinball"  # type: ignore[assignment]
    schedule: Literal["stepped", "cosine"] = "cosine"
    beta2: float = 0.95
    weight_decay: float = 0.02
    gradient_clip: float = 1.0
    epoch_samples: int = 6400
    validation_samples: int = 4096
    rates: tuple[float, ...] = (0.25, 0.5, 1.0, 2.0, 4.0)
    rate_probability: float = 0.0
    rate_per_sample: bool = False
    crop_probability: float = 0.0
    noise_probability: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("rates", min(self.rates) > 0, "positive numbers")
        for name in ("rate_probability", "crop_probability", "noise_probability"):
            self.require(name, 0 <= getattr(self, name) <= 1, f"0 <= {name} <= 1")


@dataclass(frozen=True)
class Preset:
    """A recipe, and the settings in which a model differs from its configuration's defaults."""

    settings: Mapping[str, Any] = field(default_factory=dict)
    recipe: Recipe = field(default_factory=Recipe)
    lookback: int = 96


@dataclass(frozen=True)
class Family:
    """A model class with its configuration class and presets."""

    model: Callable[[Any], nn.Module]
    config: type[Settings]
    presets: Mapping[str, Preset]
    univariate: bool = False  # Each variate is a sample of its own, so one model fits any number of them.


FAMILIES = {
    "decompssm": Family(
        DecompSSM,
        DecompSSMConfig,
        {
            "default": Preset(),
            # The command-line defaults of the authors' code.
            "authors": Preset(
                {
                    "width": 512,
                    "trend_steps": (1e-2, 1e-1),
                    "residual_steps": (1e-4, 1e-3),
                    "predictor_input": "mean",
                    "variance_epsilon": 1e-5,
                },
                Recipe(learning_rate=1e-4),
            ),
        },
    ),
    "dtmamba": Family(DTMamba, DTMambaConfig, {"default": Preset()}),
    "timessm": Family(
        TimeSSM,
        TimeSSMConfig,
        {
            "default": Preset(recipe=QuantileRecipe()),
            # The released size, and the first stage of its training.
            "published": Preset(
                {"width": 192, "blocks": 6, "state": 32, "heads": 4, "head_width": 1536, "dropout": 0.1},
                QuantileRecipe(
                    learning_rate=3e-4,
                    warmup=1 / 3,
                    batch_size=128,
                    epoch_samples=12_800,
                    rate_probability=0.5,
                    crop_probability=0.5,
                    noise_probability=0.1,
                ),
                lookback=1024,
            ),
        },
        univariate=True,
    ),
}


def configure(model: str, preset: str = "default", /, **settings: Any) -> tuple[Any, Recipe]:
    """A preset's configuration and recipe, with `settings` replacing fields of either.

    config, recipe = configure("decompssm", "authors", lookback=96, horizon=96, variates=21)
    """
    check_choice("model", model, FAMILIES)
    family = FAMILIES[model]
    check_choice("preset", preset, family.presets)
    start = family.presets[preset]
    recipe = vars(start.recipe)
    settings.setdefault("lookback", start.lookback)
    if family.univariate:
        settings.pop("variates", None)
    for name in settings:
        check_choice("setting", name, [*(each.name for each in fields(family.config)), *recipe])
    for_model = {name: value for name, value in settings.items() if name not in recipe}
    for_recipe = {name: value for name, value in settings.items() if name in recipe}
    return family.config(**{**start.settings, **for_model}), replace(start.recipe, **for_recipe)
