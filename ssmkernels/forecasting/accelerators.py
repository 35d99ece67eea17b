"""Setting up Accelerate for a device and trackers that the user named."""

import re
from collections.abc import Sequence
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.tracking import get_available_trackers


def make_accelerator(device: str, trackers: Sequence[str], log_folder: Path) -> Accelerator:
    """`device` is "auto", "cpu", "cuda" or "cuda:N". Whatever is asked for and absent is an error."""
    # Accelerate itself would train on without a tracker that is not installed.
    installed = [str(tracker) for tracker in get_available_trackers()]
    for name in trackers:
        if name not in installed:
            raise ValueError(f"the tracker {name!r} is unknown or not installed; found {installed or 'none'}")
    return Accelerator(
        cpu=not _select_cuda(device), log_with=list(trackers) or None, project_dir=str(log_folder)
    )


def _select_cuda(device: str) -> bool:
    """Whether to train on CUDA. A device named by its index becomes the current one."""
    if device in ("auto", "cpu"):
        # Apple's MPS is never chosen: it has no fused scan, and the CPU has.
        return device == "auto" and torch.cuda.is_available()
    match = re.fullmatch(r"cuda(?::(\d+))?", device)
    if match is None:
        raise ValueError(f"device is {device!r}; expected auto, cpu, cuda or cuda:N")
    if int(match[1] or 0) >= torch.cuda.device_count():
        raise ValueError(f"device is {device!r}, but torch sees {torch.cuda.device_count()} CUDA devices")
    if match[1]:
        torch.cuda.set_device(int(match[1]))
    return True
