"""The alternatives to `selective_scan_fn`. Each gets the data in the layout that it prefers."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bench import upstream
from bench.cases.in_jax import differentiated_in_jax
from bench.cases.layouts import CHANNEL_LAST, TIME_FIRST, permuted, restored, with_axes
from bench.contest import Contender, Setting, compiled, differentiated, require_memory

Peer = Callable[[Sequence[Tensor], Tensor], Contender]

# torch.compile unrolls a loop, so it is given this many steps at a time.
_COMPILED_STEPS = 4


def for_sequences(setting: Setting) -> dict[str, Peer]:
    if setting.device.type == "cuda":
        return {"mamba-ssm": _mamba_ssm}
    # Unrolling helps forward at some shapes and hinders it at others, so the two forms differ in that too.
    return {
        "JAX lax.scan": functools.partial(_jax, rematerialise=False, unroll=4),
        "JAX lax.scan, rematerialised": functools.partial(_jax, rematerialise=True, unroll=1),
        "PyTorch loop": functools.partial(_loop, compile_steps=False),
        "PyTorch loop, compiled": functools.partial(_loop, compile_steps=True),
        "mambapy": _mambapy,
    }


def for_one_token(setting: Setting) -> dict[str, Peer]:
    return {
        "closed form": functools.partial(with_axes, _closed_form, CHANNEL_LAST),
        "closed form, compiled": _compiled_closed_form,
    }


def _gated(scan: Callable[..., Any], functions: Any, *inputs: Any) -> Any:
    """The whole op around `scan(step, step · u, A, B, C)`, for sequences whose last axis is not time."""
    u, delta, A, B, C, D, z, bias = inputs
    step = functions.softplus(delta + bias)
    return (scan(step, step * u, A, B, C) + D * u) * functions.silu(z)


def _by_channel(A: Any) -> bool:
    """Whether channels, rather than states, are the last axis. At 16 states, that doubles JAX's speed."""
    return A.shape[0] >= A.shape[1]


def _stepper(A: Any, exp: Callable[[Any], Any]) -> tuple[Callable[..., Any], tuple[int, int]]:
    """`advance(state, token)`, giving the next state and the output; and the shape of one row's state."""
    by_channel = _by_channel(A)
    rates = A.T if by_channel else A

    def advance(state: Any, token: Sequence[Any]) -> tuple[Any, Any]:
        step, drive = (part[:, None] if by_channel else part[..., None] for part in token[:2])
        B, C = (part[..., None] if by_channel else part[:, None] for part in token[2:])
        state = exp(step * rates) * state + drive * B
        return state, (state * C).sum(1 if by_channel else 2)

    return advance, rates.shape


def _state_bytes(inputs: Sequence[Tensor]) -> int:
    """The size of a (batch, length, channels, state) tensor."""
    return 4 * inputs[0].numel() * inputs[2].shape[1]


def _jax(inputs: Sequence[Tensor], d_out: Tensor, rematerialise: bool, unroll: int) -> Contender:
    import jax

    require_memory((2 if rematerialise else 4) * _state_bytes(inputs), d_out.device)

    def scan(step: Any, drive: Any, A: Any, B: Any, C: Any) -> Any:
        advance, shape = _stepper(A, jax.numpy.exp)
        body = jax.checkpoint(advance, prevent_cse=False) if rematerialise else advance
        return jax.lax.scan(
            body, jax.numpy.zeros((step.shape[1], *shape)), (step, drive, B, C), unroll=unroll
        )[1]

    *inputs, d_out = permuted([*inputs, d_out], TIME_FIRST)
    function = functools.partial(_gated, scan, jax.nn)
    return differentiated_in_jax(function, inputs, d_out, lambda *results: restored(results, TIME_FIRST))


def _walk(state: Tensor, A: Tensor, *sequences: Tensor) -> tuple[Tensor, Tensor]:
    advance, outputs = _stepper(A, torch.exp)[0], []
    for token in zip(*(sequence.unbind() for sequence in sequences), strict=True):
        state, out = advance(state, token)
        outputs.append(out)
    return state, torch.stack(outputs)


def _loop(inputs: Sequence[Tensor], d_out: Tensor, compile_steps: bool) -> Contender:
    require_memory((2 if compile_steps else 4) * _state_bytes(inputs), d_out.device)
    walk = compiled(_walk) if compile_steps else _walk

    def scan(step: Tensor, drive: Tensor, A: Tensor, B: Tensor, C: Tensor) -> Tensor:
        length, sequences = len(step), [step, drive, B, C]
        steps = _COMPILED_STEPS if compile_steps else length
        if length % steps:
            sequences = [F.pad(sequence, (0, 0, 0, 0, 0, -length % steps)) for sequence in sequences]
        shape = _stepper(A, torch.exp)[1]
        A = A.T.contiguous().T if _by_channel(A) else A
        # The first state is like the later ones, so that one compiled graph serves them all.
        state = step.new_zeros(step.shape[1], *shape, requires_grad=torch.is_grad_enabled())
        outputs = []
        for piece in zip(*(sequence.split(steps) for sequence in sequences), strict=True):
            state, out = walk(state, A, *piece)
            outputs.append(out)
        return torch.cat(outputs)[:length]

    return with_axes(functools.partial(_gated, scan, F), TIME_FIRST, inputs, d_out)


def mambapy_bytes(batch: int, length: int, channels: int, state: int) -> int:
    """About the most that mambapy holds in training. It pads the length to a power of two."""
    return 8 * 4 * batch * 2 ** math.ceil(math.log2(length)) * channels * state


def _mambapy(inputs: Sequence[Tensor], d_out: Tensor) -> Contender:
    from mambapy.mamba import MambaBlock

    batch, channels, length = d_out.shape
    require_memory(mambapy_bytes(batch, length, channels, inputs[2].shape[1]), d_out.device)

    def function(*inputs: Tensor) -> Tensor:
        u, delta, A, B, C, D, z, bias = inputs
        return MambaBlock.selective_scan(None, u, F.softplus(delta + bias), A, B, C, D) * F.silu(z)

    return with_axes(function, CHANNEL_LAST, inputs, d_out)


def _mamba_ssm(inputs: Sequence[Tensor], d_out: Tensor) -> Contender:
    scan = upstream.load(d_out.device).selective_scan_fn
    return differentiated(functools.partial(scan, delta_softplus=True), inputs, d_out)


def _closed_form(*inputs: Tensor) -> Tensor:
    def scan(step: Tensor, drive: Tensor, A: Tensor, B: Tensor, C: Tensor) -> Tensor:
        # A has no effect on one token. The empty sum gives it the zero gradient that the others return.
        return drive * ((B * C).sum(-1, keepdim=True) + A[:0].sum())

    return _gated(scan, F, *inputs).to(inputs[0].dtype)


def _compiled_closed_form(inputs: Sequence[Tensor], d_out: Tensor) -> Contender:
    return with_axes(compiled(_closed_form), CHANNEL_LAST, inputs, d_out)
