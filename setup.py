"""Builds csrc/ into shared libraries that link neither torch nor Python. pyproject.toml has the metadata."""

import contextlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import ninja
from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

CPU_LIBRARY, CUDA_LIBRARY = "ssmkernels.backends.libcpu_{}", "ssmkernels.backends.libcuda_kernels"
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
CUDA_SOURCES = sorted(path.as_posix() for path in Path("csrc/cuda").glob("*.cu"))
CUDA_FLAGS = "-std=c++17 -O3 -Xfatbin=-compress-all -Xcompiler=-fPIC,-fvisibility=hidden"
OLDEST_CAPABILITY = 80  # the first with asynchronous copies
# With no card to ask. Code for 8.0 also serves 8.6 and 8.9, and the PTX serves whatever follows 9.0.
DEFAULT_ARCHITECTURES = "8.0;9.0"
# The names that torch takes in TORCH_CUDA_ARCH_LIST, for the cards that the library serves.
NAMED_ARCHITECTURES = {"Ampere": "8.0;8.6", "Ada": "8.9", "Hopper": "9.0", "Blackwell": "10.0;12.0"}
CUDA_SKIPPED = """
WARNING: ssmkernels is skipping its CUDA library, because {}.
GPUs will run on the Triton kernels.
"""
SKIPPED = """
WARNING: ssmkernels is skipping its CPU kernels, which need gcc 11 or clang 13 or later, on Linux or macOS.
CPU tensors will run on the slow reference; GPUs are not affected. To get the kernels, install such a compiler
(or name it in CXX) and repeat the install with --force-reinstall --no-deps --no-cache-dir.
"""


def output_of(*command: str) -> str:
    """What `command` prints, or nothing if it fails."""
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return ""


def compiler_macros(command: str) -> dict[str, str]:
    """The macros that `command` predefines for C++17, or none if it cannot be run that way."""
    output = output_of(*shlex.split(command), "-std=c++17", "-dM", "-E", "-x", "c++", os.devnull)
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


def find_nvcc() -> str | None:
    if sys.platform != "linux":
        return None
    if os.environ.get("CUDACXX"):
        return shutil.which(os.environ["CUDACXX"])
    homes = [f"{os.environ[name]}/bin/nvcc" for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    return next(filter(None, map(shutil.which, [*homes, "nvcc", "/usr/local/cuda/bin/nvcc"])), None)


def wanted_capabilities() -> set[int]:
    """Those of TORCH_CUDA_ARCH_LIST, or else of this machine's cards, as 90 for 9.0."""
    if not (listed := os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip()):
        cards = output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
        listed = cards if re.search(r"\d\.\d", cards) else DEFAULT_ARCHITECTURES
    for name, numbers in NAMED_ARCHITECTURES.items():
        listed = listed.replace(name, numbers)
    return {int(major + minor) for major, minor in re.findall(r"(\d+)\.(\d)", listed)}


def choose_architectures(nvcc: str) -> tuple[list[int], str | None]:
    """The capabilities to compile for, or none and the reason."""
    release = re.search(r"release (\d+)", output_of(nvcc, "--version"))
    if not release or int(release[1]) < 12:
        return [], f"{nvcc} is not from CUDA 12 or later"
    if not output_of(nvcc, "-std=c++17", "-E", "-x", "cu", os.devnull):
        return [], f"{nvcc} lacks its headers or a host compiler that it supports (NVCC_CCBIN names one)"
    known = [int(number) for number in re.findall(r"sm_(\d+)\b", output_of(nvcc, "--list-gpu-code"))]
    # A card that this nvcc does not know runs the code or the PTX of the nearest one before it.
    usable = [wanted for wanted in wanted_capabilities() if wanted >= OLDEST_CAPABILITY]
    chosen = sorted({max(number for number in known if number <= wanted) for wanted in usable})
    if not chosen:
        return [], "TORCH_CUDA_ARCH_LIST, or else this machine, has no card of capability 8.0 or later"
    return chosen, None


class BuildLibraries(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return fullname.replace(".", os.sep) + ".so"

    def build_extensions(self) -> None:
        build_file = Path(self.build_temp, "build.ninja")
        build_file.parent.mkdir(parents=True, exist_ok=True)
        with build_file.open("w") as stream:
            writer = ninja.Writer(stream)
            writer.variable("builddir", ninja.escape(self.build_temp))
            self.describe_cpu_build(writer)
            if NVCC and ARCHITECTURES:
                self.describe_cuda_build(writer, NVCC)
        jobs = ["-j", os.environ["MAX_JOBS"]] if os.environ.get("MAX_JOBS") else []
        subprocess.run([Path(ninja.BIN_DIR, "ninja"), "-f", build_file, *jobs], check=True)

    def describe_cpu_build(self, writer: ninja.Writer) -> None:
        command = f"{COMPILER} {FLAGS} {os.environ.get('CXXFLAGS', '')}"
        writer.rule("compile", ninja.escape(command) + " $isa -c $in -o $out")
        writer.rule(
            "link", ninja.escape(f"{command} {os.environ.get('LDFLAGS', '')}") + " -shared $in -o $out"
        )
        for isa in BUILDS:
            objects = [f"{self.build_temp}/{isa}/{source}.o" for source in SOURCES]
            for source, target in zip(SOURCES, objects, strict=True):
                writer.build(target, "compile", source, implicit=HEADERS, variables={"isa": BUILDS[isa]})
            writer.build(self.get_ext_fullpath(CPU_LIBRARY.format(isa)), "link", objects)

    def describe_cuda_build(self, writer: ninja.Writer, nvcc: str) -> None:
        targets = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in ARCHITECTURES]
        targets.append("-gencode=arch=compute_{0},code=compute_{0}".format(ARCHITECTURES[-1]))
        command = ninja.escape(shlex.join([nvcc, *CUDA_FLAGS.split(), *targets]))
        writer.rule("compile_cuda", f"{command} -c $in -o $out")
        # The runtime is linked in and hidden, so that it meets no other copy in the process. NVIDIA's PyPI
        # packages keep it in lib/, where their nvcc does not look.
        runtime = ninja.escape(shlex.quote(str(Path(nvcc).resolve().parents[1] / "lib")))
        linking = f"-shared -cudart=static -L{runtime} -Xlinker=--exclude-libs=ALL"
        writer.rule("link_cuda", f"{command} {linking} $in -o $out")
        objects = [f"{self.build_temp}/{source}.o" for source in CUDA_SOURCES]
        for source, target in zip(CUDA_SOURCES, objects, strict=True):
            writer.build(target, "compile_cuda", source, implicit=HEADERS)
        writer.build(self.get_ext_fullpath(CUDA_LIBRARY), "link_cuda", objects)


class ReportSkipped(build_py):
    """pip runs this file several times, but this command once, for a wheel and an editable install alike."""

    def run(self) -> None:
        super().run()
        warning = ("" if COMPILER else SKIPPED) + (
            CUDA_SKIPPED.format(CUDA_OBSTACLE) if CUDA_OBSTACLE else ""
        )
        if warning:
            print(warning, file=sys.stderr)
            # pip shows a successful build's output only with -v, so tell the terminal too, if there is one.
            if not sys.stderr.isatty():
                with contextlib.suppress(OSError):
                    Path("CON" if sys.platform == "win32" else "/dev/tty").write_text(warning)


class AnyPythonWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        # A Mac's Python may hold both architectures, but the libraries hold one.
        return "py3", "none", super().get_tag()[2].replace("universal2", platform.machine())


COMPILER = find_compiler()
BUILDS = choose_builds(COMPILER) if COMPILER else {}
NVCC = find_nvcc()
ARCHITECTURES, CUDA_OBSTACLE = choose_architectures(NVCC) if NVCC else ([], None)
LIBRARIES = [Extension(CPU_LIBRARY.format(isa), SOURCES) for isa in BUILDS]
if ARCHITECTURES:
    LIBRARIES.append(Extension(CUDA_LIBRARY, CUDA_SOURCES))
# setuptools packs whatever an earlier build left in its folder, so every build gets a new one.
with tempfile.TemporaryDirectory() as build_base:
    setup(
        ext_modules=LIBRARIES,
        cmdclass={"build_ext": BuildLibraries, "build_py": ReportSkipped, "bdist_wheel": AnyPythonWheel},
        options={"build": {"build_base": build_base}},
    )
