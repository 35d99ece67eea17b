"""The narrower builds of the CPU kernels. A process loads one library, so each runs in its own."""

import os
import subprocess
import sys

import pytest

from ssmkernels.backends import cpu

# ATEN_CPU_CAPABILITY for each build below the widest.
NARROWER_THAN = {
    "libcpu_avx512": {"avx2": "avx2", "baseline": "default"},
    "libcpu_avx2": {"baseline": "default"},
}
TESTS = [f"tests/contract/test_{name}.py" for name in ("values", "layouts", "states", "nan", "steps")]
TESTS += ["tests/nn/test_mamba_step.py", "tests/ops/test_causal_conv1d.py", "tests/ops/test_fft_conv.py"]
TESTS += ["tests/ops/test_s4d_native.py"]
# Those left out spend their time in the reference, on loops that do not depend on the vector width.
SELECTION = (
    "cpu and not (100000 or 65535 or many_tiles or long_sequences or enough_tiles or under_compilation)"
)
RUN_TESTS = """
import sys, pytest
from ssmkernels.backends import cpu
assert cpu.library_path().stem == sys.argv[1], cpu.library_path()
sys.exit(pytest.main(sys.argv[2:]))
"""


@pytest.mark.parametrize("build", ["avx2", "baseline"])
def test_narrower_build(build, cpu_backend, pytestconfig):
    capability = NARROWER_THAN.get(cpu.library_path().stem, {}).get(build)
    if capability is None:
        pytest.skip("this build is the one that all other tests use, or the processor cannot run it")
    options = ["-q", "-rf", "--tb=short", "-p", "no:cacheprovider", "-k", SELECTION]
    child = subprocess.run(
        [sys.executable, "-c", RUN_TESTS, f"libcpu_{build}", *TESTS, *options],
        env=os.environ | {"ATEN_CPU_CAPABILITY": capability},
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    assert child.returncode == 0, child.stdout[-5000:] + child.stderr[-2000:]
