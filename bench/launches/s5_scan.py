"""The Triton launches of the S5 scan."""

from collections.abc import Callable
from typing import Any

import torch

from bench.cases.s5_scan import SHAPES
from bench.triton_rows import Call, inspector
from ssmkernels.ops.s5_scan import fused
from ssmkernels.ops.s5_scan.arguments import make_problem
from ssmkernels.ops.s5_scan.triton_plan import SEGMENT_STEPS


def _s5_scan(
    shape: tuple[int, ...],
    dtype: torch.dtype,
    direction: Any = "forward",
    time_last: bool = False,
    rare: bool = False,
) -> Callable[[], None]:
    """Forward with backward on unfilled tensors. `rare` takes every option that the main calls leave out."""

    def call() -> None:
        x = torch.empty(*shape, 2, dtype=dtype)
        x = x.movedim(1, -1).contiguous().movedim(-1, 1) if time_last else x
        Lambda, step = torch.empty(*shape[2:], 2), torch.empty(shape[2:])
        scale = None if rare else torch.empty(shape[:-1])
        state = torch.empty(shape[0], shape[-1], 2) if rare else None
        seq_idx = torch.empty(shape[:2], dtype=torch.int64) if rare else None
        rule = "bilinear" if rare else "zoh"
        problem = make_problem(x.requires_grad_(), Lambda, step, scale, direction, rule, state, seq_idx)
        out, last_state = fused.scan(problem, "triton", rare)
        if last_state is None:
            out.backward(torch.empty_like(out))
        else:
            (out.sum() + last_state.sum()).backward()

    return call


CALLS = {
    **{f"{shape} bfloat16": Call(_s5_scan(shape, torch.bfloat16)) for shape in SHAPES},
    f"{SHAPES[3]} float32": Call(_s5_scan(SHAPES[3], torch.float32)),
    "DecompSSM, 321 variates": Call(
        _s5_scan((32, 321, 3, 64), torch.float32, ["forward", "both", "forward"])
    ),
    "many short, time-last": Call(_s5_scan((2048, 32, 64), torch.bfloat16, time_last=True)),
    "every option, float16": Call(
        _s5_scan((1, 9000, 19), torch.float16, "backward", time_last=True, rare=True), main=False
    ),
}

inspect = inspector(CALLS, lambda launch: None if launch.kernel.name == "s5_add_sums" else SEGMENT_STEPS)
