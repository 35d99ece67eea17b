"""The Triton launches of the selective scan."""

from collections.abc import Callable

import torch

from bench.cases.selective_scan import SHAPES
from bench.disassembly import Compiled
from bench.triton_rows import Call, inspector
from ssmkernels.ops.selective_scan import fused
from ssmkernels.ops.selective_scan.arguments import make_problem
from ssmkernels.ops.selective_scan.triton_plan import CHUNK_STEPS


def _scan(
    shape: tuple[int, ...], dtype: torch.dtype = torch.bfloat16, time_last: bool = True, rare: bool = False
) -> Callable[[], None]:
    """A gated forward with backward on unfilled tensors. `rare` takes the options that others leave out."""
    batch, length, channels, state = shape

    def sequence(rows: int, columns: int = length) -> torch.Tensor:
        if time_last:
            return torch.empty(batch, rows, columns, dtype=dtype)
        return torch.empty(batch, columns, rows, dtype=dtype).mT

    def call() -> None:
        u, delta, z = [sequence(channels) for _ in range(3)]
        A = torch.empty(channels, state, dtype=torch.complex64 if rare else torch.float32)
        B, C = (sequence(state, 2 * length), A) if rare else (sequence(state), sequence(state))
        initial_state = A.new_empty(batch, *A.shape) if rare else None
        seq_idx = torch.empty(batch, length, dtype=torch.int64) if rare else None
        D, bias = torch.empty(channels), torch.empty(channels)
        problem = make_problem(
            u.requires_grad_(), delta, A, B, C, D, z, bias, initial_state, seq_idx, True, rare
        )
        outputs = [output for output in fused.scan(problem, "triton", rare) if output is not None]
        torch.autograd.grad(outputs, u, [torch.empty_like(output) for output in outputs])

    return call


def _bare_scan() -> None:
    u, A, B = torch.empty(2, 64, 40, requires_grad=True), torch.empty(64, 4), torch.empty(2, 4, 40)
    problem = make_problem(u, u, A, B, B, None, None, None, None, None, False, False)
    fused.scan(problem, "triton", False)[0].sum().backward()


def _updates(launch: Compiled) -> int | None:
    """A thread's state updates in one chunk. A call's count is the sum over the launches of a pass."""
    if launch.kernel.name in ("selective_single_step", "selective_chain_spans"):
        return None
    form = launch.arguments["FORM"]
    return CHUNK_STEPS * form.depth * form.blocks


CALLS = {
    **{f"{shape} bfloat16": Call(_scan(shape)) for shape in (*SHAPES, (10272, 1, 256, 256))},
    f"{SHAPES[0]} bfloat16, channel-last": Call(_scan(SHAPES[0], time_last=False)),
    f"{SHAPES[0]} float32": Call(_scan(SHAPES[0], torch.float32)),
    "no option, float32": Call(_bare_scan),
    "every option, float16": Call(_scan((2, 9000, 5, 19), torch.float16, False, rare=True), main=False),
}

inspect = inspector(CALLS, _updates, lambda launch: launch.arguments["FORM"].blocks)
