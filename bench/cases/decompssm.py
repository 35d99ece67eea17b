"""A training step of DecompSSM's `authors` preset, with Adam, against the same model on s5-pytorch."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from bench.cases.s5_layer import as_s5_pytorch
from bench.contest import OURS, Case, Contender, Contest, Setting, Target
from ssmkernels.forecasting.step import TrainingStep
from ssmkernels.forecasting.windows import Batch
from ssmkernels.models import DecompSSM
from ssmkernels.models.recipes import configure

_LOOKBACK = _HORIZON = 96


class _BranchesOnS5Pytorch(nn.Module):
    def __init__(self, ours: Any) -> None:
        super().__init__()
        branches = [ours.trend, ours.seasonal, ours.residual]
        for branch in branches:
            branch.s5 = as_s5_pytorch(branch.s5)
        self.branches: Any = nn.ModuleList(branches)

    def forward(self, embedded: Tensor) -> list[Tensor]:
        return [self._run(branch, branch.prepare(embedded)) for branch in self.branches]

    @staticmethod
    def _run(branch: Any, tokens: Tensor) -> Tensor:
        return branch.finish(branch.s5(tokens.float(), branch.step_predictor(tokens).float()))


def build(setting: Setting) -> Contest:
    (batch, variates), device, dtype = setting
    config, recipe = configure(
        "decompssm", "authors", lookback=_LOOKBACK, horizon=_HORIZON, variates=variates
    )
    start = DecompSSM(config).to(device)
    history, target = (torch.randn(batch, steps, variates, device=device) for steps in (_LOOKBACK, _HORIZON))
    data = Batch(history, target, torch.ones_like(target, dtype=torch.bool))

    def contender(on_peer: bool) -> Contender:
        model: Any = copy.deepcopy(start)
        if on_peer:
            model.branches = _BranchesOnS5Pytorch(model.branches)
        autocast = torch.autocast(device.type, dtype, dtype != torch.float32, cache_enabled=False)
        model.forecast_with_auxiliary_loss = autocast(model.forecast_with_auxiliary_loss)

        def forward() -> Tensor:
            with torch.no_grad(), autocast:
                forecast = model.eval()(history)
            model.train()
            return forecast

        def results() -> list[Tensor]:
            probe = history.clone().requires_grad_()
            forecast, auxiliary = model.eval().forecast_with_auxiliary_loss(probe)
            model.train()
            return [forecast, auxiliary, *torch.autograd.grad((forecast * target).mean() + auxiliary, probe)]

        def stepper(cuda_graph: bool) -> Callable[[], Tensor]:
            step = TrainingStep(model, recipe, cuda_graph=cuda_graph)
            return lambda: step(data)

        return Contender(forward, stepper(False), results, graphed=lambda: stepper(True))

    return Contest({OURS: lambda: contender(on_peer=False), "s5-pytorch": lambda: contender(on_peer=True)})


CASE = Case(
    "DecompSSM",
    axes="batch, variates",
    shapes={"cpu": [(32, 21), (32, 321)], "cuda": [(32, 21), (32, 321)]},
    tiny_shape=(1, 2),
    largest_random_shape=(48, 100),
    build=build,
    targets={"cpu": Target(15, 15, most_over_products=1.6), "cuda": Target(10, 10)},
    ops=["s5_scan"],
)
