"""Keeping a CPU training step's memory for the next step, as torch does on a GPU."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MOST_KEPT = 2**30
# The most that glibc would reach by itself. Setting either threshold stops it from adapting the other.
_LARGEST_FROM_HEAP = 2**25


def keep_freed_memory() -> None:
    """Let glibc keep up to 1 GiB of freed memory in this process, unless the environment tunes it.

    By default it returns the activations to the system after each backward pass, and faulting them in again
    took over a quarter of a step of the published TimeSSM.
    """
    tuned = {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"} & os.environ.keys()
    if tuned or "glibc.malloc." in os.environ.get("GLIBC_TUNABLES", "") or platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    if mallopt(_M_MMAP_THRESHOLD, _LARGEST_FROM_HEAP):
        mallopt(_M_TRIM_THRESHOLD, _MOST_KEPT)
