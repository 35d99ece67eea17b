"""A kernel that overwrites states and has no backward, as one operator for eager and for traced calls."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ssmkernels import backends
from ssmkernels.ops import operators
from ssmkernels.ops.fused import KernelModules, schema_types


class InPlaceOp:
    """Runs the kernels that lie in the package of `problem_type`. Each back end's module there has

        update(problem, out)

    A backward pass that reaches the output raises, so callers need no `torch.no_grad` and lose no gradient
    in silence.

    Args:
        name: the op's key in `backends.FUSED_BACKENDS_OF`.
        problem_type: a named tuple of arguments: the states, the main input, the other tensors, then options.
        recheck: checks a problem that a traced program rebuilt from new inputs, and restores its form.
        allocate: takes a problem, and returns its output unfilled.
        states: how many of the leading fields are overwritten.
    """

    def __init__(
        self,
        name: str,
        problem_type: Any,
        recheck: Callable[[Any], Any],
        allocate: Callable[[Any], Tensor],
        states: int = 1,
    ) -> None:
        self._name, self._problem_type, self._states = name, problem_type, states
        self._recheck, self._allocate = recheck, allocate
        self._kernels = KernelModules(problem_type.__module__.rpartition(".")[0])
        fields = schema_types(problem_type)
        self._tensors = sum(kind.startswith("Tensor") for kind in fields.values())
        fields |= {field: f"Tensor(a{i}!)" for i, field in enumerate(problem_type._fields[:states])}
        schema = f"({''.join(f'{kind} {field}, ' for field, kind in fields.items())}str backend) -> Tensor"
        self._operator = operators.define(
            name, schema, self._run_traced, self._allocate_traced, autograd=self._guard_traced
        )

    def run(self, problem: Any, backend: str) -> Tensor:
        """The output of a checked problem."""
        if operators.is_traced(problem[self._states]) or type(problem[0]) is not Tensor:
            return self._operator(*problem, backend)
        return self._guard(problem, self._update, backend)

    def _guard(self, problem: Any, update: Callable[[Any, str], Tensor], backend: str) -> Tensor:
        tensors = problem[: self._tensors]
        wanted = [t for t in tensors if t is not None and t.requires_grad] if torch.is_grad_enabled() else []
        if not wanted and not operators.is_transformed():
            return update(problem, backend)
        for name, state in zip(problem._fields, problem[: self._states], strict=False):
            # Its history would describe values that are gone. Once is enough, however long the decoding.
            if state.requires_grad and getattr(state.grad_fn, "op", None) != self._name:
                if state.is_leaf:
                    raise ValueError(f"{name} is a leaf that requires grad; expected one to overwrite")
                _Overwritten.apply(state, self._name)
        return _NoBackward.apply(self._name, lambda: update(problem, backend), *tensors)

    def _update(self, problem: Any, backend: str) -> Tensor:
        states = problem[: self._states]
        plain = problem._make((*map(_for_kernels, problem[: self._tensors]), *problem[self._tensors :]))
        out = self._allocate(plain)
        self._kernels[backend].update(plain, out)
        for state, written in zip(states, plain, strict=False):
            if written is not state:
                state.copy_(written)
        torch._C._increment_version(states)
        return out

    def _run_traced(self, *fields: Any) -> Tensor:
        problem, backend = self._recheck(self._problem_type._make(fields[:-1])), fields[-1]
        for tensor in problem[: self._states + 1]:
            backends.require(self._name, backend, tensor.device, tensor.dtype)
        return self._update(problem, backend)

    def _allocate_traced(self, *fields: Any) -> Tensor:
        return self._allocate(self._problem_type._make(fields[:-1]))

    def _guard_traced(self, *fields: Any) -> Tensor:
        def below_autograd(problem: Any, backend: str) -> Tensor:
            with torch._C._AutoDispatchBelowAutograd():
                return self._operator(*problem, backend)

        return self._guard(self._problem_type._make(fields[:-1]), below_autograd, fields[-1])


def check_no_overlap(name: str, state: Tensor) -> None:
    """Check that each axis steps over all the axes of smaller stride, so that no two elements coincide."""
    if torch.compiler.is_compiling() or state.is_contiguous():
        return
    reach = 0
    for stride, size in sorted(zip(state.stride(), state.shape, strict=True)):
        if size > 1 and stride <= reach and state.numel():
            raise ValueError(
                f"{name} has shape {tuple(state.shape)} and strides {state.stride()}; "
                "expected elements that do not overlap, as it is overwritten"
            )
        reach += stride * (size - 1)


def deciding_tensor(state: Tensor, x: Tensor) -> Tensor:
    """The one to choose a back end for. No kernel can write a float64 state."""
    return state if state.dtype == torch.float64 else x


def _for_kernels(tensor: Tensor | None) -> Tensor | None:
    if tensor is not None and tensor.dtype == torch.float64:
        tensor = tensor.float()
    return operators.in_memory(tensor)


def _raise_no_backward(gradient: Tensor, op: str) -> Tensor:
    raise RuntimeError(
        f"{op} has no backward pass. To train, run the whole sequence at once, "
        'or step inside `with ssmkernels.backend("reference"):`'
    )


# An operator, because torch.compile traces a backward pass that may never run.
_missing_gradient = operators.define(
    "missing_gradient",
    "(Tensor gradient, str op) -> Tensor",
    _raise_no_backward,
    lambda gradient, op: gradient.new_empty(()),
)


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: str, update: Callable[[], Tensor], *tensors: Tensor | None) -> Tensor:
        ctx.op, ctx.shapes = op, [t.shape if t is not None and t.requires_grad else None for t in tensors]
        return update()

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Sequence[Tensor | None]:
        missing = _missing_gradient(d_out, ctx.op)
        return None, None, *[None if shape is None else missing.expand(shape) for shape in ctx.shapes]


class _Overwritten(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state: Tensor, op: str) -> Tensor:
        ctx.op = op
        ctx.mark_dirty(state)
        return state

    @staticmethod
    def backward(ctx: Any, d_state: Tensor) -> Sequence[Tensor | None]:
        return _missing_gradient(d_state, ctx.op).expand(d_state.shape), None
