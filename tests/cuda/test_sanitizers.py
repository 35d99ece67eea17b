"""The CUDA source on the host, under AddressSanitizer and UndefinedBehaviorSanitizer."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.contract.backends import CUDA
from tests.cuda import host


@pytest.mark.skipif(not CUDA.emulated, reason="a GPU has compute-sanitizer")
@pytest.mark.skipif(CUDA.absence is not None, reason=str(CUDA.absence))
def test_no_access_strays_or_is_misaligned():
    host.build(sanitize=True)  # here, because the compiler would be slow with the runtime loaded
    # Python does not link libstdc++, and the runtime must find it at start to intercept exceptions.
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    variables = {
        host.SANITIZE_VARIABLE: "1",
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0",
    }
    tests = sorted(Path(__file__).parent.glob("test_*_kernels.py"))
    child = subprocess.run(
        # float16 moves the same bytes as bfloat16.
        [sys.executable, "-m", "pytest", *tests, "-qxs", "-p", "no:cacheprovider", "-k", "not all_float16"],
        cwd=host.ROOT,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert child.returncode == 0 and " passed" in child.stdout, child.stdout[-8000:]
