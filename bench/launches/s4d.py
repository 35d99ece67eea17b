"""The Triton launches of S4D's filter and scan."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from bench.disassembly import Compiled
from bench.triton_rows import Call, inspector
from ssmkernels.ops.s4d_conv import fused
from ssmkernels.ops.s4d_conv.arguments import make_problem
from ssmkernels.ops.s4d_kernel import fused as fused_filter
from ssmkernels.ops.s4d_kernel.arguments import make_problem as make_filter_problem
from ssmkernels.ops.s4d_kernel.triton_modes import STEPS, THREADS


def _scan(
    shape: tuple[int, ...], dtype: torch.dtype = torch.bfloat16, rates: bool = False, rare: bool = False
) -> Callable[[], None]:
    """A gated forward with backward on unfilled tensors. `rare` is channel-last and has both states."""
    batch, length, channels, modes = shape

    def sequence() -> torch.Tensor:
        if rare:
            return torch.empty(batch, length, channels, dtype=dtype).mT
        return torch.empty(batch, channels, length, dtype=dtype)

    def call() -> None:
        u, A = sequence().requires_grad_(length > 1), torch.empty(channels, modes, 2)
        step = torch.empty((batch, channels) if rates else (channels,))
        state = torch.empty(batch, *A.shape) if rare else None
        problem = make_problem(u, A, A, step, torch.empty(channels), sequence(), state, rates)
        outputs = [output for output in fused.scan(problem, "triton", rare) if output is not None]
        if u.requires_grad:
            torch.autograd.grad(outputs, u, [torch.empty_like(output) for output in outputs])

    return call


def _filter() -> None:
    A = torch.empty(384, 32, 2, requires_grad=True)
    kernel = fused_filter.generate(make_filter_problem(A, A, torch.empty(12, 384), 1280), "triton", False)[0]
    torch.autograd.grad(kernel, A, torch.empty_like(kernel))


def _elements(launch: Compiled) -> float | None:
    """A thread's samples in one tile."""
    if launch.kernel.name not in ("s4d_scan", "s4d_gradients"):
        return None
    return launch.arguments["FORM"].chunks * STEPS.value / THREADS.value


CALLS = {
    "(64, 1024, 768, 32) bfloat16": Call(_scan((64, 1024, 768, 32))),
    "12 filters": Call(_filter),
    "one step": Call(_scan((64, 1, 384, 32), rare=True)),
}
# These take long to compile, so they are left to the last architecture asked for, which also gets the counts.
MORE_CALLS = {
    "(128, 1280, 384, 32) float32, with rates": Call(_scan((128, 1280, 384, 32), torch.float32, rates=True)),
    "every option, float16": Call(_scan((1, 9001, 8, 40), torch.float16, rare=True), main=False),
}


def inspect(capability: int, count: bool) -> Iterator[dict[str, Any]]:
    calls = CALLS | MORE_CALLS if count else CALLS
    return inspector(calls, _elements, on_tensor_cores=True)(capability, count)
