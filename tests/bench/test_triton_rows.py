"""The verdicts of `python -m bench static` on a Triton launch's resources."""

from collections import Counter
from types import SimpleNamespace

import pytest

pytest.importorskip("triton")

from bench.triton_rows import judge


@pytest.mark.parametrize(
    ("kernel", "spilled", "inner_opcode", "verdict"),
    [
        ("selective_backward", 0, "FFMA", "ok"),
        ("selective_backward", 8, "FFMA", "misses the no-spill rule"),
        ("selective_backward", 8, "LDL", "FAILS: spills in the inner loop"),
        ("selective_backward", 56, "FFMA", "FAILS: spills"),
        ("selective_forward", 8, "FFMA", "FAILS: spills"),
    ],
)
def test_spills_in_a_main_configuration(kernel, spilled, inner_opcode, verdict):
    launch = SimpleNamespace(
        kernel=SimpleNamespace(name=kernel), main_loop=lambda turns: Counter({"STL": 1, inner_opcode: turns})
    )
    assert judge(launch, {"shared": 0, "spilled": spilled}, main=True) == verdict
