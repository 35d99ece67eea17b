import math

import pytest
import torch

from ssmkernels.forecasting.training import DivergenceError, evaluate, fit
from ssmkernels.forecasting.windows import Panel, Windows
from ssmkernels.models.recipes import Recipe


class Level(torch.nn.Module):
    """Forecasts one learned number. Under MAE, each Adam step moves it by exactly the learning rate."""

    def __init__(self):
        super().__init__()
        self.level = torch.nn.Parameter(torch.zeros(()))
        self.trained_on = []

    def forward(self, history):
        assert not self.training
        return self.level.expand(len(history), 1, 1)

    def forecast_with_auxiliary_loss(self, history):
        assert self.training
        self.trained_on += history.flatten().tolist()
        return self.level.expand(len(history), 1, 1), 0


def windows_of(values):
    return Windows(
        Panel([torch.tensor(values)[:, None].float()]), [range(len(values))], lookback=1, horizon=1
    )


def test_stops_after_its_patience_and_restores_the_best_weights(accelerator):
    model, validation = Level(), windows_of([2, 2])
    recipe = Recipe(learning_rate=1, decay=1, epochs=10, patience=3, loss="mae")
    result = fit(model, windows_of([100, 100]), validation, recipe, accelerator, seed=0)
    assert result.validation_mse == pytest.approx([1, 0, 1, 4, 9], abs=1e-4)
    assert result.best_epoch == 2
    assert model.level.item() == pytest.approx(2)
    assert evaluate(model, validation, recipe, accelerator).mse == min(result.validation_mse)


def test_the_learning_rate_follows_the_recipe(accelerator):
    model, far = Level(), windows_of([100, 100])
    fit(model, far, far, Recipe(learning_rate=1, epochs=4, loss="mae"), accelerator, seed=0)
    assert model.level.item() == pytest.approx(1 + 1 + 0.5 + 0.25)


def test_each_epoch_sees_every_window_once_in_a_new_order(accelerator):
    model, windows = Level(), windows_of(range(34))
    fit(model, windows, windows, Recipe(epochs=2), accelerator, seed=0)
    first, second = model.trained_on[:33], model.trained_on[33:]
    assert sorted(first) == sorted(second) == list(range(33))
    assert first != second


def test_a_cosine_schedule_changes_the_rate_at_every_step(accelerator):
    model, far = Level(), windows_of([100] * 5)
    recipe = Recipe(learning_rate=1, epochs=1, batch_size=1, loss="mae", schedule="cosine", warmup=0.5)
    fit(model, far, far, recipe, accelerator, seed=0)
    assert model.level.item() == pytest.approx(0.01 + 0.505 + 1 + 0.5, abs=1e-4)


def test_limits_draw_new_windows_for_each_epoch_and_fixed_observed_ones_for_validation(accelerator):
    model, validation = Level(), windows_of([*range(20), *[math.nan] * 500])
    recipe = Recipe(learning_rate=1e-12, epochs=2, epoch_samples=10, validation_samples=3)
    first, second = fit(model, windows_of(range(100)), validation, recipe, accelerator, seed=0).validation
    assert len(model.trained_on) == 20 and len(set(model.trained_on)) > 10
    assert (first.windows, first.naive_mae) == (3, 1)
    assert first.mse == pytest.approx(second.mse)


@pytest.mark.parametrize("learning_rate", [1e4, 1e38], ids=["finite", "overflowing"])
def test_divergence_is_an_error(accelerator, learning_rate):
    windows = windows_of([1, 1])
    with pytest.raises(DivergenceError, match="diverged in epoch 1"):
        fit(Level(), windows, windows, Recipe(learning_rate=learning_rate), accelerator, seed=0)
