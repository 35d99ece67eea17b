import os
import platform
import subprocess
import sys

import pytest

from ssmkernels.forecasting import allocator

# Run by its path, so that a fresh heap costs no import of torch.
SCRIPT = """
import resource, runpy, sys
runpy.run_path(sys.argv[1])["keep_freed_memory"]()
for _ in range(2):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    blocks = [b"x" * 2**22 for _ in range(8)]
    del blocks
    print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")
@pytest.mark.parametrize("tuning", [{}, {"MALLOC_TRIM_THRESHOLD_": "131072"}], ids=["kept", "user's choice"])
def test_a_second_round_reuses_its_pages_unless_the_user_chose_otherwise(tuning):
    environment = {
        name: value for name, value in os.environ.items() if "MALLOC" not in f"{name}{value}".upper()
    }
    command = [sys.executable, "-c", SCRIPT, allocator.__file__]
    first, second = map(int, subprocess.check_output(command, env=environment | tuning, timeout=60).split())
    assert (second < first / 4) == (not tuning)
