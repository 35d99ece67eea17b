"""`causal_conv1d_fn` as a Mamba layer calls it: width 4, with a bias and SiLU."""

import functools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

import ssmkernels
from bench import upstream
from bench.cases.layouts import CHANNEL_LAST, TIME_LAST, Order, with_axes, with_strides
from bench.cases.selective_scan import SHAPES as SCAN_SHAPES
from bench.contest import OURS, Case, Contender, Contest, Setting, Target, compiled, variant

WIDTH = 4
_SHAPES = [shape[:3] for shape in SCAN_SHAPES[:3]]
_CHANNEL_LAST = variant("channel-last")


def _conv1d(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.silu(
        F.conv1d(x, weight[:, None], bias, padding=WIDTH - 1, groups=len(weight))[..., : x.shape[2]]
    )


def _conv2d(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`F.conv1d` would copy a channel-last input to time-last, where `F.conv2d` has a kernel for it."""
    out = F.conv2d(
        x.mT[:, None].permute(0, 3, 1, 2), weight[:, None, None], bias, 1, (0, WIDTH - 1), 1, len(weight)
    )
    return F.silu(out[:, :, 0, : x.shape[2]])


def _shifted_sum(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """On (batch, length, channels), in a form that the compiler fuses."""
    padded, taps = F.pad(x, (0, 0, WIDTH - 1, 0)), weight.T.contiguous().unbind()
    return F.silu(sum((tap * padded[:, k : k + x.shape[1]] for k, tap in enumerate(taps)), bias))


def _causal_conv1d(order: Order, inputs: Sequence[Tensor], d_out: Tensor) -> Contender:
    convolve = upstream.load(d_out.device).causal_conv1d_fn
    return with_strides(functools.partial(convolve, activation="silu"), order, inputs, d_out)


def build(setting: Setting) -> Contest:
    (batch, length, channels), device, dtype = setting
    x, d_out = (torch.randn(batch, channels, length, device=device, dtype=dtype) for _ in range(2))
    inputs = [x, torch.randn(channels, WIDTH, device=device) / 2, torch.randn(channels, device=device)]
    ours = functools.partial(ssmkernels.causal_conv1d_fn, activation="silu")
    contenders: dict[str, Callable[..., Contender]] = {
        OURS: functools.partial(with_strides, ours, TIME_LAST),
        _CHANNEL_LAST: functools.partial(with_strides, ours, CHANNEL_LAST),
    }
    if device.type == "cuda":
        contenders["causal-conv1d"] = functools.partial(_causal_conv1d, TIME_LAST)
        contenders["causal-conv1d, channel-last"] = functools.partial(_causal_conv1d, CHANNEL_LAST)
    else:
        contenders["F.conv1d"] = functools.partial(with_strides, _conv1d, TIME_LAST)
        contenders["F.conv2d, channel-last"] = functools.partial(with_strides, _conv2d, CHANNEL_LAST)
        contenders["shifted sum, compiled"] = functools.partial(
            with_axes, compiled(_shifted_sum), CHANNEL_LAST
        )
    return Contest(
        {name: functools.partial(make, inputs, d_out) for name, make in contenders.items()},
        # Forward reads x and writes out; backward reads x and out's gradient, and writes x's.
        moved_bytes=5 * x.nbytes,
    )


CASE = Case(
    "causal_conv1d",
    axes="batch, length, channels",
    shapes={"cpu": _SHAPES, "cuda": _SHAPES},
    tiny_shape=(2, 5, 3),
    largest_random_shape=(32, 2000, 2000),
    build=build,
    targets={"cpu": Target(4, variants={_CHANNEL_LAST: 4}), "cuda": Target(1, variants={_CHANNEL_LAST: 1})},
    ops=["causal_conv1d"],
)
