"""Loading the C++ SIMD library for this processor, and calling into it."""

import ctypes
import functools
import struct
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

# The order of `DType` in csrc/dtype.h.
DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}

_USABLE_INSTRUCTION_SETS = {"AVX512": ("avx512", "avx2"), "AVX2": ("avx2",)}


@functools.cache
def library_path() -> Path | None:
    """The widest installed build that this processor runs. ATEN_CPU_CAPABILITY lowers it, as for torch."""
    wide = _USABLE_INSTRUCTION_SETS.get(torch.backends.cpu.get_cpu_capability(), ())
    builds = (Path(__file__).with_name(f"libcpu_{name}.so") for name in (*wide, "neon", "baseline"))
    return next((path for path in builds if path.exists()), None)


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(str(library_path()))


def obstacle(device: torch.device) -> str | None:
    """Why this back end cannot serve `device`, or None if it can."""
    if device.type != "cpu":
        return "it takes CPU tensors only"
    if library_path() is None:
        return (
            "ssmkernels was installed without a supported C++ compiler; "
            "install gcc 11 or clang 13 or later, and reinstall it with --no-cache-dir"
        )
    try:
        _library()
    except OSError as error:
        return f"its library does not load ({error}); reinstall ssmkernels from source on this machine"
    return None


@functools.cache
def _kernel(name: str) -> Callable[[bytes], int]:
    function = getattr(_library(), name)
    function.argtypes = [ctypes.c_char_p]
    return function


def addresses(tensors: Iterable[Any]) -> list[int]:
    """Each tensor's pointer, or null for None."""
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


def pack(*fields: int) -> bytes:
    """A struct of 64-bit fields, which is what every native function takes."""
    return struct.pack(f"{len(fields)}q", *fields)


def call(name: str, *fields: int) -> None:
    """Call the kernel `name` with a struct of the thread count and then `fields`."""
    # OpenMP forgets torch's thread count on a new Python thread, so it travels with every call.
    if _kernel(name)(pack(torch.get_num_threads(), *fields)):
        raise MemoryError(f"{name} could not allocate its working memory or threads")
