"""Builds csrc/ into shared libraries that link neither torch nor Python. pyproject.toml has the metadata."""

import contextlib
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import ninja
from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

SOURCES = sorted(path.as_posix() for path in Path("csrc/cpu").glob("*.cpp"))
HEADERS = sorted(path.as_posix() for path in Path("csrc").rglob("*.h"))
# One library for each instruction set, so that the linker can never hand wide code to a narrow processor.
# The flags ask for no more than torch's own test for that name; ssmkernels/backends/cpu.py relies on it.
X86_BUILDS = {
    "baseline": "",
    "avx2": "-mavx2 -mfma",
    "avx512": "-mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mprefer-vector-width=512",
}
FLAGS = "-std=c++17 -O3 -ffp-contract=fast -fPIC -fvisibility=hidden -pthread -Wall -Wextra"
SKIPPED = """
WARNING: ssmkernels is skipping its CPU kernels, which need gcc 11 or clang 13 or later, on Linux or macOS.
CPU tensors will run on the slow reference; GPUs are not affected. To get the kernels, install such a compiler
(or name it in CXX) and repeat the install with --force-reinstall --no-deps --no-cache-dir.
"""


def compiler_macros(command: str) -> dict[str, str]:
    """The macros that `command` predefines for C++17, or none if it cannot be run that way."""
    probe = [*shlex.split(command), "-std=c++17", "-dM", "-E", "-x", "c++", os.devnull]
    try:
        output = subprocess.run(probe, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return {}
    return {words[1]: words[-1] for words in map(str.split, output.splitlines()) if len(words) > 1}


def find_compiler() -> str | None:
    """The command of a supported compiler, with its target and threading flags."""
    if sys.platform == "win32":
        return None
    for command in [os.environ["CXX"]] if os.environ.get("CXX") else ["c++", "g++", "clang++"]:
        if sys.platform == "darwin":
            command += f" -arch {platform.machine()}"  # Python may be an Intel program on an Arm Mac.
        macros = compiler_macros(command)
        # On Linux, gcc's OpenMP shares torch's thread pool. Any other would start a second runtime.
        if int(macros.get("__clang_major__", 0)) >= 13:
            return command
        if "__clang__" not in macros and int(macros.get("__GNUC__", 0)) >= 11:
            return f"{command} -fopenmp" if sys.platform == "linux" else command
    return None


def choose_builds(compiler: str) -> dict[str, str]:
    """The flags of each library. They follow the compiler's target, so that a cross-compiler works too."""
    macros = compiler_macros(compiler)
    if "__x86_64__" in macros:
        return X86_BUILDS
    return {"neon" if "__aarch64__" in macros else "baseline": ""}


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
        writer.rule(
            "link", ninja.escape(f"{command} {os.environ.get('LDFLAGS', '')}") + " -shared $in -o $out"
        )
        for library in self.extensions:
            isa = library.name.rpartition("_")[2]
            objects = [f"{self.build_temp}/{isa}/{source}.o" for source in SOURCES]
            for source, target in zip(SOURCES, objects, strict=True):
                writer.build(target, "compile", source, implicit=HEADERS, variables={"isa": BUILDS[isa]})
            writer.build(self.get_ext_fullpath(library.name), "link", objects)


class ReportSkipped(build_py):
    """pip runs this file several times, but this command once, for a wheel and an editable install alike."""

    def run(self) -> None:
        super().run()
        if COMPILER is None:
            print(SKIPPED, file=sys.stderr)
            # pip shows a successful build's output only with -v, so tell the terminal too, if there is one.
            if not sys.stderr.isatty():
                with contextlib.suppress(OSError):
                    Path("CON" if sys.platform == "win32" else "/dev/tty").write_text(SKIPPED)


class AnyPythonWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        # A Mac's Python may hold both architectures, but the libraries hold one.
        return "py3", "none", super().get_tag()[2].replace("universal2", platform.machine())


COMPILER = find_compiler()
BUILDS = choose_builds(COMPILER) if COMPILER else {}
# setuptools packs whatever an earlier build left in its folder, so every build gets a new one.
with tempfile.TemporaryDirectory() as build_base:
    setup(
        ext_modules=[Extension(f"ssmkernels.backends.libcpu_{isa}", SOURCES) for isa in BUILDS],
        cmdclass={"build_ext": BuildLibraries, "build_py": ReportSkipped, "bdist_wheel": AnyPythonWheel},
        options={"build": {"build_base": build_base}},
    )
