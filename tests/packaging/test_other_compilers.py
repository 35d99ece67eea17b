"""The CPU kernels as other machines build them: by clang without OpenMP, and for Arm.

Each test loops over its cases, so that parallel workers do not repeat the build.
"""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from ssmkernels.backends import cpu
from tests.contract.cases import core_cases, main_cases
from tests.contract.tolerance import assert_meets_contract
from tests.packaging.bridge import kernels_in_process
from tests.packaging.building import build_libraries, run

ARM_COMPILER = "aarch64-linux-gnu-g++"
CASES = [
    *(case.widened(17) for case in core_cases(states=True, packed=True)),
    *(case.widened(17) for half in ("bfloat16", "float16") for case in main_cases(precision=half)),
    *(replace(case, regime=regime) for case in main_cases() for regime in case.op.regimes),
    # Large enough for several threads even where they have to be started for the call.
    *(case.resized(batch=8, length=300).widened(200) for case in main_cases()),
]


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}")


@pytest.fixture
def check_library(cpu_backend, tmp_path, subtests, monkeypatch):
    """Builds the bridge with `compiler`, and runs every case on `library` through it."""
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)

    def check(library, compiler, emulator=()):
        run(compiler, Path(__file__).with_name("bridge.cpp"), "-o", tmp_path / "bridge", "-ldl")
        with kernels_in_process([*emulator, tmp_path / "bridge", library], tmp_path / "call"):
            for case in CASES:
                with subtests.test(str(case)):
                    assert_meets_contract(case, cpu_backend)

    return check


@needs("clang++")
def test_clang(project, check_library):
    check_library(build_libraries(project, "clang++") / cpu.library_path().name, "clang++")


@needs(ARM_COMPILER, "qemu-aarch64")
def test_neon(project, check_library):
    library = build_libraries(project, ARM_COMPILER) / "libcpu_neon.so"
    system_root = Path(run(ARM_COMPILER, "-print-file-name=libc.so.6").strip()).resolve().parents[1]
    check_library(library, ARM_COMPILER, ["qemu-aarch64", "-L", system_root])
