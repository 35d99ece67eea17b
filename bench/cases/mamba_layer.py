"""Forward with backward of `nn.Mamba`, against its matrix products and a peer's layer."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench import upstream
from bench.cases.selective_scan import SHAPES as SCAN_SHAPES
from bench.cases.selective_scan_peers import mambapy_bytes
from bench.contest import (
    OURS,
    Case,
    Contender,
    Contest,
    Setting,
    Target,
    autocast,
    differentiated,
    require_memory,
)
from ssmkernels.nn import Mamba

# The layers whose scans have the first four of the scan's shapes.
_SHAPES = [(batch, length, channels // 2, state) for batch, length, channels, state in SCAN_SHAPES[:4]]
_CPU_BATCHES = [1, 1, 16, 2]


def with_weights_of(layer: Mamba, peer: nn.Module) -> nn.Module:
    peer.load_state_dict({name: tensor.clone() for name, tensor in layer.state_dict().items()}, assign=True)
    return peer


def as_mamba_ssm(layer: Mamba) -> nn.Module:
    peer = upstream.load(layer.D.device).Mamba(layer.d_model, layer.d_state, layer.d_conv, layer.expand)
    return with_weights_of(layer, peer)


def as_mambapy(layer: Mamba, parallel: bool = True) -> nn.Module:
    from mambapy.mamba import MambaBlock, MambaConfig

    sizes = {"d_state": layer.d_state, "d_conv": layer.d_conv, "expand_factor": layer.expand}
    return with_weights_of(layer, MambaBlock(MambaConfig(layer.d_model, 1, **sizes, pscan=parallel)))


def peers_on(device: torch.device) -> dict[str, Callable[[Mamba], nn.Module]]:
    return {"mamba-ssm": as_mamba_ssm} if device.type == "cuda" else {"mambapy": as_mambapy}


def _projections(layer: Mamba, tokens: Tensor) -> Tensor:
    """The layer's four linear maps, joined so that each needs both of its gradients."""
    x, z = F.linear(tokens, layer.in_proj.weight).chunk(2, -1)
    low_rank = F.linear(x.contiguous(), layer.x_proj.weight)[..., : layer.dt_rank]
    return F.linear(F.linear(low_rank.contiguous(), layer.dt_proj.weight) + z, layer.out_proj.weight)


def build(setting: Setting) -> Contest:
    (batch, length, width, state), device, dtype = setting
    layer = Mamba(width, state, device=device)
    tokens, d_out = torch.randn(2, batch, length, width, device=device, dtype=dtype)

    def contender(module: nn.Module) -> Contender:
        parameters = [parameter for _, parameter in sorted(module.named_parameters())]
        return differentiated(autocast(setting)(module.forward), [tokens], d_out, parameters)

    def peer(convert: Callable[[Mamba], nn.Module]) -> Contender:
        require_memory(mambapy_bytes(batch, length, layer.d_inner, state), device)
        return contender(convert(layer))

    weights = [part.weight for part in (layer.in_proj, layer.x_proj, layer.dt_proj, layer.out_proj)]
    projections = autocast(setting)(functools.partial(_projections, layer))
    peers = {name: functools.partial(peer, convert) for name, convert in peers_on(device).items()}
    return Contest(
        {OURS: lambda: contender(layer), **peers},
        products=differentiated(projections, [tokens], d_out, weights).train,
    )


CASE = Case(
    "nn.Mamba",
    axes="batch, length, d_model, state",
    shapes={
        "cpu": [(batch, *shape[1:]) for batch, shape in zip(_CPU_BATCHES, _SHAPES, strict=True)],
        "cuda": _SHAPES,
    },
    tiny_shape=(2, 5, 4, 3),
    largest_random_shape=(16, 1000, 500, 64),
    build=build,
    targets={"cpu": Target(mean_over_products=1.35), "cuda": Target(1.4)},
    ops=["selective_scan", "causal_conv1d"],
)
