"""What the compiler makes of the real GPU launches. The counts guide tuning; none is a speed."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from tabulate import tabulate

from bench.cases.s5_scan import SHAPES
from bench.disassembly import Compiled, compile_only
from ssmkernels.ops.s5_scan import fused
from ssmkernels.ops.s5_scan.arguments import make_problem
from ssmkernels.ops.s5_scan.triton_plan import SEGMENT_STEPS

CONSUMER_SHARED_BYTES = 99 * 1024
_H100_MULTIPROCESSORS = 132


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


# Each call, and whether it is a main configuration, which may not spill.
CALLS = {
    **{f"{shape} bfloat16": (_s5_scan(shape, torch.bfloat16), True) for shape in SHAPES},
    f"{SHAPES[3]} float32": (_s5_scan(SHAPES[3], torch.float32), True),
    "DecompSSM, 321 variates": (
        _s5_scan((32, 321, 3, 64), torch.float32, ["forward", "both", "forward"]),
        True,
    ),
    "many short, time-last": (_s5_scan((2048, 32, 64), torch.bfloat16, time_last=True), True),
    "every option, float16": (
        _s5_scan((1, 9000, 19), torch.float16, "backward", time_last=True, rare=True),
        False,
    ),
}


def _describe(launch: Compiled) -> dict[str, Any]:
    resources = launch.resources()
    warps = resources["warps"]
    by_registers = 65536 // (32 * -(-resources["registers"] // 8) * 8) // warps
    resident = min(by_registers, 64 // warps, 32, launch.programs / _H100_MULTIPROCESSORS) * warps
    row = {"kernel": launch.kernel.name, "programs": launch.programs, **resources, "resident warps": resident}
    if launch.kernel.name != "s5_add_sums":
        loop = launch.main_loop()
        counts = {"instructions": loop.total(), "exponentials": loop["MUFU"], "shuffles": loop["SHFL"]}
        row |= {name: count / SEGMENT_STEPS for name, count in counts.items()}
    return row


def inspect(capability: int) -> Iterator[dict[str, Any]]:
    for name, (call, main) in CALLS.items():
        with compile_only(capability) as launches:
            call()
        for launch in launches:
            row = _describe(launch)
            fits = row["shared"] <= CONSUMER_SHARED_BYTES and not (main and row["spilled"])
            yield {"call": name, **row, "verdict": "ok" if fits else "FAILS"}


def run(capabilities: list[int]) -> int:
    """Print a table for each architecture. Returns 1 if a launch fails its resource check, else 0."""
    failed = False
    for capability in capabilities:
        rows = list(inspect(capability))
        print(f"\nsm_{capability}. Counts are per state update; resident warps per H100 multiprocessor.\n")
        print(tabulate(rows, "keys", "github", floatfmt=".1f"))
        failed |= any(row["verdict"] != "ok" for row in rows)
    return int(failed)
