"""TimeSSM at its published size, against the same model on the usual S4D code."""

import copy
import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor, nn

from bench.cases import s4d_conv, usual_s4d
from bench.cases.forecaster import as_contender
from bench.cases.usual_s4d import MOST_RATES, Rates
from bench.contest import OURS, Case, Contender, Contest, Setting, Target, autocast
from ssmkernels.forecasting.windows import Batch
from ssmkernels.models import TimeSSM
from ssmkernels.models.recipes import configure

# Random rates and contexts would make each step a different amount of work.
_NO_DRAWS = {"rate_probability": 0.0, "crop_probability": 0.0, "noise_probability": 0.0}


class _UsualLayer(nn.Module):
    def __init__(self, ours: nn.Module, rates: Rates) -> None:
        super().__init__()
        self.ours: Any = ours
        self.rates = rates

    def forward(self, u: Tensor, rate: Tensor | float, gate: Tensor) -> Tensor:
        ours = self.ours
        A = torch.complex(-ours.log_a_re.exp(), ours.a_im)
        C = torch.complex(ours.C_re, ours.C_im) * torch.complex(ours.B_re, ours.B_im)
        with torch.autocast(u.device.type, enabled=False):
            return usual_s4d.convolve(self.rates, u.mT, gate.mT, A, C, ours.log_dt.exp(), ours.D).mT


def _build(train: bool, setting: Setting) -> Contest:
    (batch, context, horizon, count), device, _ = setting
    config, recipe = configure("timessm", "published", lookback=context, horizon=horizon, **_NO_DRAWS)
    start, rates = TimeSSM(config).to(device).train(train), Rates.in_turn(count, batch, device)
    history, target = (torch.randn(batch, steps, 1, device=device) for steps in (context, horizon))
    data, rate = Batch(history, target, torch.ones_like(target, dtype=torch.bool)), rates.as_argument()

    def contender(model: Any) -> Contender:
        at_any_rate = autocast(setting)(model.forecast)
        model.forecast = lambda x, n, *_: at_any_rate(x, n, rate)
        forecast = functools.partial(model.forecast, history[..., 0], horizon)
        forward = torch.no_grad()(lambda: forecast().quantiles)

        def results() -> list[Tensor]:
            model.eval()
            fan, leaves = forecast().normalized, [model.future_token, model.blocks[0].in_proj.weight]
            model.train()
            return [fan, *torch.autograd.grad(fan.square().mean(), leaves)]

        if train:
            return as_contender(model, recipe, data, forward, results)
        return Contender(forward, None, lambda: [forward()])

    def usual() -> Contender:
        filters = config.blocks * count
        usual_s4d.require_room(context + horizon, config.expand * config.width, config.state, filters, device)
        model: Any = copy.deepcopy(start)
        for block in model.blocks:
            block.ssm = _UsualLayer(block.ssm, rates)
        return contender(model)

    return Contest({OURS: lambda: contender(copy.deepcopy(start)), usual_s4d.NAME: usual})


CASE = Case(
    "TimeSSM",
    axes="batch, context, horizon, rates",
    shapes={"cpu": [(4, 1024, 256, 1)], "cuda": [(128, 1024, 256, 1)]},
    tiny_shape=(1, 3, 2, 1),
    largest_random_shape=(8, 1024, 256, 1),
    build=functools.partial(_build, True),
    targets={"cpu": Target(10, most_over_products=2), "cuda": Target(3)},
    make_possible=s4d_conv.CASE.make_possible,
    ops=s4d_conv.CASE.ops,
    brief=True,
)

WITH_RATES = dataclasses.replace(
    CASE,
    name="TimeSSM_rates",
    shapes={"cpu": [(MOST_RATES, 128, 96, MOST_RATES)], "cuda": [(128, 1024, 256, MOST_RATES)]},
    tiny_shape=(2, 3, 2, 2),
    largest_random_shape=(24, 256, 256, MOST_RATES),
    targets={"cpu": CASE.targets["cpu"], "cuda": Target(6)},
    notes={"cpu": "The window is short, since at 1,024 + 256 the usual code would keep 9 GB of powers."},
)

FORECAST = dataclasses.replace(
    CASE,
    name="TimeSSM.forecast",
    shapes={"cpu": [(1, 1024, 96, 1)], "cuda": [(1, 1024, 96, 1)]},
    largest_random_shape=(1, 1024, 900, 1),
    build=functools.partial(_build, False),
    targets={"cpu": Target(40), "cuda": Target(5)},
)
