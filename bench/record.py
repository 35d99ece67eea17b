"""The record of a benchmark run: what ran, where, and on which source."""

import datetime
import hashlib
import importlib.metadata
import json
import platform
import re
import subprocess
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "bench" / "results"

KERNEL_SOURCES = {
    "cpu": {"s5_scan, C++": ("csrc/math/*.h", "csrc/cpu/*")},
    "cuda": {"s5_scan, Triton": ("ssmkernels/ops/triton_*.py", "ssmkernels/ops/s5_scan/triton*.py")},
}
_PACKAGES = ("torch", "triton", "jax", "s5-pytorch", "accelerated-scan")


def kernel_hashes(device_type: str) -> dict[str, str]:
    def digest(patterns: tuple[str, ...]) -> str:
        paths = sorted(path for pattern in patterns for path in ROOT.glob(pattern))
        return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:12]

    return {kernel: digest(patterns) for kernel, patterns in KERNEL_SOURCES[device_type].items()}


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
    installed = {
        package.name.replace("_", "-"): package.version for package in importlib.metadata.distributions()
    }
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


def begin(path: Path, device: torch.device, commit: str | None = None) -> None:
    """Start a record, or go on with one of the same device, kernels and versions."""
    head = _describe(device, commit)
    if path.exists() and any(load(path).get(key) != head[key] for key in ("device", "kernels", "versions")):
        path.unlink()
    update(path, **head)


def load(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text())


def update(path: Path, **parts: Any) -> None:
    """Replace some parts of the record at `path`, and keep the rest."""
    path.parent.mkdir(parents=True, exist_ok=True)
    merged = (load(path) if path.exists() else {}) | parts
    rounded = json.loads(json.dumps(merged), parse_float=lambda text: float(f"{float(text):.4g}"))
    path.write_text(json.dumps(rounded, indent=1) + "\n")
