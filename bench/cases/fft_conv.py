"""`fft_conv` with the skip term and the gate, and as many taps as samples."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

import ssmkernels
from bench.cases.layouts import CHANNEL_FIRST, CHANNEL_LAST, permuted, restored, with_axes, with_strides
from bench.cases.long_convolution import WithAdjoint, best_size, by_autograd, gated, in_pieces, with_skip
from bench.contest import OURS, Case, Contender, Contest, Setting, Target, compiled, differentiated, variant

SHAPES = [(128, 1280, 384), (1, 1120, 384), (64, 1024, 768), (64, 4096, 768), (64, 16384, 768)]
# At these batches torch.fft by autograd trains in up to a second on two cores.
_CPU_BATCHES = [24, 1, 16, 4, 1]
_FFT, _BY_AUTOGRAD, _TUNED, _NVIDIA = "torch.fft", "torch.fft by autograd", "torch.fft, tuned", "NVIDIA"


def make_sequences(setting: Setting) -> list[Tensor]:
    """u, the gate and out's gradient, time last."""
    (batch, length, channels, *_), device, dtype = setting
    return [torch.randn(batch, channels, length, device=device, dtype=dtype) for _ in range(3)]


def channel_first(inputs: Sequence[Tensor], d_out: Tensor) -> Callable[[Callable[..., Tensor]], Contender]:
    """Makes contenders that take (channels, batch, length) in pieces, and share one copy of the data."""
    *inputs, d_out = restored(permuted([*inputs, d_out], CHANNEL_FIRST), CHANNEL_FIRST)
    return lambda function: with_axes(in_pieces(function), CHANNEL_FIRST, inputs, d_out)


def _ours(u: Tensor, gate: Tensor, kernel: Tensor, skip: Tensor) -> Tensor:
    return ssmkernels.fft_conv(u, kernel, skip=skip, gate=gate)


def _nvidia() -> Callable[..., Tensor]:
    """It has no skip term or gate, wants the filter in the dtype of `u`, and pads to a power of two."""
    from subquadratic_ops_torch.fft_causal_conv1d import fft_causal_conv1d

    def convolve(u: Tensor, gate: Tensor, kernel: Tensor, skip: Tensor) -> Tensor:
        return gated(fft_causal_conv1d(u, with_skip(kernel, skip).to(u.dtype)), gate)

    return convolve


def build(setting: Setting) -> Contest:
    (batch, length, channels), device, _ = setting
    u, gate, d_out = make_sequences(setting)
    kernel = torch.randn(channels, length, device=device) / length**0.5
    inputs = [u, gate, kernel, torch.randn(channels, device=device)]
    size = best_size(batch * channels, length, device)

    def usual(u: Tensor, gate: Tensor, kernel: Tensor, skip: Tensor) -> Tensor:
        return gated(by_autograd(u, with_skip(kernel, skip), size), gate)

    def tuned(u: Tensor, gate: Tensor, kernel: Tensor, skip: Tensor) -> Tensor:
        return gated(WithAdjoint.apply(u, with_skip(kernel, skip)[:, None], size), gate)

    time_last = functools.partial(differentiated, inputs=inputs, d_out=d_out)
    by_channels = channel_first(inputs, d_out)
    contenders: dict[str, Callable[[], Contender]] = {
        OURS: lambda: time_last(_ours),
        variant("channel-last"): lambda: with_strides(_ours, CHANNEL_LAST, inputs, d_out),
        _BY_AUTOGRAD: lambda: time_last(usual),
        f"{_BY_AUTOGRAD}, compiled": lambda: time_last(compiled(usual)),
        _TUNED: lambda: by_channels(tuned),
        f"{_TUNED} and compiled": lambda: by_channels(compiled(tuned)),
    }
    if device.type == "cuda":
        contenders[_NVIDIA] = lambda: time_last(_nvidia())
        contenders[f"{_NVIDIA}, compiled"] = lambda: time_last(compiled(_nvidia()))
    # Forward moves u, the gate and out. Backward reads u, the gate and out's gradient, and writes two.
    return Contest(contenders, moved_bytes=8 * u.nbytes + 3 * kernel.nbytes)


CASE = Case(
    "fft_conv",
    axes="batch, length, channels",
    shapes={
        "cpu": [(batch, *shape[1:]) for batch, shape in zip(_CPU_BATCHES, SHAPES, strict=True)],
        "cuda": SHAPES,
    },
    tiny_shape=(2, 5, 3),
    largest_random_shape=(24, 5000, 600),
    build=build,
    targets={
        "cpu": Target(4, 2, against={_BY_AUTOGRAD: Target(4, 2)}),
        "cuda": Target(against={_FFT: Target(3), _BY_AUTOGRAD: Target(3), _NVIDIA: Target(1)}),
    },
    ops=["fft_conv"],
    brief=True,
)
