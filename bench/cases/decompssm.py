"""A training step of DecompSSM's `authors` preset, with Adam, against the same model on s5-pytorch."""

import copy
from typing import Any

from torch import Tensor, nn

from bench.cases.forecaster import WINDOW, in_training, make_batch
from bench.cases.s5_layer import as_s5_pytorch
from bench.contest import OURS, Case, Contender, Contest, Setting, Target
from ssmkernels.models import DecompSSM
from ssmkernels.models.recipes import configure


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
    config, recipe = configure("decompssm", "authors", **WINDOW, variates=setting.shape[1])
    start, data = DecompSSM(config).to(setting.device), make_batch(setting)

    def contender(on_peer: bool) -> Contender:
        model: Any = copy.deepcopy(start)
        if on_peer:
            model.branches = _BranchesOnS5Pytorch(model.branches)
        return in_training(model, recipe, data, setting)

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
