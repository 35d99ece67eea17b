"""A kernel that overwrites states and has no backward, as one operator for eager and for traced calls."""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ssmkernels import backends
from ssmkernels.ops import operators
from ssmkernels.ops.fused import KernelModules, schema_types

Kernel = Callable[..., None]
Kernels = dict[str, Kernel]  # for one signature, by back end

_ORDINARY_TYPES = (Tensor, torch.nn.Parameter)
_MOST_SIGNATURES = 1024


class InPlaceOp:
    """Runs the kernels that lie in the package of `problem_type`. Each back end's module there has

        prepare(problem, out) -> kernel, to be called with a problem's tensors and then its output

    Decoding repeats one call on new values, and checking it takes longer than running it. So checks and
    kernels are remembered by signature: the options, and everything about each tensor but its memory.

    A backward pass that reaches the output raises, so callers need no `torch.no_grad` and lose no gradient
    in silence.

    Args:
        name: the op's key in `backends.FUSED_BACKENDS_OF`.
        problem_type: a named tuple of arguments: the states, the main input, the other tensors, then options.
        check: takes a problem, and looks at nothing but its signature.
        allocate: takes a problem, and returns its output unfilled.
        states: how many of the leading fields are overwritten.
        dense: the fields that the kernels need contiguous. They get no field in float64.
    """

    def __init__(
        self,
        name: str,
        problem_type: Any,
        check: Callable[[Any], None],
        allocate: Callable[[Any], Tensor],
        states: int = 1,
        dense: Sequence[str] = (),
    ) -> None:
        self._name, self._problem_type, self._states = name, problem_type, states
        self._check, self._allocate, self._dense = check, allocate, dense
        self._modules = KernelModules(problem_type.__module__.rpartition(".")[0])
        self._known: dict[Hashable, Kernels] = {}
        fields = schema_types(problem_type)
        self._tensors = sum(kind.startswith("Tensor") for kind in fields.values())
        fields |= {field: f"Tensor(a{i}!)" for i, field in enumerate(problem_type._fields[:states])}
        schema = f"({''.join(f'{kind} {field}, ' for field, kind in fields.items())}str backend) -> Tensor"
        self._operator = operators.define(
            problem_type.__module__.split(".")[-2],
            schema,
            self._run_traced,
            self._allocate_traced,
            autograd=self._guard_traced,
        )

    def check(self, problem: Any) -> Kernels | None:
        """Returns what `run` needs: None if the call must go through torch's dispatcher."""
        if operators.is_traced(problem[self._states]) or (signature := self._signature(problem)) is None:
            self._check(problem)
            return None
        return self._kernels_of(problem, signature)

    def run(self, problem: Any, backend: str, kernels: Kernels | None) -> Tensor:
        """The output of a checked problem."""
        if kernels is None:
            return self._operator(*problem, backend)
        return self._guard(problem, lambda: self._update(problem, backend, kernels))

    def _signature(self, problem: Any) -> Hashable:
        """None unless each tensor is ordinary and has in its memory just what it shows."""
        signature = list(problem[self._tensors :])
        for t in problem[: self._tensors]:
            if t is None:
                signature.append(None)
            elif (
                type(t) in _ORDINARY_TYPES
                and t.layout is torch.strided
                and not (t.is_nested or t.is_neg() or t._is_zerotensor())
            ):
                signature += t.shape, t.stride(), t.dtype, t.device
            else:
                return None
        return tuple(signature)

    def _kernels_of(self, problem: Any, signature: Hashable) -> Kernels:
        kernels = self._known.get(signature)
        if kernels is None:
            self._check(problem)
            if len(self._known) >= _MOST_SIGNATURES:
                self._known.clear()
            kernels = self._known[signature] = {}
        return kernels

    def _update(self, problem: Any, backend: str, kernels: Kernels) -> Tensor:
        out = self._allocate(problem)
        kernel = kernels.get(backend) or kernels.setdefault(backend, self._prepare(problem, backend, out))
        kernel(*problem[: self._tensors], out)
        torch._C._increment_version(problem[: self._states])
        return out

    def _prepare(self, problem: Any, backend: str, out: Tensor) -> Kernel:
        tensors, prepare = problem[: self._tensors], self._modules[backend].prepare
        for tensor in tensors[: self._states + 1]:
            backends.require(self._name, backend, tensor.device, tensor.dtype)
        dense = [field in self._dense for field in problem._fields]
        converted = list(map(_for_kernels, tensors, dense))
        kernel = prepare(problem._make((*converted, *problem[self._tensors :])), out)
        if all(map(operator.is_, converted, tensors)):
            return kernel
        return lambda *given: kernel(*map(_for_kernels, given[:-1], dense), given[-1])

    def _guard(self, problem: Any, update: Callable[[], Tensor]) -> Tensor:
        tensors = problem[: self._tensors]
        train = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
        if not train and not operators.is_transformed():
            return update()
        for name, state in zip(problem._fields, problem[: self._states], strict=False):
            if state.requires_grad:
                _close_history(self._name, name, state)
        return _NoBackward.apply(self._name, update, *tensors)

    def _run_traced(self, *fields: Any) -> Tensor:
        """A traced program keeps no check of the public function. The dispatcher has resolved lazy flags."""
        problem, backend = self._problem_type._make(fields[:-1]), fields[-1]
        signature = self._signature(problem)
        if signature is None:
            self._check(problem)
        return self._update(
            problem, backend, {} if signature is None else self._kernels_of(problem, signature)
        )

    def _allocate_traced(self, *fields: Any) -> Tensor:
        return self._allocate(self._problem_type._make(fields[:-1]))

    def _guard_traced(self, *fields: Any) -> Tensor:
        def update() -> Tensor:
            with torch._C._AutoDispatchBelowAutograd():
                return self._operator(*fields)

        return self._guard(self._problem_type._make(fields[:-1]), update)


def check_overwritable(name: str, state: Tensor) -> None:
    """Check that each element of `state` has memory of its own."""
    if torch.compiler.is_compiling():
        return
    if state.is_neg() or state._is_zerotensor():
        raise TypeError(f"{name} is a lazy negation or zero; expected values in memory, as it is overwritten")
    # Each axis must step over all the axes of smaller stride.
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


def strides_of(tensor: Tensor | None, rank: int) -> tuple[int, ...]:
    """`rank` strides, which are zero for missing last axes and for an absent tensor."""
    return (*(() if tensor is None else tensor.stride()), *[0] * rank)[:rank]


def _for_kernels(tensor: Tensor | None, dense: bool) -> Tensor | None:
    if tensor is None:
        return None
    tensor = tensor.float() if tensor.dtype == torch.float64 else tensor
    return tensor.contiguous() if dense else tensor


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


def _close_history(op: str, name: str, state: Any) -> None:
    """Make a backward pass through `state` raise: its history is about to describe values that are gone."""
    if state.is_leaf:
        raise ValueError(f"{name} is a leaf that requires grad; expected a tensor that may be overwritten")
    # Once is enough, or the graph would grow with every token.
    if __name__ not in state.grad_fn.metadata:
        state.add_(_NoBackward.apply(op, lambda: state.new_zeros(()), state))
        state.grad_fn.metadata[__name__] = True
