"""S4D's filter alone, and its single step. They have no targets."""

import functools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

import ssmkernels
from bench.cases import fft_conv, usual_s4d
from bench.cases.s4d_conv import make_modes
from bench.cases.s4d_peers import Elementwise, two_level_filter
from bench.contest import OURS, Case, Contender, Contest, Setting, Target, compiled, differentiated


def _build_filter(setting: Setting) -> Contest:
    (length, channels, modes), device, _ = setting
    inputs, d_out = make_modes(channels, modes, device), torch.randn(channels, length, device=device)

    def contender(function: Callable[..., Tensor]) -> Contender:
        return differentiated(functools.partial(function, length=length), inputs, d_out)

    def usual() -> Contender:
        usual_s4d.require_room(length, channels, modes, 1, device)
        return contender(usual_s4d.make_filter)

    contenders = {
        OURS: lambda: contender(ssmkernels.s4d_kernel),
        usual_s4d.NAME: usual,
        "two-level filter": lambda: contender(functools.partial(two_level_filter, Elementwise(False))),
        "two-level filter, compiled": lambda: contender(
            functools.partial(two_level_filter, Elementwise(True))
        ),
    }
    return Contest(contenders, moved_bytes=2 * d_out.nbytes)


def _plain_step(
    state: Tensor, decay: Tensor, gain: Tensor, C: Tensor, u: Tensor, gate: Tensor, skip: Tensor
) -> Sequence[Tensor]:
    state = torch.addcmul(gain * u, decay, state)
    return ((C * state).real.sum(-1, keepdim=True) + skip[:, None] * u) * F.silu(gate), state


def _step_in_parts(
    state: Tensor, decay: Tensor, gain: Tensor, C: Tensor, u: Tensor, gate: Tensor, skip: Tensor
) -> Sequence[Tensor]:
    """With real and imaginary parts on the first axis, which the compiler can fuse."""
    real = decay[0] * state[0] - decay[1] * state[1] + gain[0] * u
    imaginary = decay[0] * state[1] + decay[1] * state[0] + gain[1] * u
    y = (C[0] * real - C[1] * imaginary).sum(-1, keepdim=True)
    return (y + skip[:, None] * u) * F.silu(gate), torch.stack([real, imaginary])


def _build_step(setting: Setting) -> Contest:
    """The peers discretise once beforehand, where ours does so at every step."""
    (batch, channels, modes), device, _ = setting
    u, gate, _ = fft_conv.make_sequences(setting._replace(shape=(batch, 1, channels)))
    (A, C, step), skip = make_modes(channels, modes, device), torch.randn(channels, device=device)
    state = torch.randn(batch, channels, modes, dtype=A.dtype, device=device)
    numbers = (state, torch.exp(step[:, None] * A), torch.expm1(step[:, None] * A) / A, C)

    def contender(call: Callable[[], Sequence[Tensor]]) -> Contender:
        return Contender(call, None, call)

    def in_parts() -> Contender:
        parts = [torch.stack([each.real, each.imag]) for each in numbers]
        call = functools.partial(compiled(_step_in_parts), *parts, u, gate, skip)
        return Contender(call, None, lambda: [call()[0], torch.complex(*call()[1])])

    options: dict = {"skip": skip, "gate": gate, "initial_state": state, "return_last_state": True}
    contenders = {
        OURS: lambda: contender(functools.partial(ssmkernels.s4d_conv, u, A, C, step, **options)),
        "PyTorch": lambda: contender(functools.partial(_plain_step, *numbers, u, gate, skip)),
        "PyTorch, compiled": in_parts,
    }
    return Contest(contenders, moved_bytes=2 * (state.nbytes + A.nbytes) + 3 * u.nbytes)


FILTER = Case(
    "s4d_kernel",
    axes="length, channels, modes",
    shapes={"cpu": [(1280, 384, 32)], "cuda": [(1280, 384, 32), (16384, 768, 32)]},
    tiny_shape=(5, 3, 4),
    largest_random_shape=(5000, 500, 64),
    build=_build_filter,
    targets={"cpu": Target(), "cuda": Target()},
    ops=["s4d_kernel"],
    brief=True,
)

STEP = Case(
    "s4d_step",
    axes="batch, channels, modes",
    shapes={device: [(batch, 384, 32) for batch in (1, 16, 256)] for device in ("cpu", "cuda")},
    tiny_shape=(2, 3, 4),
    largest_random_shape=(256, 1000, 64),
    build=_build_step,
    targets={"cpu": Target(), "cuda": Target()},
    ops=["s4d_conv"],
)
