"""Comparing an op with upstream's: its reference function on a CPU, and its kernel on a GPU."""

import pytest
import torch

from ssmkernels.backends import FUSED_BACKENDS_OF
from tests.contract.tolerance import float32_bound, relative_error

HALVES = [torch.bfloat16, torch.float16]


def skip_unless_served(op, backend):
    if backend.fused and backend.name not in FUSED_BACKENDS_OF[op]:
        pytest.skip(f"{op} has no {backend} kernel")


def assert_agree(ours, theirs, dtype=torch.float32):
    """Each side may be as far from the exact result as our contract allows, or a rounding in `dtype`."""
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        bound = 2 * max(float32_bound(name), torch.finfo(dtype).eps)
        assert ours[name].dtype == expected.dtype, name
        assert relative_error(ours[name], expected) <= bound, name
