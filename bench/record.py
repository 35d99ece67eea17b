"""The record of a benchmark run: what ran, where, and on which source."""

import datetime
import hashlib
import importlib.metadata
import json
import platform
import re
import subprocess
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from bench import upstream
from bench.cases import CASES

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "bench" / "results"
_ROUTES = "ssmkernels/ops/s4d_conv/routes.py"


def _triton(op: str) -> tuple[str, ...]:
    return "ssmkernels/ops/triton_*.py", f"ssmkernels/ops/{op}/triton*.py"


# Each name starts with the op, as a case's `ops` spell it. The headers that these files include count too.
KERNEL_SOURCES = {
    "cpu": {
        "selective_scan, C++": ("csrc/cpu/selective_*.cpp", "csrc/cpu/matrix.cpp"),
        "causal_conv1d, C++": ("csrc/cpu/conv_*ward.cpp", "csrc/cpu/matrix.cpp"),
        "causal_conv1d_update, C++": ("csrc/cpu/conv_update.cpp", "csrc/cpu/matrix.cpp"),
        "selective_state_update, C++": ("csrc/cpu/state_update.cpp", "csrc/cpu/matrix.cpp"),
        "mamba_token, C++": ("csrc/cpu/mamba_token.cpp",),
        "s5_scan, C++": ("csrc/cpu/s5_*.cpp", "csrc/cpu/matrix.cpp"),
        "fft_conv, C++": ("csrc/cpu/fft_*.cpp",),
        "s4d_kernel, C++": ("csrc/cpu/s4d_kernel*.cpp",),
        "s4d_conv, C++": ("csrc/cpu/s4d_*.cpp", _ROUTES),
    },
    "cuda": {
        "selective_scan, CUDA": ("csrc/cuda/selective_*.cu", "ssmkernels/ops/selective_scan/cuda*.py"),
        "fft_conv, CUDA": ("csrc/cuda/fft_*.cu", "ssmkernels/ops/fft_conv/cuda*.py"),
        "fft_conv, torch.fft": ("ssmkernels/ops/fft_conv/triton.py",),
        "s4d_conv, Triton": (
            *_triton("s4d_conv"),
            *_triton("s4d_kernel"),
            "ssmkernels/ops/s5_scan/triton_math.py",
            _ROUTES,
        ),
        **{
            f"{op}, Triton": _triton(op)
            for op in (
                "selective_scan",
                "causal_conv1d",
                "causal_conv1d_update",
                "selective_state_update",
                "mamba_token",
                "s5_scan",
                "s4d_kernel",
            )
        },
    },
}
_PACKAGES = (
    *("torch", "triton", "jax", "s5-pytorch", "accelerated-scan"),
    *("mamba-ssm", "causal-conv1d", "mambapy", "transformers", "subquadratic-ops-torch-cu13"),
)


def source_files(patterns: Iterable[str]) -> list[Path]:
    """The files that match, and all that they include."""
    found: set[Path] = set()
    waiting = [path for pattern in patterns for path in ROOT.glob(pattern)]
    while waiting:
        if (path := waiting.pop().resolve()) not in found and path.exists():
            found.add(path)
            names = re.findall(r'^#include "(.+)"', path.read_text(encoding="utf-8"), re.MULTILINE)
            waiting += [path.parent / name for name in names]
    return sorted(found)


def kernel_hashes(device_type: str) -> dict[str, str]:
    return {
        kernel: hashlib.sha256(b"".join(path.read_bytes() for path in source_files(patterns))).hexdigest()[
            :12
        ]
        for kernel, patterns in KERNEL_SOURCES[device_type].items()
    }


def changed_kernels(record: Mapping[str, Any]) -> list[str]:
    hashes = kernel_hashes(record["device_type"])
    return [kernel for kernel, digest in hashes.items() if record["kernels"].get(kernel) != digest]


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{model[1] if model else platform.machine()}, {capability}, {torch.get_num_threads()} threads"


def default_path(device: torch.device) -> Path:
    return RESULTS / (re.sub(r"\W+", "-", device_name(device).lower()) + ".json")


def _describe(device: torch.device, commit: str | None) -> dict[str, Any]:
    packages = importlib.metadata.distributions(path=[str(upstream.FOLDER), *reversed(sys.path)])
    installed = {package.name.replace("_", "-"): package.version for package in packages}
    git = ["git", "describe", "--always", "--dirty"]
    return {
        "device": device_name(device),
        "device_type": device.type,
        "date": datetime.date.today().isoformat(),
        "commit": commit or subprocess.run(git, cwd=ROOT, capture_output=True, text=True).stdout.strip(),
        "versions": {
            "python": platform.python_version(),
            **{name: installed.get(name) for name in _PACKAGES},
        },
        "kernels": kernel_hashes(device.type),
    }


def installed_versions(record: Mapping[str, Any]) -> dict[str, str]:
    return {name: version for name, version in record["versions"].items() if version}


def begin(path: Path, device: torch.device, commit: str | None = None) -> None:
    """Start a record, or go on with one of the same device and versions, less the rows of changed kernels."""
    head = _describe(device, commit)
    earlier = load(path) if path.exists() else {}
    if earlier.get("device") != head["device"] or installed_versions(earlier) != installed_versions(head):
        path.unlink(missing_ok=True)
    elif changed := {kernel.partition(",")[0] for kernel in changed_kernels(earlier)}:
        path.unlink()
        current = {name for name, case in CASES.items() if changed.isdisjoint(case.ops)}
        head["rows"] = [row for row in earlier.get("rows", []) if row["case"] in current]
    update(path, **head)


def load(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text())


def update(path: Path, **parts: Any) -> None:
    """Replace some parts of the record at `path`, and keep the rest."""
    path.parent.mkdir(parents=True, exist_ok=True)
    merged = (load(path) if path.exists() else {}) | parts
    rounded = json.loads(json.dumps(merged), parse_float=lambda text: float(f"{float(text):.4g}"))
    path.write_text(json.dumps(rounded, indent=1) + "\n")
