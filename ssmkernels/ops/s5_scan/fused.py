"""The fused S5 scan as a differentiable operator: its buffers, its schemas and what backward saves."""

import functools
import importlib
import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ssmkernels import backends
from ssmkernels.ops import operators
from ssmkernels.ops.s5_scan.arguments import recheck
from ssmkernels.ops.s5_scan.problem import Gradients, Outputs, Problem, as_pairs, state_shape

_FIELDS = len(Problem._fields)
_TENSORS = Problem._fields.index("directions")
_DIFFERENTIABLE = len(Gradients._fields)


def scan(problem: Problem, backend: str, return_last_state: bool) -> tuple[Tensor, Tensor | None]:
    """Every state and, if asked for, the last one, as real pairs."""
    tensors: tuple[Any, ...] = problem[:_TENSORS]
    train = torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)
    if operators.is_traced(problem.x):
        # Inductor has no code for complex tensors.
        problem = problem._replace(Lambda=as_pairs(problem.Lambda))
        return _forward_operator(*problem, backend, return_last_state, train)[:2]
    problem = Problem._make((*map(operators.in_memory, tensors), *problem[_TENSORS:]))
    transformed = operators.is_transformed()
    if train or transformed:
        apply = _EagerScan.apply if transformed else _apply_directly
        return apply(*problem[:_DIFFERENTIABLE], (problem, backend, return_last_state, train))
    return _forward(problem, backend, return_last_state, train)[:2]


@functools.cache
def _kernels(backend: str) -> ModuleType:
    return importlib.import_module({"cpu": ".native", "triton": ".triton"}[backend], __package__)


def _allocate_outputs(problem: Problem, backend: str, return_last_state: bool, train: bool) -> Outputs:
    x, step = problem.x, problem.step
    batch, length = x.shape[0], x.shape[1]
    shape = state_shape(x, problem.directions)
    last_state = step.new_empty(batch, *shape) if return_last_state else None
    checkpoints = None
    if train:
        every = _kernels(backend).CHECKPOINT_STEPS
        # Flat, because a chunk axis of size 1 would make torch.compile specialise on short lengths.
        checkpoints = step.new_empty(batch * ((length + every - 1) // every) * math.prod(shape))
    return Outputs(x.new_empty(batch, length, *shape), last_state, checkpoints)


def _allocate_gradients(problem: Problem, *_: Any) -> Gradients:
    dense: Any = problem[1:_DIFFERENTIABLE]
    others: Any = [None if tensor is None else torch.empty_like(tensor) for tensor in dense]
    return Gradients(torch.empty_like(problem.x, memory_format=torch.contiguous_format), *others)


def _forward(problem: Problem, backend: str, return_last_state: bool, train: bool) -> Outputs:
    outputs = _allocate_outputs(problem, backend, return_last_state, train)
    _kernels(backend).forward(problem, outputs)
    return outputs


def _backward(
    problem: Problem, backend: str, checkpoints: Tensor | None, d_out: Tensor, d_last_state: Tensor | None
) -> Gradients:
    if checkpoints is None:  # A program that was exported for inference is being trained.
        checkpoints = _forward(problem, backend, False, True).checkpoints
    if d_last_state is not None:
        d_last_state = d_last_state.contiguous()
    gradients = _allocate_gradients(problem)
    _kernels(backend).backward(problem, checkpoints, d_out, d_last_state, gradients)
    return gradients


def _save(ctx: Any, problem: Problem, backend: str, checkpoints: Tensor | None) -> None:
    ctx.save_for_backward(*problem[:_TENSORS], checkpoints)
    ctx.options, ctx.backend = problem[_TENSORS:], backend
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, d_out: Tensor | None, d_last_state: Tensor | None, eager: bool) -> Sequence[Any]:
    operators.refuse_second_derivative("s5_scan")
    *tensors, checkpoints = ctx.saved_tensors
    problem = Problem._make((*tensors, *ctx.options))
    x = problem.x
    if d_out is None:
        d_out = x.new_zeros(()).expand(*x.shape[:2], *state_shape(x, problem.directions))
    if eager and not operators.is_traced(d_out):
        incoming: Any = map(operators.in_memory, (d_out, d_last_state))
        return _backward(problem, ctx.backend, checkpoints, *incoming)
    paired = problem._replace(Lambda=as_pairs(problem.Lambda))
    d_x, d_Lambda, *others = _backward_operator(*paired, ctx.backend, checkpoints, d_out, d_last_state)
    return d_x, torch.view_as_complex(d_Lambda) if problem.Lambda.is_complex() else d_Lambda, *others


class _EagerScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor | None]:
        """Takes the differentiable tensors, for autograd to see, and then the arguments of `_forward`."""
        problem, backend, *options = arguments[-1]
        out, last_state, checkpoints = _forward(problem, backend, *options)
        _save(ctx, problem, backend, checkpoints)
        return out, last_state

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_last_state: Tensor | None) -> tuple[Any, ...]:
        return *_differentiate(ctx, d_out, d_last_state, eager=True), None


# The Python layer of Function.apply only serves torch.func, and is a twentieth of a small call.
_apply_directly = super(torch.autograd.Function, _EagerScan).apply  # type: ignore[attr-defined]


def _define(
    name: str, schema: str, run: Callable[..., Any], allocate: Callable[..., Any]
) -> Callable[..., Any]:
    """An operator whose arguments are a problem's fields, a back end, and those of `schema`."""

    def on_problem(function: Callable[..., Any]) -> Callable[..., Any]:
        # A traced program keeps none of our checks, and no conversion that its example did not need.
        return lambda *fields: tuple(function(recheck(Problem(*fields[:_FIELDS])), *fields[_FIELDS:]))

    def run_if_able(problem: Problem, backend: str, *others: Any) -> Any:
        backends.require("s5_scan", backend, problem.x.device, problem.x.dtype)
        return run(problem, backend, *others)

    leading = (
        "Tensor x, Tensor Lambda, Tensor step, Tensor? step_scale, Tensor? initial_state, Tensor? seq_idx, "
        "int[] directions, bool bilinear, str backend"
    )
    return operators.define(name, f"({leading}, {schema}", on_problem(run_if_able), on_problem(allocate))


def _save_traced(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    checkpoints = output[2]
    _save(ctx, Problem(*inputs[:_FIELDS]), inputs[_FIELDS], checkpoints)
    if checkpoints is not None:
        ctx.mark_non_differentiable(checkpoints)


def _differentiate_traced(ctx: Any, d_out: Tensor | None, d_last_state: Tensor | None, _: None) -> Any:
    gradients = _differentiate(ctx, d_out, d_last_state, eager=False)
    return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


_forward_operator = _define(
    "s5_scan_forward",
    "bool return_last_state, bool train) -> (Tensor, Tensor?, Tensor?)",
    _forward,
    _allocate_outputs,
)
_backward_operator = _define(
    "s5_scan_backward",
    "Tensor? checkpoints, Tensor d_out, Tensor? d_last_state) -> (Tensor, Tensor, Tensor, Tensor?, Tensor?)",
    _backward,
    _allocate_gradients,
)
torch.library.register_autograd(
    "ssmkernels::s5_scan_forward", _differentiate_traced, setup_context=_save_traced
)
