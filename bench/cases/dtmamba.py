"""A training step of DTMamba, with Adam, against the same model on a peer's layer."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from bench.cases import mamba_layer
from bench.cases.forecaster import WINDOW, in_training, make_batch
from bench.contest import OURS, Case, Contender, Contest, Setting, Target, require_memory
from ssmkernels.models import DTMamba
from ssmkernels.models.recipes import configure

# About the most that the model holds on mambapy, for each variate of each sample.
_MAMBAPY_BYTES = 4e6


def _build(transpose_twin: bool, setting: Setting) -> Contest:
    batch, variates = setting.shape
    config, recipe = configure("dtmamba", **WINDOW, variates=variates, transpose_twin=transpose_twin)
    start, data = DTMamba(config).to(setting.device), make_batch(setting)

    def on_peer(convert: Callable[[Any], nn.Module]) -> Contender:
        require_memory(_MAMBAPY_BYTES * batch * variates, setting.device)
        model: Any = copy.deepcopy(start)
        for block in model.blocks:
            block.mamba, block.twin = convert(block.mamba), convert(block.twin)
        return in_training(model, recipe, data, setting)

    peers = mamba_layer.peers_on(setting.device)
    return Contest(
        {
            OURS: lambda: in_training(copy.deepcopy(start), recipe, data, setting),
            **{name: functools.partial(on_peer, convert) for name, convert in peers.items()},
        }
    )


CASE = Case(
    "DTMamba",
    axes="batch, variates",
    # At batch 32 and 321 variates, the model on mambapy would need 40 GB.
    shapes={"cpu": [(32, 7), (32, 21), (2, 321)], "cuda": [(32, 7), (32, 21), (32, 321)]},
    tiny_shape=(1, 2),
    largest_random_shape=(32, 40),
    build=functools.partial(_build, False),
    targets={"cpu": Target(10), "cuda": Target(3)},
    ops=mamba_layer.CASE.ops,
)

WITH_TRANSPOSED_TWIN = dataclasses.replace(
    CASE,
    name="DTMamba_transposed_twin",
    shapes={"cpu": [(32, 21)], "cuda": [(32, 21)]},
    build=functools.partial(_build, True),
    targets={"cpu": Target(), "cuda": Target()},
)
