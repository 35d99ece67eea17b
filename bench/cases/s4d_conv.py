"""`s4d_conv` as TimeSSM calls it: with the skip term and the gate, and one rate or one for each row."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

import ssmkernels
from bench.cases import fft_conv, s4d_peers, usual_s4d
from bench.cases.layouts import CHANNEL_LAST, with_strides
from bench.cases.long_convolution import best_size
from bench.cases.usual_s4d import MOST_RATES, Rates
from bench.contest import OURS, Case, Contender, Contest, Setting, Target, differentiated, variant

_MODES = 32
_ONE_RATE = [(*shape, _MODES, 1) for shape in fft_conv.SHAPES]
# The usual code takes over a second whatever the batch, so these batches suit the other peers.
_CPU_SHAPES = [
    (24, 1280, 384, _MODES, 1),
    (24, 1280, 384, _MODES, MOST_RATES),
    (1, 1120, 384, _MODES, 1),
    (8, 1024, 768, _MODES, 1),
    (2, 4096, 768, _MODES, 1),
    (2, 16384, 192, _MODES, 1),
]


def make_modes(channels: int, modes: int, device: torch.device) -> list[Tensor]:
    """A, C and step, as a fresh layer has them."""
    frequencies = math.pi * torch.arange(modes, device=device).expand(channels, modes)
    A = torch.complex(torch.full_like(frequencies, -0.5), frequencies)
    log_step = torch.empty(channels, device=device).uniform_(math.log(1e-3), math.log(1e-1))
    return [A, torch.randn_like(A), log_step.exp()]


def _ours(rate: Tensor | float) -> Callable[..., Tensor]:
    return lambda u, gate, A, C, step, skip: ssmkernels.s4d_conv(
        u, A, C, step, rate=rate, skip=skip, gate=gate
    )


def _best_chunk(length: int, rows_of_rate: int) -> int:
    """Longer chunks have larger matrices to make, and fewer states to carry."""
    return 128 if length >= 16384 else 64 if length * rows_of_rate >= 8192 else 32


def build(setting: Setting) -> Contest:
    (batch, length, channels, modes, count), device, _ = setting
    u, gate, d_out = fft_conv.make_sequences(setting)
    inputs = [u, gate, *make_modes(channels, modes, device), torch.randn(channels, device=device)]
    rates = Rates.in_turn(count, batch, device)
    ours = _ours(rates.as_argument())
    by_channels = fft_conv.channel_first(inputs, d_out)

    def usual() -> Contender:
        usual_s4d.require_room(length, channels, modes, count, device)
        return differentiated(functools.partial(usual_s4d.convolve, rates), inputs, d_out)

    def tuned(form: Callable[..., Tensor], compile_parts: bool) -> Contender:
        return by_channels(s4d_peers.grouped(form, s4d_peers.Elementwise(compile_parts), rates))

    contenders: dict[str, Callable[[], Contender]] = {
        OURS: lambda: differentiated(ours, inputs, d_out),
        variant("channel-last"): lambda: with_strides(ours, CHANNEL_LAST, inputs, d_out),
        usual_s4d.NAME: usual,
    }
    forms = {
        "two-level filter": functools.partial(s4d_peers.by_fft, best_size(batch * channels, length, device)),
        "chunked scan": functools.partial(s4d_peers.by_chunks, _best_chunk(length, batch // count)),
    }
    for name, form in forms.items():
        contenders[name] = functools.partial(tuned, form, False)
        contenders[f"{name}, compiled"] = functools.partial(tuned, form, True)
    at_one_rate = differentiated(_ours(1.0), inputs, d_out).train
    return Contest(
        contenders,
        moved_bytes=8 * u.nbytes,  # as for `fft_conv`
        tensor_bytes=2 * (d_out.nbytes + sum(tensor.nbytes for tensor in inputs)),
        yardsticks={"at one rate": at_one_rate} if count > 1 and at_one_rate else {},
    )


CASE = Case(
    "s4d_conv",
    axes="batch, length, channels, modes, rates",
    shapes={"cpu": _CPU_SHAPES, "cuda": [_ONE_RATE[0], (*_ONE_RATE[0][:4], MOST_RATES), *_ONE_RATE[1:]]},
    tiny_shape=(3, 37, 2, 4, 2),
    largest_random_shape=(32, 3000, 500, 64, MOST_RATES),
    make_possible=lambda shape: (*shape[:-1], min(shape[0], shape[-1])),  # Each rate needs a row.
    build=build,
    targets={
        "cpu": Target(4, most_memory=2, against={usual_s4d.NAME: Target(30)}),
        "cuda": Target(
            2,
            most_memory=2,
            against={usual_s4d.NAME: Target(4)},
            forward=Target(most_seconds=dict(zip(_ONE_RATE[2:], (0.2e-3, 0.8e-3, 3.2e-3), strict=True))),
        ),
    },
    ops=["s4d_conv", "s4d_kernel", "fft_conv"],
    brief=True,
    notes={"cpu": "Length 16,384 has 192 channels. With 768 the usual code would need about 13 GB."},
)
