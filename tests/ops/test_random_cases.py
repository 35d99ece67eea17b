"""Combinations of sizes, options and layouts that nobody chose, on the CPU kernels."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.contract import layouts
from tests.contract.backends import CPU
from tests.contract.cases import Case
from tests.contract.descriptions import OPS
from tests.contract.tolerance import Expectation

LARGEST = {"batch": 4, "length": 70, "groups": 3}


@st.composite
def cases(draw, op):
    name = draw(st.sampled_from(list(op.variants)))
    states = draw(st.booleans()) and op.variants[name].state is not None
    case = Case(op, name, states, draw(st.booleans()) and op.takes_seq_idx, seed=draw(st.integers(0, 999)))
    return case.resized(**{axis: draw(st.integers(0, LARGEST.get(axis, 40))) for axis in op.sizes})


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
@settings(max_examples=150, derandomize=True, database=None, deadline=None)
@given(data=st.data())
def test_random_cases(op, data):
    case, layout = data.draw(cases(op)), data.draw(st.sampled_from(layouts.COMMON + layouts.RARE))
    with CPU.forced():
        Expectation(case).check(layouts.run_in_layout(case, CPU, layout))
