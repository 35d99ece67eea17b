"""The fastest forms of S4D that PyTorch allows. Neither makes the (channels, modes, length) tensor."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.cases.long_convolution import WithAdjoint, gated, with_skip
from bench.cases.usual_s4d import Rates
from bench.contest import compiled


def _exponentials(real: Tensor, imaginary: Tensor, exponents: Tensor) -> Tensor:
    """In real arithmetic, since torch's complex exponential is neither vectorised nor compiled."""
    size, angle = (part[:, None] * exponents[:, None] for part in (real, imaginary))
    size = size.clamp(min=-40).exp()  # Denormal numbers would slow the products down.
    return torch.stack([size * angle.cos(), size * angle.sin()], -1)


class Elementwise:
    """The parts that a compiler can fuse. The rest is matrix products, transforms and complex numbers."""

    def __init__(self, compile_them: bool) -> None:
        self.gated = compiled(gated, dynamic=True) if compile_them else gated
        self._exponentials = compiled(_exponentials, dynamic=True) if compile_them else _exponentials

    def powers(self, z: Tensor, exponents: Tensor) -> Tensor:
        """exp(z · exponent), as (..., exponents, modes)."""
        real, imaginary = (part.flatten(0, -2).contiguous() for part in (z.real, z.imag))
        pairs = self._exponentials(real, imaginary, exponents)
        return torch.view_as_complex(pairs).unflatten(0, z.shape[:-1])


def _side_by_side(numbers: Tensor) -> Tensor:
    """Real and imaginary parts in one axis, so that a real product of two gives Re Σ x · conj(y)."""
    return torch.view_as_real(numbers).flatten(-2)


def two_level_filter(parts: Elementwise, A: Tensor, C: Tensor, step: Tensor, length: int) -> Tensor:
    """A tap's power is its block's times its place's, so the sum over modes is a matrix product."""
    z, block = step[..., None] * A, math.isqrt(length - 1) + 1
    starts = parts.powers(z, torch.arange(0.0, length, block, device=A.device))
    places = parts.powers(z.conj(), torch.arange(float(block), device=A.device))
    weights = (C * torch.expm1(z) / A)[..., None, :]
    return (_side_by_side(weights * starts) @ _side_by_side(places).mT).flatten(-2)[..., :length]


def by_fft(
    size: int, parts: Elementwise, u: Tensor, A: Tensor, C: Tensor, step: Tensor, skip: Tensor
) -> Tensor:
    """`u` is (channels, rates, rows, length), and the others broadcast to its first two axes."""
    kernel = with_skip(two_level_filter(parts, A, C, step, u.shape[-1]), skip)
    return WithAdjoint.apply(u, kernel[..., None, :], size)


class _Carry(torch.autograd.Function):
    """The state before each chunk, from what each chunk adds: (..., chunks, modes)."""

    @staticmethod
    def forward(ctx: Any, added: Tensor, decay: Tensor) -> Tensor:
        states = torch.empty_like(added)
        slots = states.unbind(-2)
        slots[0].zero_()
        for term, before, after in zip(added.unbind(-2), slots, slots[1:], strict=False):
            torch.addcmul(term, before, decay, out=after)
        ctx.save_for_backward(states, decay)
        return states

    @staticmethod
    def backward(ctx: Any, d_states: Tensor) -> tuple[Tensor, Tensor]:
        states, decay = ctx.saved_tensors
        d_added, decay = torch.empty_like(states), decay.conj().resolve_conj()
        slots = d_added.unbind(-2)[::-1]
        slots[0].zero_()
        for term, after, before in zip(d_states.unbind(-2)[::-1], slots, slots[1:], strict=False):
            torch.addcmul(term, after, decay, out=before)
        return d_added, (d_added * states.conj()).sum((-3, -2))[..., None, :]


def by_chunks(
    chunk: int, parts: Elementwise, u: Tensor, A: Tensor, C: Tensor, step: Tensor, skip: Tensor
) -> Tensor:
    """Takes what `by_fft` does. A Toeplitz product inside each chunk, and a conjugated state between them."""
    length = u.shape[-1]
    z = step[..., None] * A
    powers = parts.powers(z, torch.arange(chunk + 1.0, device=A.device))
    responses = (C * torch.expm1(z) / A)[..., None, :] * powers
    taps = with_skip(responses[..., :-1, :].real.sum(-1), skip)
    toeplitz = F.pad(taps, (chunk - 1, 0)).unfold(-1, chunk, 1).flip(-2)
    into_state = _side_by_side(powers[..., :-1, :].flip(-2).conj().resolve_conj())
    out_of_state = _side_by_side(responses[..., 1:, :]).mT
    toeplitz, into_state, out_of_state = (
        matrix.flatten(0, 1).to(u.dtype) for matrix in (toeplitz, into_state, out_of_state)
    )

    padded = F.pad(u, (0, -length % chunk)) if length % chunk else u
    chunks = padded.reshape(len(toeplitz), -1, chunk)
    added = torch.view_as_complex((chunks @ into_state).float().view(*u.shape[:3], -1, A.shape[-1], 2))
    states = _side_by_side(_Carry.apply(added, powers[..., -1:, :].conj().resolve_conj()))
    y = (chunks @ toeplitz).baddbmm_(states.view(*chunks.shape[:2], -1).to(u.dtype), out_of_state)
    y = y.view(padded.shape)
    return y[..., :length] if length % chunk else y


def grouped(form: Callable[..., Tensor], parts: Elementwise, rates: Rates) -> Callable[..., Tensor]:
    """The whole op on (channels, batch, length), around `by_fft` or `by_chunks`."""
    count = len(rates.distinct)

    def run(u: Tensor, gate: Tensor, A: Tensor, C: Tensor, step: Tensor, skip: Tensor) -> Tensor:
        batch = u.shape[1]
        # Rows take the rates in turn, so a view groups them.
        rows = F.pad(u, (0, 0, 0, -batch % count)) if batch % count else u
        rows = rows.unflatten(1, (-1, count)).transpose(1, 2)
        y = form(parts, rows, A[:, None], C[:, None], step[:, None] * rates.distinct, skip[:, None])
        y = y.transpose(1, 2).flatten(1, 2)
        return parts.gated(y[:, :batch] if batch % count else y, gate)

    return run
