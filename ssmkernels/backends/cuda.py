"""Loading the CUDA library, asking whether it serves a card, and launching on torch's current stream."""

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path

import torch

from ssmkernels.backends.cpu import pack

_REINSTALL = "reinstall ssmkernels with --force-reinstall --no-deps --no-cache-dir"


def library_path() -> Path | None:
    path = Path(__file__).with_name("libcuda_kernels.so")
    return path if path.exists() else None


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(str(library_path()))


@functools.cache
def obstacle(device: torch.device) -> str | None:
    """Why this back end cannot serve `device`, or None if it can."""
    if device.type != "cuda":
        return "it takes CUDA tensors only"
    if torch.version.hip:
        return "it needs an NVIDIA card"
    if library_path() is None:
        return f"ssmkernels was installed without nvcc; put CUDA 12 or later on PATH, and {_REINSTALL}"
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        return "it needs a card of compute capability 8.0 or later"
    try:
        error = _run("probe_device", device)
    except OSError as failure:
        return f"its library does not load ({failure}); {_REINSTALL}"
    if error:
        return (
            f"its library does not run on this card and driver ({error}); {_REINSTALL}, with "
            f"TORCH_CUDA_ARCH_LIST={major}.{minor} and an nvcc no newer than the CUDA version of nvidia-smi"
        )
    return None


@functools.cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def launch(name: str, device: torch.device, *fields: int) -> None:
    """Queue the kernels of the function `name`, whose struct holds the device, its stream, and `fields`."""
    if error := _run(name, device, *fields):
        raise RuntimeError(f"{name} could not be launched on {device}: {error}")


@functools.cache
def passes(probe: str, device: torch.device) -> bool:
    """Whether the function `probe`, which launches nothing, finds no fault with the device."""
    return _run(probe, device) is None


def ask(name: str, answers: int, *fields: int) -> list[int]:
    """What the function `name` answers to a struct of `fields`. It does not touch the GPU."""
    answer = (ctypes.c_int64 * answers)()
    getattr(_library(), name)(pack(*fields), answer)
    return list(answer)


@functools.cache
def _function(library: ctypes.CDLL, name: str) -> Callable[[bytes], bytes | None]:
    function = getattr(library, name)
    function.argtypes, function.restype = [ctypes.c_char_p], ctypes.c_char_p
    return function


def _run(name: str, device: torch.device, *fields: int) -> str | None:
    """CUDA's words for what went wrong, or None."""
    current = _current_device()
    if device.index not in (None, current):
        with torch.cuda.device(device):
            return _run(name, device, *fields)
    error = _function(_library(), name)(pack(current, _current_stream(current), *fields))
    return error.decode() if error else None


# The public forms of these two build Python objects, which takes longer than a launch.
def _current_device() -> int:
    return torch._C._cuda_getDevice()


def _current_stream(index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(index)
