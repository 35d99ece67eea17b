"""How the build drives nvcc, and that the installed library loads on a machine with no driver."""

import ctypes
import re
import shutil
import sys
import zipfile

import pytest

from ssmkernels.backends import cuda
from tests.packaging.building import build, run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the CUDA library is for Linux")

# Knows no card after 9.0, and writes its arguments where its output should go.
STAND_IN = """#!/bin/sh
case "$*" in
  --version) echo "Cuda compilation tools, release {release}, V0" ;;
  --list-gpu-code) printf 'sm_%s\\n' 75 80 86 89 90 ;;
  *" -E "*) {preprocess} ;;
  *) for output; do :; done; echo "$@" >"$output" ;;
esac
"""


def stand_ins(tmp_path, architectures="", cards="exit 9", release="12.4", preprocess="echo source"):
    """Variables for a build with no C++ compiler, a stand-in for nvcc, and `cards` as nvidia-smi."""
    folder = tmp_path / "a toolkit/bin"
    folder.mkdir(parents=True)
    scripts = {
        "nvcc": STAND_IN.format(release=release, preprocess=preprocess),
        "nvidia-smi": f"#!/bin/sh\n{cards}",
    }
    for name, script in scripts.items():
        (folder / name).write_text(script)
        (folder / name).chmod(0o755)
    variables = {"CUDACXX": "", "CUDA_HOME": str(folder.parent), "TORCH_CUDA_ARCH_LIST": architectures}
    return variables | {"CXX": "no-such-compiler", "PATH": f"{folder}:/usr/bin:/bin"}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "sm_80 sm_90 compute_90"),
        ({"cards": "echo 8.9; echo 8.9"}, "sm_89 compute_89"),
        ({"architectures": "7.5 8.6+PTX;9.0a", "cards": "echo 8.0"}, "sm_86 sm_90 compute_90"),
        ({"architectures": "Ada;12.0"}, "sm_89 sm_90 compute_90"),
    ],
    ids=["no_card", "this_machines_cards", "listed", "named_and_too_new"],
)
def test_architectures(settings, expected, project, tmp_path):
    run(sys.executable, "setup.py", "build_ext", "--inplace", cwd=project, **stand_ins(tmp_path, **settings))
    arguments = (project / "ssmkernels/backends/libcuda_kernels.so").read_text()
    assert re.findall(r",code=(\w+)", arguments) == expected.split()


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"release": "11.8"}, "CUDA 12 or later"),
        ({"preprocess": "exit 1"}, "host compiler"),
        ({"architectures": "7.5"}, "capability 8.0"),
    ],
    ids=["old_nvcc", "no_host_compiler", "old_cards"],
)
def test_an_nvcc_that_cannot_serve_is_skipped_with_the_reason(settings, reason, project, tmp_path):
    log = run(sys.executable, "setup.py", "build", cwd=project, **stand_ins(tmp_path, **settings))
    assert "skipping its CUDA library" in log and reason in log


def test_a_wheel_built_from_the_sdist_holds_the_library(project, tmp_path):
    build(project, **stand_ins(tmp_path))
    (wheel,) = project.glob("dist/*.whl")
    arguments = zipfile.ZipFile(wheel).read("ssmkernels/backends/libcuda_kernels.so").decode()
    assert all(f"{source.name}.o" in arguments for source in project.glob("csrc/cuda/*.cu"))


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_installed_library_loads_and_answers():
    assert cuda.library_path(), "nvcc is present, but the install built no CUDA library; run `make dev`"
    error = cuda._function(ctypes.CDLL(cuda.library_path()), "probe_device")(cuda.pack(0, 0))
    assert error is None if shutil.which("nvidia-smi") else b"driver" in error
