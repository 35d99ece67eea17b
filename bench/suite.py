"""Measuring many rows into a record."""

import concurrent.futures
import itertools
import math
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch._dynamo.config
import torch._inductor.config

from bench import record, runner
from bench.cases import CASES
from bench.contest import Case, Setting, Target

DTYPES = {"cpu": (torch.float32,), "cuda": (torch.bfloat16, torch.float32)}

# Read when JAX starts: it would take most of the GPU's memory, and compile again in every process.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(tempfile.gettempdir(), "ssmkernels-bench-jax")))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
# Several peers share one compiled function, each with its own strides and a shorter last piece.
torch._dynamo.config.recompile_limit = 32


def settings_of(case: Case, device: torch.device, seed: int | None, tiny: bool) -> list[Setting]:
    shapes = (
        [case.tiny_shape]
        if tiny
        else case.shapes[device.type]
        if seed is None
        else runner.random_shapes(case, seed)
    )
    return [Setting(shape, device, dtype) for dtype in DTYPES[device.type] for shape in shapes]


def in_processes(function: Callable[..., Any], jobs: Iterable[tuple[Any, ...]]) -> None:
    """Run `function` on each job, on all cores, for the sake of the compilers' disk caches that it fills."""
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(min(16, os.cpu_count() or 1), context) as pool:
        for future in [pool.submit(function, *job) for job in jobs]:
            if error := future.exception():
                print(f"compiling ahead failed: {error!r:.300}", file=sys.stderr)


def _compile_ahead(name: str, setting: Setting, contender: str) -> None:
    torch._inductor.config.compile_threads = 1
    runner.prepare(CASES[name], setting, only=contender)
    torch.cuda.empty_cache()


def by_worth(case: Case, setting: Setting) -> tuple[int, bool, bool]:
    """The targets' dtype first. Within a dtype the ops, then layers and models, then cases with no target."""
    device_type = setting.device.type
    untargeted = case.targets[device_type] == Target()
    return DTYPES[device_type].index(setting.dtype), untargeted, case.name not in case.ops


def run(
    names: Sequence[str],
    device: torch.device,
    path: Path,
    seed: int | None = None,
    tiny: bool = False,
    seconds: float = math.inf,
) -> list[str]:
    """Measure the named cases. Each row is saved as soon as it is done, and other cases' rows are kept.

    No row starts after `seconds`. Returns the cases, each with its dtype, that were then unfinished.
    """
    deadline = time.monotonic() + seconds
    cases = [case for name, case in CASES.items() if name in names]
    waiting = [(case, setting) for case in cases for setting in settings_of(case, device, seed, tiny)]
    if device.type == "cuda":
        waiting.sort(key=lambda pair: by_worth(*pair))
    rows = [row for row in record.load(path).get("rows", []) if row["case"] not in names]
    sample_seconds = 0 if tiny else 0.01 if device.type == "cuda" else 0.1
    unfinished = []
    for (case, dtype), group in itertools.groupby(waiting, lambda pair: (pair[0], pair[1].dtype)):
        settings = [setting for _, setting in group]
        if device.type == "cuda" and case.compiles and time.monotonic() < deadline:
            jobs = [(case.name, each, name) for each in settings for name in case.build(each).contenders]
            in_processes(_compile_ahead, jobs)
        for setting in settings:
            if time.monotonic() >= deadline:
                unfinished.append(f"{case.name} in {str(dtype).removeprefix('torch.')}")
                break
            print(f"{case.name} {setting.shape} {dtype}", file=sys.stderr, flush=True)
            with torch.compiler.set_stance("force_eager" if tiny else "default"):
                rows.append(runner.measure(case, setting, sample_seconds))
            record.update(path, rows=sorted(rows, key=lambda row: list(CASES).index(row["case"])))
    return unfinished
