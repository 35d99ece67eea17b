"""The models that `ssmkernels train` knows, each with its named presets of settings and training recipe."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from torch import nn

from ssmkernels.models.decompssm import DecompSSM
from ssmkernels.models.decompssm_config import DecompSSMConfig
from ssmkernels.models.dtmamba import DTMamba
from ssmkernels.models.dtmamba_config import DTMambaConfig
from ssmkernels.models.settings import Settings
from ssmkernels.ops.checks import check_choice


@dataclass(frozen=True)
class Recipe(Settings):
    """How a model is trained with Adam. docs/training.md describes each field."""

    learning_rate: float = 1e-3
    steady_epochs: int = 2
    decay: float = 0.5
    epochs: int = 10
    patience: int = 3
    batch_size: int = 32
    loss: Literal["mse", "mae"] = "mse"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_at_least(1, "steady_epochs", "epochs", "patience", "batch_size")
        self.require("learning_rate", self.learning_rate > 0, "a positive number")
        self.require("decay", 0 < self.decay <= 1, "0 < decay <= 1")

    def learning_rate_in(self, epoch: int) -> float:
        """The rate in an epoch, counted from 1."""
        return self.learning_rate * self.decay ** max(epoch - self.steady_epochs, 0)


@dataclass(frozen=True)
class Preset:
    """A recipe, and the settings in which a model differs from its configuration's defaults."""

    settings: Mapping[str, Any] = field(default_factory=dict)
    recipe: Recipe = field(default_factory=Recipe)


@dataclass(frozen=True)
class Family:
    """A model class with its configuration class and presets."""

    model: Callable[[Any], nn.Module]
    config: type[Settings]
    presets: Mapping[str, Preset]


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
    for name in settings:
        check_choice("setting", name, [*(each.name for each in fields(family.config)), *recipe])
    for_model = {name: value for name, value in settings.items() if name not in recipe}
    for_recipe = {name: value for name, value in settings.items() if name in recipe}
    return family.config(**{**start.settings, **for_model}), Recipe(**{**recipe, **for_recipe})
