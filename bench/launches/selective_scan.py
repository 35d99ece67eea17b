"""The Triton launches of the selective scan."""

from collections.abc import Callable

import torch

from bench.disassembly import Compiled
from bench.triton_rows import Call, inspector
from ssmkernels.ops.selective_scan import fused
from ssmkernels.ops.selective_scan.arguments import make_problem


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


def _updates(launch: Compiled) -> float | None:
    """One turn of the longest loop is one chunk. The loop over blocks of states stands in it once."""
    return None


CALLS = {"(8, 2048, 2048, 16)": Call(_scan((8, 2048, 2048, 16)), main=False)}

inspect = inspector(CALLS, _updates)
