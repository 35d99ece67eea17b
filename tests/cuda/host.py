"""Runs the CUDA back end on CPU tensors: the same source, compiled by gcc against host_hardware.h."""

import contextlib
import ctypes
import enum
import functools
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from ssmkernels.backends import cuda
from ssmkernels.ops.selective_scan import cuda as selective_scan

ROOT = Path(__file__).parents[2]
# Set in a process that has loaded AddressSanitizer's runtime first.
SANITIZE_VARIABLE = "SSMKERNELS_SANITIZE"
SANITIZED = SANITIZE_VARIABLE in os.environ
_FLAGS = (
    "-std=c++17 -shared -fPIC -fvisibility=hidden -fno-strict-aliasing -Wall -Wextra -Wno-unknown-pragmas"
)
_SANITIZER_FLAGS = "-Og -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"


class Order(enum.IntEnum):
    """In which the threads of a block take their turns."""

    ASCENDING = 0
    DESCENDING = 1
    BY_BLOCK = 2


def absence():
    """Why this machine cannot test the CUDA back end, or None."""
    if torch.cuda.is_available():
        return None if cuda.library_path() or shutil.which("nvcc") else "needs nvcc"
    if sys.platform != "linux" or not shutil.which("g++"):
        return "needs a GPU, or gcc on Linux"
    version = subprocess.check_output(["g++", "-dumpversion"], text=True)
    return None if int(version.partition(".")[0]) >= 12 else "needs gcc 12 or later, for _Float16"


def build(sanitize):
    """The library, which is compiled once for all workers and kept in build/ until its source changes."""
    import fcntl

    shim = Path(__file__).with_name("host_hardware.h")
    flags = f"{_FLAGS} {_SANITIZER_FLAGS if sanitize else '-O1'}"
    inputs = sorted(
        [
            *ROOT.glob("csrc/*.h"),
            *ROOT.glob("csrc/math/*"),
            *ROOT.glob("csrc/cuda/*"),
            *shim.parent.glob("*.h"),
        ]
    )
    digest = hashlib.sha256(b"".join([flags.encode(), *map(Path.read_bytes, inputs)])).hexdigest()[:12]
    folder = ROOT / "build" / ("cuda-sanitized" if sanitize else "cuda-on-host")
    folder.mkdir(parents=True, exist_ok=True)
    library = folder / f"{digest}.so"
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            for stale in folder.glob("*.so"):
                stale.unlink()
            # As one unit, so that what the sources share is compiled once.
            unit = "".join(f'#include "{path}"\n' for path in inputs if path.suffix == ".cu")
            command = ["g++", *flags.split(), "-include", shim, "-x", "c++", "-", "-o", folder / "partial"]
            subprocess.run(command, input=unit, text=True, check=True)
            (folder / "partial").rename(library)
    return library


@functools.cache
def _library():
    return ctypes.CDLL(str(build(SANITIZED)))


def _skip_hand_off(_):
    pytest.skip("the CUDA back end hands this form to Triton")


@contextlib.contextmanager
def emulated(hand_off=False):
    """An H100 on the host. Without `hand_off`, groups of any width stay, and other rare forms are skipped."""
    card = {
        "_library": _library,
        "obstacle": lambda _: None,
        "multiprocessors": lambda _: 132,
        "_current_device": lambda: 0,
        "_current_stream": lambda _: Order.BY_BLOCK,
    }
    kept = mock.patch.multiple(selective_scan, NARROWEST_GROUP=1, _triton=_skip_hand_off)
    with mock.patch.multiple(cuda, **card), contextlib.nullcontext() if hand_off else kept:
        yield


def in_order(order):
    """Within `emulated`, run every block's threads in `order`. On a GPU it does nothing."""
    if torch.cuda.is_available():
        return contextlib.nullcontext()
    return mock.patch.object(cuda, "_current_stream", lambda _: order)
