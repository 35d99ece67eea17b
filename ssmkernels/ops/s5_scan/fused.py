"""The fused S5 scan as a differentiable operator: its buffers, its schemas and what backward saves."""

import functools
import importlib
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ssmkernels import backends
from ssmkernels.ops import operators
from ssmkernels.ops.s5_scan.arguments import recheck
from ssmkernels.ops.s5_scan.problem import Gradients, Outputs, Problem, state_shape

_PROBLEM_SCHEMA = (
    "Tensor x, Tensor Lambda, Tensor step, Tensor? step_scale, Tensor? initial_state, Tensor? seq_idx, "
    "int[] directions, bool bilinear"
)
_DENSE = torch.contiguous_format
_FIELDS = len(Problem._fields)
_TENSOR_FIELDS = Problem._fields.index("directions")


def scan(problem: Problem, backend: str, return_last_state: bool) -> tuple[Tensor, Tensor | None]:
    """Every state and, if asked for, the last one, as real pairs."""
    tensors: tuple[Any, ...] = problem[:_TENSOR_FIELDS]
    train = torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)
    if operators.is_traced(problem.x):
        return _forward_operator(*problem, backend, return_last_state, train)[:2]
    run = _EagerScan.apply if train or operators.is_transformed() else _forward
    return run(
        *map(operators.in_memory, tensors), *problem[_TENSOR_FIELDS:], backend, return_last_state, train
    )[:2]


def _rechecked(run: Callable[..., Any]) -> Callable[..., Any]:
    """A traced program keeps none of our checks, and no conversion that its example did not need."""

    def check_and_run(*arguments: Any) -> Any:
        problem, rest = recheck(Problem(*arguments[:_FIELDS])), arguments[_FIELDS:]
        backends.require("s5_scan", rest[0], problem.x.device, problem.x.dtype)
        return run(*problem, *rest)

    return check_and_run


@functools.cache
def _kernels(backend: str) -> ModuleType:
    return importlib.import_module({"cpu": ".native", "triton": ".triton"}[backend], __package__)


def _allocate_outputs(problem: Problem, backend: str, return_last_state: bool, train: bool) -> Outputs:
    x, step = problem.x, problem.step
    batch, length = x.shape[:2]
    shape = state_shape(x, problem.directions)
    last_state = step.new_empty((batch, *shape)) if return_last_state else None
    checkpoints = None
    if train:
        every = _kernels(backend).CHECKPOINT_STEPS
        # Flat, because a chunk axis of size 1 would make torch.compile specialise on short lengths.
        checkpoints = step.new_empty(batch * ((length + every - 1) // every) * math.prod(shape))
    return Outputs(x.new_empty((batch, length, *shape)), last_state, checkpoints)


def _allocate_gradients(problem: Problem) -> Gradients:
    inputs: tuple[Any, ...] = problem[: len(Gradients._fields)]
    return Gradients._make(
        [None if tensor is None else torch.empty_like(tensor, memory_format=_DENSE) for tensor in inputs]
    )


def _forward(*arguments: Any) -> tuple[Any, ...]:
    problem, options = Problem(*arguments[:_FIELDS]), arguments[_FIELDS:]
    outputs = _allocate_outputs(problem, *options)
    _kernels(options[0]).forward(problem, outputs)
    return tuple(outputs)


def _backward(*arguments: Any) -> tuple[Tensor | None, ...]:
    problem = Problem(*arguments[:_FIELDS])
    backend, checkpoints, d_out, d_last_state = arguments[_FIELDS:]
    if checkpoints is None:  # A program that was exported for inference is being trained.
        checkpoints = _forward(*problem, backend, False, True)[2]
    if d_last_state is not None:
        d_last_state = d_last_state.contiguous()
    gradients = _allocate_gradients(problem)
    _kernels(backend).backward(problem, checkpoints, d_out, d_last_state, gradients)
    return tuple(gradients)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...], eager: bool = False) -> None:
    out, _, checkpoints = output
    ctx.save_for_backward(*inputs[:_TENSOR_FIELDS], checkpoints)
    ctx.options = inputs[_TENSOR_FIELDS : _FIELDS + 1]
    ctx.out_shape, ctx.eager = out.shape, eager
    ctx.set_materialize_grads(False)
    if checkpoints is not None:
        ctx.mark_non_differentiable(checkpoints)


def _differentiate(ctx: Any, d_out: Tensor | None, d_last_state: Tensor | None, _: None) -> tuple[Any, ...]:
    operators.refuse_second_derivative("s5_scan")
    *tensors, checkpoints = ctx.saved_tensors
    if d_out is None:
        d_out = tensors[0].new_zeros(()).expand(ctx.out_shape)
    incoming: Any = (d_out, d_last_state)
    if operators.is_traced(d_out) or not ctx.eager:
        run = _backward_operator
    else:
        run, incoming = _backward, map(operators.in_memory, incoming)
    return *run(*tensors, *ctx.options, checkpoints, *incoming), *[None] * 6


class _EagerScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor | None, ...]:
        # A separate setup_context would make every call bind its arguments through `inspect`.
        output = _forward(*arguments)
        _save(ctx, arguments, output, eager=True)
        return output

    backward = staticmethod(_differentiate)  # type: ignore[assignment]


_forward_operator = operators.define(
    "s5_scan_forward",
    f"({_PROBLEM_SCHEMA}, str backend, bool return_last_state, bool train) -> (Tensor, Tensor?, Tensor?)",
    _rechecked(_forward),
    lambda *arguments: tuple(_allocate_outputs(Problem(*arguments[:_FIELDS]), *arguments[_FIELDS:])),
)
_backward_operator = operators.define(
    "s5_scan_backward",
    f"({_PROBLEM_SCHEMA}, str backend, Tensor? checkpoints, Tensor d_out, Tensor? d_last_state)"
    " -> (Tensor, Tensor, Tensor, Tensor?, Tensor?)",
    _rechecked(_backward),
    lambda *arguments: tuple(_allocate_gradients(Problem(*arguments[:_FIELDS]))),
)
torch.library.register_autograd("ssmkernels::s5_scan_forward", _differentiate, setup_context=_save)
