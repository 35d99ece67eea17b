"""`python -m bench gpu`: a whole visit to a GPU. Each stage is its own process and adds to the record."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from bench import record, smoke, suite
from bench.cases import CASES

# Each stage's time limit in seconds.
STAGES = {"smoke": 90, "tests": 300, "sanitizer": 120, "sweep": 240, "timings": 420}
_SANITIZER_TOOLS = ("memcheck", "racecheck")


def run(stages: Sequence[str], path: Path, dry_run: bool, commit: str | None) -> int:
    """Returns the exit status: 1 if a stage failed."""
    record.begin(path, _device(dry_run), commit)
    if dry_run:
        os.environ["TRITON_INTERPRET"] = "1"
    failed = False
    for stage in stages:
        try:
            result = subprocess.run(
                _command(stage, path, dry_run), stdout=subprocess.PIPE, text=True, timeout=STAGES[stage]
            )
            print(result.stdout, flush=True)
            last_line = result.stdout.strip().rpartition("\n")[2]
            outcome = f"FAILED ({result.returncode}): {last_line}" if result.returncode else last_line
        except subprocess.TimeoutExpired:
            outcome = f"FAILED: stopped after {STAGES[stage]} s"
        failed |= outcome.startswith("FAILED")
        record.update(path, stages=record.load(path).get("stages", {}) | {stage: outcome})
    return int(failed)


def _device(dry_run: bool) -> torch.device:
    return torch.device("cpu" if dry_run else "cuda")


def _command(stage: str, path: Path, dry_run: bool) -> list[str]:
    return [sys.executable, "-m", "bench.gpu", stage, str(path), *(["dry"] if dry_run else [])]


def _tests(dry_run: bool) -> int:
    workers = ["--collect-only", "-qq"] if dry_run else ["-n", str(min(14, os.cpu_count() or 1))]
    selection = ["-k", "triton or cuda or gpu", "--ignore", "tests/bench", "--tb=short", "-q"]
    return subprocess.run([sys.executable, "-m", "pytest", *selection, *workers], cwd=record.ROOT).returncode


def _sanitize(path: Path, dry_run: bool) -> str:
    if dry_run or not shutil.which("compute-sanitizer"):
        return "skipped: needs a GPU and compute-sanitizer"
    # Without torch's caching allocator every tensor has bounds of its own, but no graph can be captured.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    for tool in _SANITIZER_TOOLS:
        sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--kernel-name", "kns=s5_"]
        subprocess.run(
            [*sanitizer, *_command("smoke without graphs", path, dry_run)], env=environment, check=True
        )
    return f"passed {' and '.join(_SANITIZER_TOOLS)}"


def _run_stage(stage: str, path: Path, dry_run: bool) -> None:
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
        from bench import sweep

        record.update(path, sweep=sweep.run(device, tiny=dry_run))
        print("done")
    else:
        suite.run(list(CASES), device, path, tiny=dry_run)
        print("done")


if __name__ == "__main__":
    _run_stage(sys.argv[1], Path(sys.argv[2]), dry_run=len(sys.argv) > 3)
