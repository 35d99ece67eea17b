"""The alternatives to `s5_scan`. All project first, and each gets the data in the layout that it prefers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from bench.cases.in_jax import differentiated_in_jax
from bench.contest import Contender, Setting, compiled, differentiated

Peer = Callable[[Sequence[Tensor], Tensor], Contender]

# torch.compile unrolls a Python loop, and past this length compiling takes minutes.
_LONGEST_UNROLLED = 32


def for_setting(setting: Setting) -> dict[str, Peer]:
    peers: dict[str, Peer] = {
        "s5-pytorch": functools.partial(_time_first, _s5_pytorch),
        "JAX lax.scan": functools.partial(_jax, parallel=False),
        "JAX associative_scan": functools.partial(_jax, parallel=True),
    }
    short = setting.shape[1] <= _LONGEST_UNROLLED
    if short:
        peers["PyTorch loop, compiled"] = lambda *data: _time_first(compiled(_unrolled), *data)
    if short or setting.device.type == "cpu":
        peers["PyTorch loop"] = functools.partial(_time_first, functools.partial(_with_loop, _discretize))
    if setting.device.type == "cpu":
        peers["PyTorch loop, compiled discretisation"] = lambda *data: _time_first(
            functools.partial(_with_loop, compiled(_discretize)), *data
        )
    else:
        peers["PyTorch associative_scan, compiled"] = _inductor_scan
        peers["accelerated-scan, compiled discretisation"] = _accelerated_scan
    return peers


def _coefficients(x: Any, Lambda: Any, delta: Any, library: Any = torch) -> tuple[Any, Any, Any, Any]:
    """The parts of a and of b·x in real arithmetic, which both compilers handle better than complex."""
    real, imaginary = Lambda[..., 0], Lambda[..., 1]
    modulus, angle = library.exp(delta * real), delta * imaginary
    a_re, a_im = modulus * library.cos(angle), modulus * library.sin(angle)
    norm = real * real + imaginary * imaginary
    inverse_re, inverse_im = real / norm, -imaginary / norm
    b_re, b_im = (a_re - 1) * inverse_re - a_im * inverse_im, (a_re - 1) * inverse_im + a_im * inverse_re
    return a_re, a_im, b_re * x[0] - b_im * x[1], b_re * x[1] + b_im * x[0]


def _rearranged(
    function: Callable[..., Tensor], order: tuple[int, ...], inputs: Sequence[Tensor], d_out: Tensor
) -> Contender:
    """A peer that takes x with its axes in `order`, step_scale to match, and Lambda as real pairs."""
    x, Lambda, step, scale = inputs
    scale_order = [axis for axis in order if axis < 2]
    x, d_out = x.permute(order).contiguous(), d_out.permute(order).contiguous()
    peer = differentiated(
        function, [x, torch.view_as_real(Lambda), step, scale.permute(scale_order).contiguous()], d_out
    )
    rearranged, back = peer.results, [order.index(axis) for axis in range(4)]

    def results() -> list[Tensor]:
        out, d_x, d_Lambda, d_step, d_scale = rearranged()
        return [out.permute(back), d_x.permute(back), d_Lambda, d_step, d_scale.permute(scale_order)]

    peer.results = results
    return peer


def _time_first(function: Callable[..., Tensor], inputs: Sequence[Tensor], d_out: Tensor) -> Contender:
    return _rearranged(function, (1, 0, 2, 3), inputs, d_out)


def _s5_pytorch(x: Tensor, Lambda: Tensor, step: Tensor, scale: Tensor) -> Tensor:
    from s5.jax_compat import associative_scan
    from s5.s5_model import binary_operator

    Lambda = torch.view_as_complex(Lambda)
    decay = torch.exp(scale[..., None] * (step * Lambda))
    drive = (decay - 1) * (1 / Lambda) * torch.view_as_complex(x.float())
    return torch.view_as_real(associative_scan(binary_operator, (decay, drive))[1]).to(x.dtype)


def _unrolled(x: Tensor, Lambda: Tensor, step: Tensor, scale: Tensor) -> Tensor:
    steps = list(
        zip(
            *(part.unbind() for part in _coefficients(x.unbind(-1), Lambda, scale[..., None] * step)),
            strict=True,
        )
    )
    states = [steps[0][2:]]
    for later in steps[1:]:
        states.append(_compose((0, 0, *states[-1]), later)[2:])
    return torch.stack([torch.stack(part) for part in zip(*states, strict=True)], dim=-1).to(x.dtype)


def _compose(first: Sequence[Any], then: Sequence[Any]) -> tuple[Any, ...]:
    """Two steps h → a·h + v as one, each given as the parts of a and v."""
    return (
        then[0] * first[0] - then[1] * first[1],
        then[0] * first[1] + then[1] * first[0],
        then[0] * first[2] - then[1] * first[3] + then[2],
        then[0] * first[3] + then[1] * first[2] + then[3],
    )


def _discretize(x: Tensor, Lambda: Tensor, step: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    parts = _coefficients(x.unbind(-1), Lambda, scale * step)
    return torch.stack(parts[:2], dim=-1), torch.stack(parts[2:], dim=-1)


class _Loop(torch.autograd.Function):
    """One in-place operation for each step, with the adjoint written out so that autograd records none."""

    @staticmethod
    def forward(ctx: Any, decay: Tensor, drive: Tensor) -> Tensor:
        states = drive.clone()
        rows = states.unbind()
        for row, before, factor in zip(rows[1:], rows, decay[1:].unbind(), strict=False):
            row.addcmul_(factor, before)
        ctx.save_for_backward(decay, states)
        return states

    @staticmethod
    def backward(ctx: Any, d_states: Tensor) -> tuple[Tensor, Tensor]:
        decay, states = ctx.saved_tensors
        adjoint = d_states.clone()
        rows = adjoint.unbind()[::-1]
        for row, after, factor in zip(rows[1:], rows, decay.conj_physical().unbind()[::-1], strict=False):
            row.addcmul_(factor, after)
        d_decay = torch.zeros_like(decay)
        torch.mul(adjoint[1:], states[:-1].conj(), out=d_decay[1:])
        return d_decay, adjoint


def _with_loop(
    discretize: Callable[..., Any], x: Tensor, Lambda: Tensor, step: Tensor, scale: Tensor
) -> Tensor:
    decay, drive = map(torch.view_as_complex, discretize(x, Lambda, step, scale[..., None]))
    return torch.view_as_real(_Loop.apply(decay, drive)).to(x.dtype)


def _accelerated_scan(inputs: Sequence[Tensor], d_out: Tensor) -> Contender:
    from accelerated_scan.complex import scan

    discretize = compiled(_discretize)

    def function(x: Tensor, Lambda: Tensor, step: Tensor, scale: Tensor) -> Tensor:
        decay, drive = map(
            torch.view_as_complex, discretize(x, Lambda[:, None], step[:, None], scale[:, None])
        )
        return torch.view_as_real(scan(decay, drive)).to(x.dtype)

    return _rearranged(function, (0, 2, 1, 3), inputs, d_out)


def _inductor_scan(inputs: Sequence[Tensor], d_out: Tensor) -> Contender:
    """Inductor fuses discretisation and scan into Triton kernels, given the adjoint as a second scan."""
    from torch._higher_order_ops import associative_scan

    def scan(parts: Sequence[Tensor], reverse: bool) -> tuple[Tensor, ...]:
        return tuple(associative_scan(_compose, tuple(parts), dim=2, reverse=reverse)[2:])

    class Scan(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, a_re: Tensor, a_im: Tensor, v_re: Tensor, v_im: Tensor) -> tuple[Tensor, ...]:
            states = scan((a_re, a_im, v_re, v_im), reverse=False)
            ctx.save_for_backward(a_re, a_im, *states)
            return states

        @staticmethod
        def backward(ctx: Any, d_re: Tensor, d_im: Tensor) -> tuple[Tensor, ...]:
            a_re, a_im, *states = ctx.saved_tensors
            g_re, g_im = scan((a_re.roll(-1, 2), -a_im.roll(-1, 2), d_re, d_im), reverse=True)
            h_re, h_im = (torch.nn.functional.pad(part, (1, -1)) for part in states)
            return g_re * h_re + g_im * h_im, g_im * h_re - g_re * h_im, g_re, g_im

    def function(x: Tensor, Lambda: Tensor, step: Tensor, scale: Tensor) -> Tensor:
        parts = _coefficients(x.unbind(-1), Lambda[:, None], scale[:, None] * step[:, None])
        return torch.stack(Scan.apply(*parts), dim=-1).to(x.dtype)

    return _rearranged(compiled(function), (0, 2, 1, 3), inputs, d_out)


def _jax(inputs: Sequence[Tensor], d_out: Tensor, parallel: bool) -> Contender:
    """JAX gets time first, and real and imaginary parts as separate arrays."""
    import jax
    import jax.numpy as jnp

    x, Lambda, step, scale = inputs
    x, d_out = (tensor.permute(3, 1, 0, 2) for tensor in (x, d_out))

    def advance(state: Any, coefficients: Any) -> tuple[Any, Any]:
        state = _compose((0, 0, *state), coefficients)[2:]
        return state, state

    def function(x: Any, Lambda: Any, step: Any, scale: Any) -> tuple[Any, ...]:
        parts = _coefficients(x, Lambda, scale[..., None] * step, jnp)
        if parallel:
            states = jax.lax.associative_scan(_compose, parts)[2:]
        else:
            unroll = 1 if scale.shape[0] > _LONGEST_UNROLLED and jax.default_backend() == "cpu" else 8
            states = jax.lax.scan(advance, (jnp.zeros_like(parts[0][0]),) * 2, parts, unroll=unroll)[1]
        return tuple(part.astype(x[0].dtype) for part in states)

    def restore(out: Any, d_x: Any, d_Lambda: Tensor, d_step: Tensor, d_scale: Tensor) -> list[Tensor]:
        sequences = (torch.stack(parts, dim=-1).transpose(0, 1) for parts in (out, d_x))
        return [*sequences, d_Lambda, d_step, d_scale.T]

    arguments = (x.unbind(), torch.view_as_real(Lambda), step, scale.T)
    return differentiated_in_jax(function, arguments, d_out.unbind(), restore)
