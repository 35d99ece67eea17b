"""Compiling Triton launches without a GPU, and reading resources and instruction counts from the result."""

import collections
import contextlib
import dataclasses
import functools
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P[\dT]\s+)?([A-Z0-9_]+)([^;]*);")


@functools.cache
def dump(binary: bytes, *options: str) -> str:
    tool = Path(triton.knobs.nvidia.cuobjdump.path)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(binary)
        cubin.flush()
        environment = os.environ | {"NVDISASM_PATH": str(tool.parent)}
        return subprocess.check_output(
            [tool, *options, cubin.name], text=True, env=environment, stderr=subprocess.PIPE
        )


def instructions(binary: bytes, *options: str) -> list[tuple[int, str, str]]:
    """The address, opcode and remainder of each instruction."""
    code = _INSTRUCTION.findall(dump(binary, "-sass", *options))
    return [(int(at, 16), opcode, rest) for at, opcode, rest in code]


@dataclasses.dataclass
class Compiled:
    """One launch, compiled but not run."""

    kernel: Any
    programs: int
    arguments: dict[str, Any]

    def resources(self) -> dict[str, int]:
        """Registers and spilled bytes of a thread, and shared bytes and warps of a program."""
        usage = dict(re.findall(r"(REG|STACK):(\d+)", dump(self.kernel.asm["cubin"], "-res-usage")))
        metadata = self.kernel.metadata
        return {
            "registers": int(usage["REG"]),
            "spilled": int(usage["STACK"]),
            "shared": metadata.shared,
            "warps": metadata.num_warps,
        }

    def main_loop(self, inner_turns: int = 1) -> collections.Counter[str]:
        """How often each opcode runs in a turn of the longest loop, or in the whole kernel if it has none.

        A loop inside that one counts `inner_turns` times.
        """
        code = instructions(self.kernel.asm["cubin"])
        loops = _loops(code)
        start, end = max(loops, key=lambda loop: loop[1] - loop[0], default=(0, code[-1][0]))
        inner = [loop for loop in loops if loop != (start, end)]
        counts: collections.Counter[str] = collections.Counter()
        for at, opcode, _ in code:
            if start <= at <= end and opcode != "NOP":
                counts[opcode] += inner_turns if any(first <= at <= last for first, last in inner) else 1
        return counts

    def product_loop(self) -> tuple[collections.Counter[str], int]:
        """The opcodes of the shortest loop on tensor cores, and how many instructions lie outside it."""
        code = [line for line in instructions(self.kernel.asm["cubin"]) if line[1] != "NOP"]
        bodies = [
            collections.Counter(opcode for at, opcode, _ in code if start <= at <= end)
            for start, end in _loops(code)
        ]
        counts = min((body for body in bodies if body["HGMMA"] + body["HMMA"]), key=collections.Counter.total)
        return counts, len(code) - counts.total()


def _loops(code: list[tuple[int, str, str]]) -> list[tuple[int, int]]:
    jumps = [(int(rest.split()[-1], 16), at) for at, opcode, rest in code if opcode == "BRA"]
    return [(start, end) for start, end in jumps if start < end]


@contextlib.contextmanager
def compile_only(capability: int) -> Iterator[list[Compiled]]:
    """Compile every Triton launch in the block for sm_<capability> instead of running it, and list them."""
    target = mock.Mock(spec=["get_current_device", "get_current_stream", "get_current_target"])
    target.get_current_device.return_value = capability  # keys each kernel's cache
    target.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    launches: list[Compiled] = []
    run = JITFunction.run

    def compile_launch(
        self: Any, *arguments: Any, grid: tuple[int, ...], warmup: bool, **options: Any
    ) -> Any:
        kernel = run(self, *arguments, grid=grid, warmup=True, **options)
        launches.append(
            Compiled(kernel, grid[0], dict(zip(self.arg_names, arguments, strict=False)) | options)
        )
        return kernel

    with mock.patch.object(driver, "_active", target), mock.patch.object(JITFunction, "run", compile_launch):
        yield launches
