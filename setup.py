"""Builds csrc/ into shared libraries that link neither torch nor Python. The metadata is in pyproject.toml."""

import os
import platform
import shlex
import subprocess
import sysconfig
from pathlib import Path

import ninja
from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

SOURCES = sorted(path.as_posix() for path in Path("csrc/cpu").glob("*.cpp"))
HEADERS = sorted(path.as_posix() for path in Path("csrc").rglob("*.h"))
# One library for each instruction set, so that the linker can never hand wide code to a narrow processor.
# The flags ask for no more than torch's own test for that name; ssmkernels/backends/cpu.py relies on it.
X86_FLAGS = {
    "baseline": "",
    "avx2": "-mavx2 -mfma",
    "avx512": "-mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mprefer-vector-width=512",
}
ISA_FLAGS = {"x86_64": X86_FLAGS, "aarch64": {"neon": ""}, "arm64": {"neon": ""}}.get(
    platform.machine(), {"baseline": ""}
)
FLAGS = "-std=c++17 -O3 -ffp-contract=fast -fPIC -fvisibility=hidden -pthread -Wall -Wextra"


def compiler_macros(command: str) -> dict[str, str]:
    """The macros that `command` predefines for C++17, or none if it cannot be run that way."""
    probe = [*shlex.split(command), "-std=c++17", "-dM", "-E", "-x", "c++", os.devnull]
    try:
        output = subprocess.run(probe, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return {}
    return {words[1]: words[-1] for words in map(str.split, output.splitlines()) if len(words) > 1}


def find_compiler() -> str | None:
    """The command of a supported compiler, with its threading flag."""
    for command in [os.environ["CXX"]] if os.environ.get("CXX") else ["c++", "g++", "clang++"]:
        macros = compiler_macros(command)
        # gcc's OpenMP shares torch's thread pool. clang's would start a second runtime, or is absent.
        if int(macros.get("__clang_major__", 0)) >= 13:
            return command
        if "__clang__" not in macros and int(macros.get("__GNUC__", 0)) >= 12:
            return f"{command} -fopenmp"
    return None


class BuildLibraries(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return fullname.replace(".", os.sep) + ".so"

    def build_extensions(self) -> None:
        build_file = Path(self.build_temp, "build.ninja")
        build_file.parent.mkdir(parents=True, exist_ok=True)
        with build_file.open("w") as stream:
            self.describe_build(ninja.Writer(stream))
        jobs = ["-j", os.environ["MAX_JOBS"]] if os.environ.get("MAX_JOBS") else []
        subprocess.run([Path(ninja.BIN_DIR, "ninja"), "-f", build_file, *jobs], check=True)

    def describe_build(self, writer: ninja.Writer) -> None:
        command = f"{COMPILER} {FLAGS} {os.environ.get('CXXFLAGS', '')}"
        writer.variable("builddir", ninja.escape(self.build_temp))
        writer.rule("compile", ninja.escape(command) + " $isa -c $in -o $out")
        writer.rule("link", ninja.escape(f"{command} {os.environ.get('LDFLAGS', '')}") + " -shared $in -o $out")
        for library in self.extensions:
            isa = library.name.rpartition("_")[2]
            objects = [f"{self.build_temp}/{isa}/{source}.o" for source in SOURCES]
            for source, target in zip(SOURCES, objects, strict=True):
                writer.build(target, "compile", source, implicit=HEADERS, variables={"isa": ISA_FLAGS[isa]})
            writer.build(self.get_ext_fullpath(library.name), "link", objects)


class AnyPythonWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


COMPILER = None if sysconfig.get_platform().startswith("win") else find_compiler()
if COMPILER is None:
    print(
        "ssmkernels: skipping the CPU kernels, which need gcc 12 or clang 13 or later on Linux or macOS. "
        "CPU tensors will run on the slow reference; GPUs are not affected."
    )
setup(
    ext_modules=[Extension(f"ssmkernels.backends.libcpu_{isa}", SOURCES) for isa in ISA_FLAGS if COMPILER],
    cmdclass={"build_ext": BuildLibraries, "bdist_wheel": AnyPythonWheel},
)
