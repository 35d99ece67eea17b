"""Joining a forward and a backward kernel to autograd, torch.compile and torch.export."""

from collections.abc import Callable
from typing import Any

import torch

_library = torch.library.Library("ssmkernels", "DEF")


def define(
    name: str,
    schema: str,
    run: Callable[..., Any],
    allocate: Callable[..., Any],
    autograd: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Register `run` as torch.ops.ssmkernels.<name>. `allocate` returns its results unfilled, for tracing.

    `autograd` runs in front of both. It is for operators that mutate, which `register_autograd` refuses.
    """
    _library.define(name + schema)
    _library.impl(name, run, "CompositeExplicitAutograd")
    if autograd is not None:
        _library.impl(name, autograd, "Autograd")
    torch.library.register_fake(f"ssmkernels::{name}", allocate, lib=_library)
    return getattr(torch.ops.ssmkernels, name).default


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether something is recording operators, so that a kernel must be called through torch's dispatcher.

    Eager calls go around it: the dispatcher and its autograd wrapper would double the cost of a small call.
    """
    return (
        torch.compiler.is_compiling()
        or type(tensor) not in (torch.Tensor, torch.nn.Parameter)
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
    )


def is_transformed() -> bool:
    """Whether torch.func or forward-mode differentiation is active. An autograd.Function then refuses."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def in_memory(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """Write out what torch keeps as a flag, as its dispatcher would: a negation, a conjugate or zeros."""
    if tensor is not None and (tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor()):
        return tensor.clone()
    return tensor


def as_pairs(tensor: torch.Tensor) -> torch.Tensor:
    """A complex tensor with its real and imaginary parts on a last axis, and any other as it is."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def dense(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Contiguous and of `dtype`: differentiably, and at no cost if it already is."""
    return (tensor if tensor.dtype == dtype else tensor.to(dtype)).contiguous()


def refuse_second_derivative(op: str) -> None:
    """Call first in a backward pass. Autograd would otherwise take the kernel's gradients for constants."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            f"{op} has no fused second derivative (create_graph=True); "
            'run its forward pass inside `with ssmkernels.backend("reference"):`'
        )
