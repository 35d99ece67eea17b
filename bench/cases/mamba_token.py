"""One token through one `nn.Mamba` layer with its cache, against a peer's layer with the same weights."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bench.cases.mamba_layer import as_mamba_ssm, with_weights_of
from bench.contest import OURS, Case, Contender, Contest, Setting, Target
from ssmkernels.nn import Mamba

_Decoder = Callable[[Tensor], Tensor]


def _by_steps(layer: Any) -> _Decoder:
    states = layer.allocate_inference_cache(1, 1)
    return lambda token: layer.step(token, *states)[0]


def _by_transformers(layer: Mamba) -> _Decoder:
    from transformers import DynamicCache, MambaConfig
    from transformers.models.mamba.modeling_mamba import MambaMixer

    config = MambaConfig(hidden_size=layer.d_model, state_size=layer.d_state, num_hidden_layers=1)
    mixer, cache = with_weights_of(layer, MambaMixer(config, 0)).eval(), DynamicCache(config=config)
    return lambda token: mixer(token, cache)


def build(setting: Setting) -> Contest:
    (width, state), device, dtype = setting
    layer = Mamba(width, state, device=device, dtype=dtype).eval()
    tokens = torch.randn(6, 1, 1, width, device=device, dtype=dtype).unbind()

    def contender(decode: _Decoder) -> Contender:
        # The first token fills transformers' cache, and the rest are more than the convolution remembers.
        stream = itertools.cycle(tokens)

        @torch.no_grad()
        def forward() -> Tensor:
            return decode(next(stream))

        return Contender(forward, None, lambda: [forward() for _ in tokens])

    contenders = {OURS: lambda: contender(_by_steps(layer))}
    if device.type == "cuda":
        contenders["mamba-ssm"] = lambda: contender(_by_steps(as_mamba_ssm(layer)))
    else:
        contenders["transformers"] = lambda: contender(_by_transformers(layer))
    return Contest(contenders, moved_bytes=sum(parameter.nbytes for parameter in layer.parameters()))


_SHAPES = [(256, 16), (768, 16), (2048, 16)]
CASE = Case(
    "nn.Mamba.step",
    axes="d_model, state",
    shapes={"cpu": _SHAPES, "cuda": _SHAPES},
    tiny_shape=(4, 3),
    largest_random_shape=(2500, 64),
    build=build,
    targets={"cpu": Target(3), "cuda": Target(1.5, graphs_only=True)},
    ops=["mamba_token", "causal_conv1d_update", "selective_state_update"],
)
