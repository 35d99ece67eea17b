"""`selective_scan_fn` as a Mamba layer calls it: gated, with D, the bias and softplus."""

import dataclasses
import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

import ssmkernels
from bench.cases import selective_scan_peers as peers
from bench.cases.layouts import CHANNEL_LAST, with_strides
from bench.contest import OURS, Case, Contest, Setting, Target, differentiated, variant

SHAPES = [
    (8, 2048, 2048, 16),
    (1, 8192, 1536, 16),
    (64, 197, 768, 16),
    (32, 321, 1024, 64),
    (672, 256, 1, 256),
]
# At these batches the fastest peer trains in up to a second on two cores, and the loops fit in memory.
_CPU_BATCHES = [2, 1, 64, 8, 672]
_TRITON = variant("Triton alone")


def make_inputs(setting: Setting) -> tuple[list[Tensor], Tensor]:
    """u, delta, A, B, C, D, z and delta_bias, time last, at a fresh layer's scales; and out's gradient."""
    (batch, length, channels, state), device, dtype = setting
    u, delta, z, d_out = (torch.randn(batch, channels, length, device=device, dtype=dtype) for _ in range(4))
    B, C = (torch.randn(batch, state, length, device=device, dtype=dtype) for _ in range(2))
    A = -torch.arange(1, state + 1, device=device) * (0.5 + torch.rand(channels, state, device=device))
    bias = torch.empty(channels, device=device).uniform_(math.log(1e-3), math.log(1e-1))
    return [u, delta.mul_(0.5), A, B, C, torch.randn_like(bias), z, bias], d_out


def _ours(*inputs: Tensor) -> Tensor:
    return ssmkernels.selective_scan_fn(*inputs, delta_softplus=True)  # type: ignore[misc, arg-type]


def _on_triton(*inputs: Tensor) -> Tensor:
    with ssmkernels.backend("triton"):
        return _ours(*inputs)


def _build(find_peers: Callable[[Setting], dict[str, peers.Peer]], setting: Setting) -> Contest:
    inputs, d_out = make_inputs(setting)
    contenders: dict[str, peers.Peer] = {OURS: functools.partial(differentiated, _ours)}
    if setting.shape[1] > 1:
        contenders[variant("channel-last")] = functools.partial(with_strides, _ours, CHANNEL_LAST)
    if setting.device.type == "cuda":
        contenders[_TRITON] = functools.partial(differentiated, _on_triton)
    contenders |= find_peers(setting)
    input_bytes = sum(tensor.nbytes for tensor in inputs)
    return Contest(
        {name: functools.partial(make, inputs, d_out) for name, make in contenders.items()},
        # Both passes read the inputs and move out or its gradient, and backward writes the inputs' gradients.
        moved_bytes=3 * input_bytes + 2 * d_out.nbytes,
        tensor_bytes=2 * (input_bytes + d_out.nbytes),
        state_updates=math.prod(setting.shape),
    )


CASE = Case(
    "selective_scan",
    axes="batch, length, channels, state",
    shapes={
        "cpu": [(batch, *shape[1:]) for batch, shape in zip(_CPU_BATCHES, SHAPES, strict=True)],
        "cuda": SHAPES,
    },
    tiny_shape=(2, 5, 3, 4),
    largest_random_shape=(16, 1000, 1000, 64),
    build=functools.partial(_build, peers.for_sequences),
    targets={
        "cpu": Target(30, 10, most_bytes_per_update=0.6, forward=Target(12, 5)),
        "cuda": Target(
            2.5,
            1.3,
            most_bytes_per_update=0.6,
            variants={_TRITON: 1},
            forward=Target(2, 1, variants={_TRITON: 1}),
        ),
    },
    ops=["selective_scan"],
)

_LEVEL = Target(1, most_bytes_per_update=0.6, forward=Target(1))
AT_LENGTH_1 = dataclasses.replace(
    CASE,
    name="selective_scan_length_1",
    shapes=dict.fromkeys(("cpu", "cuda"), ((10272, 1, 256, 256),)),
    tiny_shape=(2, 1, 3, 4),
    largest_random_shape=(10000, 1, 500, 256),
    build=functools.partial(_build, peers.for_one_token),
    targets={"cpu": _LEVEL, "cuda": _LEVEL},
    compiles=True,
)
