"""The launches of the CUDA selective scan, and the limits that they are held to."""

import math
import shutil
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from bench import static_cuda
from bench.cases.selective_scan import SHAPES
from bench.triton_rows import CONSUMER_SHARED_BYTES, resident_warps
from ssmkernels.ops.selective_scan import cuda

_H100_MULTIPROCESSORS = 132
_FEWEST_RESIDENT_WARPS = 7  # about two for each scheduler, with 8 independent states in each thread
_MOST_BYTES_PER_UPDATE = 0.6
_TARGETS = (9, 30)  # instructions per state update over all passes, forward and backward
_WARPS, _ROUND_STATES, _WARP_STATES = 2, 16, 8  # as in csrc/cuda/selective_call.h
_FORMS = ("aligned", "time-last", "channel-last", "any layout", "packed")  # `Form` there
_MANGLED = {torch.bfloat16: "NS_8BFloat16E", torch.float16: "NS_7Float16E", torch.float32: "f"}


class Call(NamedTuple):
    shape: tuple[int, ...]
    form: str
    ceilings: tuple[float, float] | None = _TARGETS  # above a target that is missed, to catch regressions
    dtype: torch.dtype = torch.bfloat16


# A split of time adds a pass, and all forms but the aligned move an element at a time.
CALLS = [
    Call(SHAPES[0], "aligned"),
    Call(SHAPES[1], "aligned", (15.5, 32)),
    Call(SHAPES[2], "time-last", (10, 30)),
    Call(SHAPES[3], "time-last"),
    Call(SHAPES[0], "channel-last", (9.5, 30)),
    Call(SHAPES[1], "channel-last", (16, 33)),
    Call(SHAPES[0], "any layout", (11, 30)),
    Call(SHAPES[0], "aligned", dtype=torch.float16),
    Call(SHAPES[0], "aligned", dtype=torch.float32),
    # Its loop holds one walk for chunks with a restart and one for those without, so it has no one count.
    Call(SHAPES[0], "packed", None),
    Call(SHAPES[3], "packed", None, torch.float32),
]


def inspect(capability: int, count: bool) -> Iterator[dict[str, Any]]:
    if not shutil.which("nvcc"):
        yield {"verdict": "FAILS: needs nvcc on PATH, which `make nvcc` provides"}
        return
    with static_cuda.compiled("selective", capability, _H100_MULTIPROCESSORS) as library:
        cuda.make_plan.cache_clear()
        for call in CALLS:
            for name in cuda.SETTINGS:
                yield from _inspect_pass(library, call, name, count, capability == 90)
        cuda.make_plan.cache_clear()


def _inspect_pass(
    library: static_cuda.Library, call: Call, name: str, count: bool, is_h100: bool
) -> Iterator[dict[str, Any]]:
    batch, length, channels, state = call.shape
    plan = cuda.make_plan(name, (batch, channels, length), state, 1, call.dtype, torch.device("cuda"))
    backward, rounds = name == "backward", math.ceil(state / _ROUND_STATES)
    arguments = f"{_MANGLED[call.dtype]}LNS0_4FormE{_FORMS.index(call.form)}E"
    # For each kernel: its name, its shared bytes, the share of the spans that it walks, and its inner loops.
    kernels = {name: (f"{name}I{arguments}", plan.shared_bytes, 1.0, [rounds, _WARP_STATES][: 1 + backward])}
    if plan.spans > 1:
        summary = f"summaryILi{'n' * backward}1E{arguments}"
        kernels = {"summary": (summary, plan.summary_shared_bytes, 1 - 1 / plan.spans, [rounds])} | kernels
    checkpoint_floats = batch * ((length - 1) // cuda.CHECKPOINT_STEPS) * channels * state
    extra_bytes = 4 * (checkpoint_floats + plan.workspace_floats) / math.prod(call.shape)

    whole_pass = 0.0
    for kernel, (symbol, shared, share, trips) in kernels.items():
        resources = library.resources(symbol) | {"shared": shared, "warps": _WARPS}
        warps = resident_warps(plan.blocks, resources)
        label = f"{call.shape} {str(call.dtype).removeprefix('torch.')}, {call.form}"
        row = {"call": label, "kernel": kernel, "blocks": plan.blocks, **resources, "resident warps": warps}
        row["extra bytes"] = f"{extra_bytes:.2f} B"
        checks = {"shared": shared <= CONSUMER_SHARED_BYTES, "memory": extra_bytes <= _MOST_BYTES_PER_UPDATE}
        checks["spills"] = not resources["spilled"]
        verdict = "ok" if call.ceilings else "not counted; no fewer than any layout"
        if call.ceilings:
            checks["warps"] = warps >= _FEWEST_RESIDENT_WARPS
        if call.ceilings and count:
            loop = library.count(symbol, trips)
            scale = share / (rounds * _WARP_STATES * cuda.CHECKPOINT_STEPS)
            whole_pass += loop.total() * scale
            row |= {"instructions": loop.total() * scale, "exponentials": loop["MUFU"] * scale}
            row |= {"shuffles": loop["SHFL"] * scale, "pass so far": whole_pass}
            checks["instructions"] = not is_h100 or whole_pass <= call.ceilings[backward]
            if is_h100 and whole_pass > _TARGETS[backward]:
                verdict = f"misses the target of {_TARGETS[backward]}"
            checks["atomics"] = not any(opcode.startswith(("ATOM", "RED")) for opcode in loop)
        failures = [check for check, passed in checks.items() if not passed]
        yield row | {"verdict": f"FAILS: {', '.join(failures)}" if failures else verdict}
