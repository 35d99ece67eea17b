"""Checking the arguments of `s5_scan` and bringing them to one form."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ssmkernels.ops.checks import FLOATS, INTEGERS, check_choice, check_shape, check_tensor
from ssmkernels.ops.modes import check_complex
from ssmkernels.ops.operators import as_pairs, dense
from ssmkernels.ops.s5_scan.problem import DIRECTIONS, Problem, count_groups, state_shape


def make_problem(
    x: Tensor,
    Lambda: Tensor,
    step: Tensor,
    step_scale: Tensor | float | None,
    direction: str | Sequence[str],
    discretization: str,
    initial_state: Tensor | None,
    seq_idx: Tensor | None,
) -> Problem:
    """Every conversion here is differentiable, and free for an argument that is already in form."""
    _check_x(x)
    shape = x.shape
    check_choice("discretization", discretization, ("zoh", "bilinear"))
    directions = _directions(direction, count_groups(x))
    device = x.device
    dtype = torch.float64 if x.dtype == torch.float64 else torch.float32

    check_complex("Lambda", Lambda, shape[2:], device)
    if Lambda.dtype != torch.complex64 or dtype != torch.float32 or not Lambda.is_contiguous():
        Lambda = dense(as_pairs(Lambda), dtype)
    check_tensor("step", step, FLOATS, device)
    check_shape("step", step, shape[2:-1])
    step = dense(step, dtype)
    if isinstance(step_scale, int | float):
        step, step_scale = (step if step_scale == 1 else step * step_scale), None
    elif step_scale is not None:
        check_tensor("step_scale", step_scale, FLOATS, device)
        step_scale = _scale_for_each_token(step_scale, shape[:-2], dtype)
    if initial_state is not None:
        check_complex("initial_state", initial_state, (shape[0], *state_shape(x, directions)), device)
        initial_state = dense(as_pairs(initial_state), dtype)
    if seq_idx is not None:
        check_tensor("seq_idx", seq_idx, INTEGERS, device)
        check_shape("seq_idx", seq_idx, shape[:2])
        seq_idx = dense(seq_idx, torch.int64)
    return Problem(
        x, Lambda, step, step_scale, initial_state, seq_idx, directions, discretization == "bilinear"
    )


def recheck(problem: Problem) -> Problem:
    """Check a problem that a traced program rebuilt from new inputs, and make its small tensors dense."""
    x = problem.x
    _check_x(x)
    forms = {
        "Lambda": (x.shape[2:], torch.float32),
        "step": (x.shape[2:-1], torch.float32),
        "step_scale": (x.shape[:-2], torch.float32),
        "initial_state": ((x.shape[0], *state_shape(x, problem.directions)), torch.float32),
        "seq_idx": (x.shape[:2], torch.int64),
    }
    if len(problem.directions) not in (1, count_groups(x)):
        raise ValueError(
            f"x has {count_groups(x)} groups; expected {len(problem.directions)}, as when traced"
        )
    restored = {}
    for name, (shape, dtype) in forms.items():
        if (tensor := getattr(problem, name)) is not None:
            check_tensor(name, tensor, [dtype], x.device)
            check_shape(name, tensor, shape)
            restored[name] = tensor.contiguous()
    return problem._replace(**restored)


def _check_x(x: Tensor) -> None:
    check_tensor("x", x, FLOATS)
    if x.ndim not in (4, 5) or x.shape[-1] != 2:
        raise ValueError(f"x has shape {tuple(x.shape)}; expected (batch, length, [groups], state, 2)")


def _directions(direction: str | Sequence[str], groups: int) -> tuple[int, ...]:
    if not isinstance(direction, list | tuple):
        check_choice("direction", direction, DIRECTIONS)
        return (DIRECTIONS[str(direction)],)
    if len(direction) != groups or not direction:
        raise ValueError(f"direction has {len(direction)} entries; expected one for each of {groups} groups")
    for name in direction:
        check_choice("direction", name, DIRECTIONS)
    return tuple(DIRECTIONS[name] for name in direction)


def _scale_for_each_token(scale: Tensor, tokens: Sequence[int], dtype: torch.dtype) -> Tensor:
    missing_axes = len(tokens) - scale.ndim
    if missing_axes == 0 and scale.shape == tokens:
        return dense(scale, dtype)
    check_shape("step_scale", scale, *[tokens[:rank] for rank in range(len(tokens), -1, -1)])
    # Widened before it is repeated, so that its gradient is summed in full precision.
    return scale.to(dtype).reshape(*scale.shape, *[1] * missing_axes).expand(tokens).contiguous()
