"""The launch plans of the selective scan's Triton kernels that the contract's small cases do not reach."""

import pytest
import torch

from tests.contract import layouts
from tests.contract.backends import BACKENDS
from tests.contract.cases import Case, over
from tests.contract.descriptions.selective_scan import OP
from tests.contract.tolerance import Expectation

pytest.importorskip("triton")

from ssmkernels.ops.selective_scan import triton as launches
from ssmkernels.ops.selective_scan import triton_plan, triton_single_step

TRITON = next(backend for backend in BACKENDS if backend.name == "triton")


@pytest.fixture(autouse=True)
def _fresh_plans():
    launches.make_plan.cache_clear()
    triton_single_step._prepare.cache_clear()
    with TRITON.forced():
        yield
    launches.make_plan.cache_clear()
    triton_single_step._prepare.cache_clear()


def check(case, layout):
    Expectation(case).check(layouts.run_in_layout(case, TRITON, layout))


def full(variant, **sizes):
    return Case(OP, variant, states=True, packed=True).resized(**{"batch": 1, "length": 19, **sizes})


@pytest.mark.parametrize("layout", [layouts.time_last, layouts.axes_reversed])
@over(
    [
        full("gated", channels=35, state=16),  # the whole state at once forward, and in four blocks backward
        full("reverse", channels=20, state=19),
        full("one_channel", state=70),
    ]
)
def test_blocks_of_states(case, layout):
    check(case, layout)


@over(full(variant, channels=20, state=6) for variant in ("constant", "complex", "complex_constant"))
def test_blocks_of_states_in_the_rare_forms(case):
    check(case, layouts.time_last)


@over(
    [
        full("reverse", channels=20, state=19, length=70),
        full("complex", channels=20, state=6, length=40),
        full("constant_B", length=40),
        full("constant_C", length=40),
        Case(OP, "bare").resized(length=40),
        Case(OP, "wide_groups", states=True, regime="slow").resized(batch=1, length=40),
    ]
)
def test_spans(case, monkeypatch):
    monkeypatch.setattr(triton_plan, "count_spans", lambda *_: 3)
    check(case, layouts.sliced)


@pytest.mark.parametrize("layout", [layouts.time_last, layouts.every_other])
@over(
    [
        *[Case(OP, variant).resized(length=1) for variant in ("bare", "ungated", "wide_groups")],
        Case(OP, "gated").resized(batch=9, length=1, channels=40, state=35),
        Case(OP, "gated", precision="mixed_halves").resized(batch=5, length=1),
        *[Case(OP, "gated").resized(length=1, **{axis: 0}) for axis in ("batch", "channels", "state")],
    ]
)
def test_length_1(case, layout, monkeypatch):
    monkeypatch.setattr(launches, "make_plan", None)
    monkeypatch.setattr(triton_single_step, "_MOST_COLUMNS", 16)
    monkeypatch.setattr(triton_single_step, "_TILE_ELEMENTS", 64)
    results = layouts.run_in_layout(case, TRITON, layout)
    Expectation(case).check(results)
    assert not results["d_A"].any()
    monkeypatch.undo()


def plan(batch, length, channels, state, adjoint):
    tokens = [(channels * length, length, 1)] * (7 if adjoint else 4)
    coefficients = [(state * length, state * length, length, 1, 0)] * (4 if adjoint else 2)
    options = True, True, True, True, False, adjoint
    shapes = torch.Size([batch, channels, length]), torch.Size([channels, state])
    return launches.make_plan((), *shapes, 1, options, tuple(tokens), tuple(coefficients))


@pytest.mark.parametrize("adjoint", [False, True])
def test_no_batch_or_length_changes_what_is_compiled(adjoint):
    sizes = [(1, 2), (1, 8192), (3, 197), (64, 16), (70_000, 33)]
    assert len({plan(*size, 1536, 16, adjoint).scan._constants[-1] for size in sizes}) == 1


def test_time_is_shared_only_when_the_card_would_idle():
    assert plan(8, 2048, 2048, 16, True).spans == 1
    assert plan(1, 8192, 1536, 16, True).spans > 8
