"""`nn.S5` with a step size for each token, against s5-pytorch with the same weights."""

import torch
from torch import Tensor, nn

import ssmkernels
from bench.contest import OURS, Case, Contender, Contest, Setting, Target, autocast, differentiated

_SHORT = [(32, 7, 512, 64), (32, 21, 512, 64), (32, 321, 512, 64)]


def as_s5_pytorch(layer: ssmkernels.nn.S5) -> nn.Module:
    """s5-pytorch's layer with a copy of our layer's weights."""
    import s5

    peer = s5.S5(layer.width, len(layer.seq.Lambda), bidir=layer.seq.bidir)
    peer.load_state_dict(layer.state_dict())
    return peer.to(layer.seq.D.device)


def build(setting: Setting) -> Contest:
    (batch, length, width, state), device, dtype = setting
    layer = ssmkernels.nn.S5(width, state).to(device)
    signal, d_out = torch.randn(2, batch, length, width, device=device)
    scale = torch.rand(batch, length, device=device) + 0.5

    def contender(module: nn.Module, precision: torch.dtype) -> Contender:
        def function(signal: Tensor, scale: Tensor) -> Tensor:
            with autocast(setting._replace(dtype=precision)):
                return module(signal, scale)

        parameters = [parameter for _, parameter in sorted(module.named_parameters())]
        return differentiated(function, [signal.to(precision), scale], d_out.to(precision), parameters)

    # The peer computes in complex64 whatever it is given, so it always gets float32.
    return Contest(
        {
            OURS: lambda: contender(layer, dtype),
            "s5-pytorch": lambda: contender(as_s5_pytorch(layer), torch.float32),
        }
    )


CASE = Case(
    "nn.S5",
    axes="batch, length, width, state",
    # s5-pytorch holds several (batch, length, state, width) tensors, 34 GB each at batch 16 and length 4096.
    shapes={
        "cpu": [*_SHORT[:2], (8, 321, 512, 64), (1, 4096, 256, 256), (1, 16384, 128, 64)],
        "cuda": [*_SHORT, (4, 4096, 256, 256), (2, 16384, 128, 64)],
    },
    tiny_shape=(1, 5, 6, 4),
    largest_random_shape=(16, 500, 400, 100),
    build=build,
    targets={"cpu": Target(80), "cuda": Target(10)},
    ops=["s5_scan"],
)
