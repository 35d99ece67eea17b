"""What only the compiled decoding kernels show: Triton's interpreter has no threads and no shared memory."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

_COMPILE = """
import json
from bench.disassembly import compile_only
from bench.launches.decoding import CALLS
with compile_only(90) as launches:
    for name in ("state, batch 1", "convolution, batch 1", "token, 768"):
        CALLS[name].run()
print(json.dumps({launch.kernel.name: launch.kernel.asm["ttgir"] for launch in launches}))
"""


@pytest.fixture(scope="module")
def compiled():
    """Each kernel's code once its layouts are chosen. A process that interprets cannot compile."""
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"}
    command = [sys.executable, "-c", _COMPILE]
    return json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2], env=environment))


@pytest.mark.parametrize("kernel", ["state_update", "conv_update", "token_enter", "token_scan"])
def test_a_barrier_parts_all_loads_from_the_store_of_the_state(kernel, compiled):
    accesses = re.findall(r"\b(?:tt|ttg|gpu)\.(load|store|barrier)\b", compiled[kernel])
    assert set(accesses[accesses.index("barrier") + 1 :]) == {"store"}


def test_half_precision_weights_skip_shared_memory(compiled):
    assert not re.search(r"convert_layout \S+ : tensor<\d+x\d+x", compiled["token_project"])
