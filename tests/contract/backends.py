"""The back ends under test. A new one joins every test with an entry in BACKENDS."""

import contextlib
import importlib.util
import math
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch

import ssmkernels
from tests.cuda import host


@dataclass(frozen=True)
class Backend:
    name: str
    fused: bool = True
    for_gpu: bool = False
    absence: str | None = None  # Why this machine cannot have it. Any other obstacle fails the tests.
    emulator: Callable = contextlib.nullcontext  # A context in which its GPU code runs on the host.
    emulator_limits: tuple[int, int] = (1200, 20_000)  # The most tokens and elements that it runs in time.

    def __str__(self):
        return self.name

    @property
    def device(self):
        return torch.device("cuda" if self.for_gpu and torch.cuda.is_available() else "cpu")

    @property
    def emulated(self):
        """Whether GPU code is running on the host, thousands of times slower and on one thread."""
        return self.for_gpu and not torch.cuda.is_available()

    @contextlib.contextmanager
    def forced(self):
        if self.absence:
            pytest.skip(self.absence)
        with self.emulator() if self.emulated else contextlib.nullcontext(), ssmkernels.backend(self.name):
            yield

    def skip_unless_affordable(self, tokens, elements):
        """Skip a call of `tokens` (batch × length) on an input of `elements` if it would take too long."""
        most_tokens, most_elements = self.emulator_limits if self.emulated else (math.inf, math.inf)
        if tokens > most_tokens or elements > most_elements:
            pytest.skip("too large to emulate; needs a GPU")


def _has_compiler():
    commands = [os.environ["CXX"].split()[0]] if os.environ.get("CXX") else ["c++", "g++", "clang++"]
    return any(map(shutil.which, commands))


_may_have_cpu_kernels = _has_compiler() or ssmkernels.backends.cpu.library_path()
REFERENCE = Backend("reference", fused=False)
CPU = Backend("cpu", absence=None if _may_have_cpu_kernels else "needs a C++ compiler")
CUDA = Backend(
    "cuda", for_gpu=True, absence=host.absence(), emulator=host.emulated, emulator_limits=(1200, 100_000)
)
BACKENDS = (
    REFERENCE,
    CPU,
    Backend("triton", for_gpu=True, absence=None if importlib.util.find_spec("triton") else "needs Triton"),
    CUDA,
)
