"""A forward and a backward kernel as one differentiable operator, for eager and for traced calls."""

import functools
import importlib
import typing
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ssmkernels import backends
from ssmkernels.ops import operators

# A checkpoint buffer that could have size 0 or 1 ends with this many more, or torch.compile would specialise.
SPARE_CHECKPOINT_FLOATS = 2

_MODULES = {"cpu": "native", "triton": "triton", "cuda": "cuda"}
_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    bool: "bool",
    int: "SymInt",
    Sequence[int]: "int[]",
}


class Outputs(NamedTuple):
    """What a forward kernel fills."""

    out: Tensor  # in the dtype of the main input
    last_state: Tensor | None
    checkpoints: Tensor | None  # the state before every few steps, flat, in an order of the back end's choice


class KernelModules(dict[str, ModuleType]):
    """The module of each back end in an op's package, imported when it is first needed."""

    def __init__(self, package: str) -> None:
        self._package = package

    def __missing__(self, backend: str) -> ModuleType:
        return self.setdefault(backend, importlib.import_module(f"{self._package}.{_MODULES[backend]}"))


class FusedOp:
    """Runs the kernels that lie in the package of `problem_type`. Each back end's module there has

        forward(problem, outputs)
        backward(problem, checkpoints, d_out, d_last_state, gradients)

    Args:
        name: the op's key in `backends.FUSED_BACKENDS_OF`.
        problem_type: a named tuple of checked arguments: the main input, the other tensors that get
            gradients, the remaining tensors, and then options.
        gradients_type: a named tuple with the leading fields of `problem_type`.
        recheck: checks a problem that a traced program rebuilt from new inputs, and restores its form. It
            keeps none of the public function's checks, and no conversion that its example did not need.
        allocate_outputs: takes a problem, the back end's module, `return_last_state` and `train`.
        allocate_gradients: takes a problem. By default each gradient is laid out like its tensor.
    """

    def __init__(
        self,
        name: str,
        problem_type: Any,
        gradients_type: Any,
        recheck: Callable[[Any], Any],
        allocate_outputs: Callable[[Any, ModuleType, bool, bool], Outputs],
        allocate_gradients: Callable[[Any], Any] | None = None,
    ) -> None:
        allocate_gradients = allocate_gradients or functools.partial(_like_their_tensors, gradients_type)
        self._name, self._problem_type, self._recheck = name, problem_type, recheck
        self._allocate_outputs, self._allocate_gradients = allocate_outputs, allocate_gradients
        self._kernels = KernelModules(problem_type.__module__.rpartition(".")[0])
        fields = schema_types(problem_type)
        self._fields, self._differentiable = len(fields), len(gradients_type._fields)
        self._tensors = sum(kind.startswith("Tensor") for kind in fields.values())
        leading = "".join(f"{kind} {field}, " for field, kind in fields.items()) + "str backend"
        self._forward_operator = self._define(
            f"{name}_forward",
            f"({leading}, bool return_last_state, bool train) -> (Tensor, Tensor?, Tensor?)",
            self._forward_traced,
            lambda problem, backend, *options: allocate_outputs(problem, self._kernels[backend], *options),
        )
        self._backward_operator = self._define(
            f"{name}_backward",
            f"({leading}, Tensor? checkpoints, Tensor d_out, Tensor? d_last_state)"
            f" -> ({', '.join(schema_types(gradients_type).values())})",
            self._backward,
            lambda problem, *_: allocate_gradients(problem),
        )
        torch.library.register_autograd(
            f"ssmkernels::{name}_forward", self._differentiate_traced, setup_context=self._save_traced
        )

    def run(self, problem: Any, backend: str, return_last_state: bool) -> tuple[Tensor, Any]:
        """The output, and the last state if that is asked for."""
        tensors = problem[: self._tensors]
        train = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
        if operators.is_traced(problem[0]):
            return self._forward_operator(*_paired(problem), backend, return_last_state, train)[:2]
        problem = problem._make((*map(operators.in_memory, tensors), *problem[self._tensors :]))
        transformed = operators.is_transformed()
        if train or transformed:
            apply = _EagerCall.apply if transformed else _apply_directly
            return apply(*problem[: self._differentiable], (self, problem, backend, return_last_state, train))
        return self._forward(problem, backend, return_last_state, train)[:2]

    def _forward(self, problem: Any, backend: str, return_last_state: bool, train: bool) -> Outputs:
        kernels = self._kernels[backend]
        outputs = self._allocate_outputs(problem, kernels, return_last_state, train)
        kernels.forward(problem, outputs)
        return outputs

    def _forward_traced(self, problem: Any, backend: str, return_last_state: bool, train: bool) -> Outputs:
        kernels = self._kernels[backend]
        outputs = self._allocate_outputs(problem, kernels, return_last_state, train)
        if outputs.checkpoints is not None:
            # Here they are a result, and torch.library.opcheck compares all of it between runs.
            outputs.checkpoints[-SPARE_CHECKPOINT_FLOATS:].zero_()
        kernels.forward(problem, outputs)
        return outputs

    def _backward(
        self,
        problem: Any,
        backend: str,
        checkpoints: Tensor | None,
        d_out: Tensor,
        d_last_state: Tensor | None,
    ) -> Any:
        if checkpoints is None:  # A program that was exported for inference is being trained.
            checkpoints = self._forward(problem, backend, False, True).checkpoints
        if d_last_state is not None:
            d_last_state = d_last_state.contiguous()
        gradients = self._allocate_gradients(problem)
        self._kernels[backend].backward(problem, checkpoints, d_out, d_last_state, gradients)
        return gradients

    def _save(self, ctx: Any, problem: Any, backend: str, outputs: Outputs) -> None:
        ctx.save_for_backward(*problem[: self._tensors], outputs.checkpoints)
        ctx.options, ctx.backend, ctx.out_shape = problem[self._tensors :], backend, outputs.out.shape
        ctx.set_materialize_grads(False)

    def _differentiate(
        self, ctx: Any, d_out: Tensor | None, d_last_state: Tensor | None, eager: bool
    ) -> Sequence[Any]:
        operators.refuse_second_derivative(self._name)
        *tensors, checkpoints = ctx.saved_tensors
        problem = self._problem_type._make((*tensors, *ctx.options))
        if d_out is None:
            d_out = problem[0].new_zeros(()).expand(ctx.out_shape)
        if eager and not operators.is_traced(d_out):
            incoming: Any = map(operators.in_memory, (d_out, d_last_state))
            return self._backward(problem, ctx.backend, checkpoints, *incoming)
        gradients = self._backward_operator(*_paired(problem), ctx.backend, checkpoints, d_out, d_last_state)
        return [
            torch.view_as_complex(gradient) if gradient is not None and tensor.is_complex() else gradient
            for gradient, tensor in zip(gradients, tensors, strict=False)
        ]

    def _define(
        self, name: str, schema: str, run: Callable[..., Any], allocate: Callable[..., Any]
    ) -> Callable[..., Any]:
        def on_problem(function: Callable[..., Any]) -> Callable[..., Any]:
            return lambda *fields: tuple(
                function(self._recheck(self._problem_type(*fields[: self._fields])), *fields[self._fields :])
            )

        def run_if_able(problem: Any, backend: str, *others: Any) -> Any:
            backends.require(self._name, backend, problem[0].device, problem[0].dtype)
            return run(problem, backend, *others)

        return operators.define(name, schema, on_problem(run_if_able), on_problem(allocate))

    def _save_traced(self, ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        outputs = Outputs(*output)
        self._save(ctx, self._problem_type(*inputs[: self._fields]), inputs[self._fields], outputs)
        if outputs.checkpoints is not None:
            ctx.mark_non_differentiable(outputs.checkpoints)

    def _differentiate_traced(
        self, ctx: Any, d_out: Tensor | None, d_last_state: Tensor | None, _: None
    ) -> Any:
        gradients = self._differentiate(ctx, d_out, d_last_state, eager=False)
        return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


def no_checkpoints(like: Tensor, train: bool) -> Tensor | None:
    """For a backward pass that needs only the inputs. It would take None for checkpoints yet to be made."""
    return like.new_empty(0) if train else None


def _like_their_tensors(gradients_type: Any, problem: Any) -> Any:
    tensors = problem[: len(gradients_type._fields)]
    return gradients_type._make([None if tensor is None else torch.empty_like(tensor) for tensor in tensors])


def schema_types(named_tuple: Any) -> dict[str, str]:
    return {field: _SCHEMA_TYPES[kind] for field, kind in typing.get_type_hints(named_tuple).items()}


def _paired(problem: Any) -> list[Any]:
    """Inductor has no code for complex tensors."""
    return [operators.as_pairs(field) if isinstance(field, Tensor) else field for field in problem]


class _EagerCall(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor | None]:
        """Takes the differentiable tensors, for autograd to see, and then the op with its arguments."""
        ctx.op, problem, backend, *options = arguments[-1]
        outputs = ctx.op._forward(problem, backend, *options)
        ctx.op._save(ctx, problem, backend, outputs)
        return outputs[:2]

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_last_state: Tensor | None) -> tuple[Any, ...]:
        return *ctx.op._differentiate(ctx, d_out, d_last_state, eager=True), None


# The Python layer of Function.apply only serves torch.func, and is a twentieth of a small call.
_apply_directly = super(torch.autograd.Function, _EagerCall).apply  # type: ignore[attr-defined]
