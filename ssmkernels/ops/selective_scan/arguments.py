"""Checking the arguments of `selective_scan_fn` and bringing them to one form."""

import math
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from ssmkernels.ops.checks import FLOATS, FLOATS_OR_COMPLEX, INTEGERS, check_shape, check_tensor
from ssmkernels.ops.operators import as_pairs, dense
from ssmkernels.ops.selective_scan.problem import Problem, count_groups, varies

_COMPLEX = (torch.complex64, torch.complex128)


def make_problem(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    delta_bias: Tensor | None,
    initial_state: Tensor | None,
    seq_idx: Tensor | None,
    softplus: bool,
    reverse: bool,
) -> Problem:
    """Every conversion here is differentiable, and free for an argument that is already in form."""
    _check_u(u)
    shape, device = u.shape, u.device
    batch, channels, length = shape
    dtype = torch.float64 if u.dtype == torch.float64 else torch.float32

    def sequence(name: str, tensor: Tensor) -> Tensor:
        check_tensor(name, tensor, FLOATS, device)
        check_shape(name, tensor, shape)
        return _no_wider_than(tensor, dtype)

    def parameter(name: str, tensor: Tensor, dtypes: Sequence[torch.dtype], shape: Sequence[int]) -> Tensor:
        check_tensor(name, tensor, dtypes, device)
        check_shape(name, tensor, shape)
        return dense(as_pairs(tensor), dtype)

    def coefficients(name: str, tensor: Tensor) -> Tensor:
        if isinstance(tensor, Tensor) and tensor.ndim == 2:
            return parameter(name, tensor, numbers, A.shape)
        check_tensor(name, tensor, FLOATS, device)
        tensor = _in_groups(name, tensor, batch, channels, A.shape[1], 2 * length if is_complex else length)
        return _no_wider_than(tensor.unflatten(3, (length, 2)) if is_complex else tensor, dtype)

    delta = sequence("delta", delta)
    check_tensor("A", A, FLOATS_OR_COMPLEX, device)
    if A.ndim != 2 or A.shape[0] != channels:
        raise ValueError(f"A has shape {tuple(A.shape)}; expected ({channels}, state)")
    is_complex = A.is_complex()
    numbers = _COMPLEX if is_complex else FLOATS
    B, C = coefficients("B", B), coefficients("C", C)
    if varies(B) and varies(C) and B.shape[1] != C.shape[1]:
        groups = math.lcm(operator.index(B.shape[1]), operator.index(C.shape[1]))
        # Widened before they are repeated, so that their gradients are summed in full precision.
        B, C = [tensor.to(dtype).repeat_interleave(groups // tensor.shape[1], dim=1) for tensor in (B, C)]
    if D is not None:
        D = parameter("D", D, FLOATS, (channels,))
    if z is not None:
        z = sequence("z", z)
    if delta_bias is not None:
        delta_bias = parameter("delta_bias", delta_bias, FLOATS, (channels,))
    if initial_state is not None:
        initial_state = parameter("initial_state", initial_state, numbers, (batch, *A.shape))
    if seq_idx is not None:
        check_tensor("seq_idx", seq_idx, INTEGERS, device)
        check_shape("seq_idx", seq_idx, (batch, length))
        seq_idx = dense(seq_idx, torch.int64)
    A = dense(as_pairs(A), dtype)
    return Problem(u, delta, A, B, C, D, z, delta_bias, initial_state, seq_idx, softplus, reverse)


def recheck(problem: Problem) -> Problem:
    """Check a problem that a traced program rebuilt from new inputs, and make its small tensors dense."""
    u, A = problem.u, problem.A
    _check_u(u)
    batch, channels, length = u.shape
    modes = (channels, *A.shape[1:2], *[2] * (A.ndim > 2))
    groups = count_groups(problem)
    if groups == 0 or channels % groups:
        raise ValueError(f"B and C have {groups} groups; expected a divisor of the {channels} channels")
    varying = ((batch, groups, *modes[1:2], length, *modes[2:]), FLOATS[:3])
    constant = (modes, FLOATS[:1])
    forms = {
        "delta": (u.shape, FLOATS[:3]),
        "A": constant,
        "B": varying if varies(problem.B) else constant,
        "C": varying if varies(problem.C) else constant,
        "D": ((channels,), FLOATS[:1]),
        "z": (u.shape, FLOATS[:3]),
        "delta_bias": ((channels,), FLOATS[:1]),
        "initial_state": ((batch, *modes), FLOATS[:1]),
        "seq_idx": ((batch, length), [torch.int64]),
    }
    restored = {}
    for name, (shape, dtypes) in forms.items():
        if (tensor := getattr(problem, name)) is not None:
            check_tensor(name, tensor, dtypes, u.device)
            check_shape(name, tensor, shape)
            restored[name] = tensor.contiguous() if len(dtypes) == 1 else tensor
    return problem._replace(**restored)


def _check_u(u: Tensor) -> None:
    check_tensor("u", u, FLOATS)
    if u.ndim != 3:
        raise ValueError(f"u has shape {tuple(u.shape)}; expected (batch, channels, length)")


def _no_wider_than(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype) if tensor.dtype == torch.float64 else tensor


def _in_groups(name: str, tensor: Tensor, batch: int, channels: int, state: int, columns: int) -> Tensor:
    """A varying B or C as (batch, groups, state, columns)."""
    shape = tensor.shape
    if len(shape) == 3 and shape == (batch, state, columns):
        return tensor.unsqueeze(1)
    if (
        len(shape) == 4
        and shape == (batch, shape[1], state, columns)
        and shape[1]
        and not channels % shape[1]
    ):
        return tensor
    raise ValueError(
        f"{name} has shape {tuple(shape)}; expected ({batch}, {state}, {columns}), "
        f"({batch}, groups, {state}, {columns}) with groups dividing the {channels} channels, "
        f"or ({channels}, {state}), where {state} is the state size of A"
    )
