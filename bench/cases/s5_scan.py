"""`s5_scan` with a step size for each token, without the projections."""

import functools
import math

import torch
from torch import Tensor

import ssmkernels
from bench.cases import s5_scan_peers
from bench.contest import OURS, Case, Contest, Setting, Target, differentiated
from ssmkernels.nn import s5_init

SHAPES = [(32, 7, 64), (32, 21, 64), (32, 321, 64), (16, 4096, 256), (2, 16384, 64)]


def make_inputs(setting: Setting) -> tuple[list[Tensor], Tensor]:
    """x, Lambda, step and step_scale as a fresh S5 layer would pass them, and a gradient for the output."""
    (batch, length, state), device, dtype = setting
    x, d_out = (torch.randn(batch, length, state, 2, device=device, dtype=dtype) for _ in range(2))
    Lambda = s5_init.hippo_modes(state, math.gcd(state, max(1, state // 64)))[0]
    step = s5_init.log_steps(state, 1e-3, 1e-1).exp()
    return [x, Lambda.to(device), step.to(device), torch.rand(batch, length, device=device) + 0.5], d_out


def build(setting: Setting) -> Contest:
    inputs, d_out = make_inputs(setting)
    contenders: dict[str, s5_scan_peers.Peer] = {
        OURS: functools.partial(differentiated, ssmkernels.s5_scan),
        **s5_scan_peers.for_setting(setting),
    }
    return Contest(
        {name: functools.partial(make, inputs, d_out) for name, make in contenders.items()},
        # Forward reads x and writes h; backward reads x and h's gradient, and writes x's.
        moved_bytes=5 * d_out.nbytes,
        tensor_bytes=2 * (d_out.nbytes + sum(tensor.nbytes for tensor in inputs)),
    )


CASE = Case(
    "s5_scan",
    axes="batch, length, state",
    shapes={"cpu": SHAPES, "cuda": SHAPES},
    tiny_shape=(1, 5, 4),
    largest_random_shape=(64, 2000, 200),
    build=build,
    targets={"cpu": Target(8, 3), "cuda": Target(3, 1.5, bandwidth_share={(16, 4096, 256): 0.75})},
    ops=["s5_scan"],
    compiles=True,
)
