"""`python -m bench gpu`: a whole visit to a GPU. Each stage is its own process and adds to the record."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from bench import record, smoke, suite
from bench.cases import CASES

# Each stage's share of the visit's time. What one leaves unused goes to those after it.
STAGES = {"smoke": 60, "tests": 150, "sanitizer": 45, "sweep": 65, "timings": 260}
_VISIT_SECONDS = 580
_ROW_SECONDS = 25  # kept back for starting the timings and for their last row
_SANITIZER_TOOLS = ("memcheck", "racecheck")
_KERNEL_NAME_PARTS = ("s4d_", "s5_", "fft_", "selective_", "conv", "state_update", "token_")


def run(stages: Sequence[str], path: Path, dry_run: bool, commit: str | None) -> int:
    """Returns the exit status: 1 if a stage failed."""
    deadline = time.monotonic() + _VISIT_SECONDS
    record.begin(path, _device(dry_run), commit)
    if dry_run:
        os.environ["TRITON_INTERPRET"] = "1"
    failed = False
    for i, stage in enumerate(stages):
        seconds = (deadline - time.monotonic()) * STAGES[stage] / sum(STAGES[later] for later in stages[i:])
        outcome = _outcome(_command(stage, path, dry_run, seconds), seconds)
        failed |= outcome.startswith("FAILED")
        record.update(path, stages=record.load(path).get("stages", {}) | {stage: outcome})
    return int(failed)


def _outcome(command: Sequence[str], seconds: float) -> str:
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, process_group=0) as process:
        try:
            output = process.communicate(timeout=seconds)[0]
        except subprocess.TimeoutExpired:
            return f"FAILED: stopped after {seconds:.0f} s; `--stages` gives a stage the whole visit"
        finally:
            if process.returncode is None:
                # Its workers too, or they would keep the GPU busy during the timings.
                os.killpg(process.pid, signal.SIGKILL)
    print(output, flush=True)
    last_line = output.strip().rpartition("\n")[2]
    return f"FAILED ({process.returncode}): {last_line}" if process.returncode else last_line


def _device(dry_run: bool) -> torch.device:
    return torch.device("cpu" if dry_run else "cuda")


def _command(stage: str, path: Path, dry_run: bool, seconds: float = 0) -> list[str]:
    return [sys.executable, "-m", "bench.gpu", stage, str(path), str(seconds), *(["dry"] if dry_run else [])]


def _tests(dry_run: bool) -> int:
    workers = ["--collect-only", "-qq"] if dry_run else ["-n", str(min(14, os.cpu_count() or 1))]
    selection = ["-k", "triton or cuda or gpu", "--ignore", "tests/bench", "--tb=short", "-q"]
    return subprocess.run([sys.executable, "-m", "pytest", *selection, *workers], cwd=record.ROOT).returncode


def _sanitize(path: Path, dry_run: bool) -> str:
    if dry_run or not shutil.which("compute-sanitizer"):
        return "skipped: needs a GPU and compute-sanitizer"
    # Without torch's caching allocator every tensor has bounds of its own, but no graph can be captured.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    ours_only = [word for part in _KERNEL_NAME_PARTS for word in ("--kernel-name", f"kns={part}")]
    for tool in _SANITIZER_TOOLS:
        sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *ours_only]
        subprocess.run(
            [*sanitizer, *_command("smoke without graphs", path, dry_run)], env=environment, check=True
        )
    return f"passed {' and '.join(_SANITIZER_TOOLS)}"


def _cuda_on_host() -> contextlib.AbstractContextManager[None]:
    from tests.cuda import host

    return contextlib.nullcontext() if host.absence() else host.emulated()


def _run_stage(stage: str, path: Path, seconds: float, dry_run: bool) -> None:
    """The last line that a stage prints is its outcome."""
    device = _device(dry_run)
    if stage.startswith("smoke"):
        print(smoke.run(device, graphs=stage == "smoke" and not dry_run))
    elif stage == "tests":
        sys.exit(_tests(dry_run))
    elif stage == "sanitizer":
        print(_sanitize(path, dry_run))
    elif stage == "sweep":
        if dry_run:
            from tests.backends import triton_interpreter

            triton_interpreter.install()
        from bench import sweep, sweep_cuda

        with _cuda_on_host() if dry_run else contextlib.nullcontext():
            record.update(path, cuda_sweep=sweep_cuda.run(device, tiny=dry_run))

        record.update(path, sweep=sweep.run(device, tiny=dry_run))
        print("done")
    else:
        left = suite.run(list(CASES), device, path, tiny=dry_run, seconds=seconds - _ROW_SECONDS)
        print(f"out of time before finishing {', '.join(left)}" if left else "done")


if __name__ == "__main__":
    _run_stage(sys.argv[1], Path(sys.argv[2]), float(sys.argv[3]), dry_run=len(sys.argv) > 4)
