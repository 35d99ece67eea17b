"""Compiling the CUDA library without a GPU, and reading resources and instruction counts from the result."""

import collections
import contextlib
import ctypes
import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

from bench import disassembly
from bench.record import ROOT
from ssmkernels.backends import cuda

# One with no predicate, after which the next instruction does not run.
_PLAIN_JUMP = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:BRA 0x|EXIT)")


class Library:
    """The library for one architecture. Kernels are named by a pattern for their mangled names."""

    def __init__(self, path: Path) -> None:
        self._binary = path.read_bytes()
        usage = re.findall(
            r"Function (\w+):\s+REG:(\d+) STACK:(\d+)", disassembly.dump(self._binary, "-res-usage")
        )
        self._usage = {name: {"registers": int(used), "spilled": int(stack)} for name, used, stack in usage}

    def resources(self, kernel: str) -> dict[str, int]:
        return self._usage[self._find(kernel)]

    def code(self, kernel: str) -> list[tuple[int, str, str]]:
        return disassembly.instructions(self._binary, "-fun", self._find(kernel))

    def count(self, kernel: str, trips: Sequence[int]) -> collections.Counter[str]:
        """The opcodes of one turn of the longest loop, with both sides of every branch.

        `trips` says how often each loop nested in it runs, from the outermost in.
        """
        code = self.code(kernel)
        # After the last exit lie the stubs that gather a diverged warp, which jump back but are no loops.
        last_exit = max(at for at, opcode, _ in code if opcode == "EXIT")
        jumps = {
            int(rest.split()[-1], 16): at for at, opcode, rest in code if opcode == "BRA" and at < last_exit
        }
        loops = [range(start, end + 1) for start, end in jumps.items() if start < end]
        outer = max(loops, key=len)
        inner = sorted(
            (loop for loop in loops if loop != outer and loop.start in outer), key=len, reverse=True
        )
        counts: collections.Counter[str] = collections.Counter()
        for at, opcode, _ in code:
            times = int(at in outer and opcode != "NOP")
            for loop, loop_trips in zip(inner, trips, strict=True):
                times *= loop_trips if at in loop else 1
            counts[opcode] += times
        return counts

    def longest_way(self, kernel: str) -> collections.Counter[str]:
        """The opcodes on the longest way through a turn of the kernel's loop, or through one with no loop.

        It bounds a kernel whose branches all depend on the call, and not on the thread.
        """
        code = self.code(kernel)
        last_exit = max(at for at, opcode, _ in code if opcode == "EXIT")
        jumps = {at: int(rest.split()[-1], 16) for at, opcode, rest in code if opcode == "BRA"}
        loops = [range(start, at + 1) for at, start in jumps.items() if start < at < last_exit]
        loop = max(loops, key=len, default=range(last_exit + 1))
        plain = {int(at, 16) for at in _PLAIN_JUMP.findall(self._listing(kernel))}
        code = [instruction for instruction in code if instruction[0] in loop]
        ways: dict[int, tuple[int, int | None]] = {}  # from each address: the length, and the next address
        following = None
        for at, _, _ in reversed(code):
            choices = [jumps.get(at), None if at in plain else following]
            length, best = max(((ways[to][0], to) for to in choices if to in ways), default=(0, None))
            ways[at], following = (length + 1, best), at
        opcodes = {at: opcode + "".join(re.findall(r"^\.(?:64|128)", rest)) for at, opcode, rest in code}
        counts: collections.Counter[str] = collections.Counter()
        while following is not None:
            counts[opcodes[following]] += 1
            following = ways[following][1]
        return counts

    def _listing(self, kernel: str) -> str:
        return disassembly.dump(self._binary, "-sass", "-fun", self._find(kernel))

    def _find(self, kernel: str) -> str:
        (name,) = (name for name in self._usage if re.search(kernel, name))
        return name


@contextlib.contextmanager
def compiled(prefix: str, capability: int, multiprocessors: int) -> Iterator[Library]:
    """Build csrc/cuda/<prefix>_*.cu for sm_<capability>, and have the back end plan with that library."""
    nvcc = ["nvcc", "-std=c++17", "-O3", f"-gencode=arch=compute_{capability},code=sm_{capability}"]
    with tempfile.TemporaryDirectory() as folder:

        def compile_source(source: Path) -> Path:
            target = Path(folder, f"{source.stem}.o")
            subprocess.run(
                [*nvcc, "-Werror=all-warnings", "-Xcompiler=-fPIC", "-c", source, "-o", target], check=True
            )
            return target

        path = Path(folder, "library.so")
        with ThreadPoolExecutor() as pool:
            objects = list(pool.map(compile_source, ROOT.glob(f"csrc/cuda/{prefix}_*.cu")))
        subprocess.run([*nvcc, "-shared", *objects, "-o", path], check=True)
        library = ctypes.CDLL(str(path))
        with mock.patch.multiple(cuda, _library=lambda: library, multiprocessors=lambda _: multiprocessors):
            yield Library(path)
