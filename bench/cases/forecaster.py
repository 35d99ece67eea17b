"""A forecaster's training step, with Adam, as a contender."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bench.contest import Contender, Setting, autocast
from ssmkernels.forecasting.step import TrainingStep
from ssmkernels.forecasting.windows import Batch
from ssmkernels.models.recipes import Recipe

WINDOW = {"lookback": 96, "horizon": 96}


def make_batch(setting: Setting) -> Batch:
    batch, variates = setting.shape
    history, target = (
        torch.randn(batch, steps, variates, device=setting.device) for steps in WINDOW.values()
    )
    return Batch(history, target, torch.ones_like(target, dtype=torch.bool))


def in_training(model: Any, recipe: Recipe, data: Batch, setting: Setting) -> Contender:
    history, target, _ = data
    precision = autocast(setting)
    model.forecast_with_auxiliary_loss = precision(model.forecast_with_auxiliary_loss)

    def forward() -> Tensor:
        with torch.no_grad(), precision:
            forecast = model.eval()(history)
        model.train()
        return forecast

    def results() -> list[Tensor]:
        probe = history.clone().requires_grad_()
        forecast, auxiliary = model.eval().forecast_with_auxiliary_loss(probe)
        model.train()
        return [forecast, auxiliary, *torch.autograd.grad((forecast * target).mean() + auxiliary, probe)]

    return as_contender(model, recipe, data, forward, results)


def as_contender(
    model: Any, recipe: Recipe, data: Batch, forward: Callable[[], Any], results: Callable[[], list[Tensor]]
) -> Contender:
    def stepper(cuda_graph: bool) -> Callable[[], Tensor]:
        step = TrainingStep(model, recipe, cuda_graph=cuda_graph)
        return lambda: step(data)

    return Contender(forward, stepper(False), results, graphed=lambda: stepper(True))
