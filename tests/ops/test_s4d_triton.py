"""The launch plans and the precision of S4D's Triton kernels, beyond the contract's small cases."""

from dataclasses import replace

import pytest
import torch

from tests.contract.backends import BACKENDS
from tests.contract.cases import Case, over
from tests.contract.descriptions.s4d import CONV, KERNEL
from tests.contract.observers import peak_bytes, total_bytes
from tests.contract.running import differentiate, draw_gradient
from tests.contract.tolerance import Expectation

pytest.importorskip("triton")

from ssmkernels.ops.s4d_conv import triton as launches
from ssmkernels.ops.s4d_conv import triton_plan
from ssmkernels.ops.s4d_kernel import triton as filter_launches
from tests.backends import triton_lockstep

TRITON = next(backend for backend in BACKENDS if backend.name == "triton")
FULL = Case(CONV, "row_rates", states=True).resized(batch=1)
CHANNEL_LAST = Case(CONV, "rate_number", states=True).resized(batch=1)


@pytest.fixture(autouse=True)
def _fresh_plans():
    launches.make_plan.cache_clear()
    filter_launches.make_plan.cache_clear()
    with TRITON.forced():
        yield
    launches.make_plan.cache_clear()
    filter_launches.make_plan.cache_clear()


@pytest.fixture
def _groups_of_three(monkeypatch):
    monkeypatch.setattr(triton_plan, "most_group_rows", lambda *_: 3)
    monkeypatch.setattr(triton_plan, "are_few", lambda _: False)
    monkeypatch.setattr(triton_lockstep, "PROGRAMS_AT_ONCE", 2)  # the channels of one group


def run(case, drawn):
    return differentiate(case.bind(), case.cast(drawn, TRITON.device))


def check(case, drawn=None):
    drawn = drawn or case.draw()
    Expectation(case, drawn).check(run(case, drawn))


@over(
    [
        replace(FULL, regime="slow").resized(length=513),
        replace(FULL, regime="slow", precision="float16").resized(length=1024),
        replace(FULL, regime="lin", precision="bfloat16").resized(length=1032, modes=32),
        CHANNEL_LAST.resized(channels=72, length=72, modes=1),
        CHANNEL_LAST.resized(batch=2, modes=33),  # in slabs of rows and channels
        FULL.resized(modes=65),
        FULL.resized(modes=33, length=1),
        Case(KERNEL, "filters", regime="undamped").resized(batch=1, length=100_000),
        Case(KERNEL, "filters", regime="lin").resized(batch=2, length=2100, modes=33),
    ]
)
def test_tiles_and_blocks_of_modes(case):
    check(case)


def test_channel_last_inference_with_many_modes_stays_within_its_memory():
    case = Case(CONV, "bare", precision="bfloat16").resized(batch=2, channels=8, length=512, modes=33)
    inputs = case.cast(case.draw(), TRITON.device)
    peak = peak_bytes(lambda: case.bind()(**inputs), TRITON.device)
    assert total_bytes(inputs.values()) + peak <= 2 * total_bytes([*inputs.values(), inputs["u"]])


def test_a_filter_of_several_tiles_in_one_program(monkeypatch):
    monkeypatch.setattr(filter_launches.triton_plan, "count_spans", lambda *_: 1)
    check(Case(KERNEL, "filters", regime="slow").resized(length=2100))


@pytest.mark.parametrize(("length", "spans"), [(2100, 2), (8800, 18)])
def test_spans(length, spans, monkeypatch):
    """The first has a tile past the end, and the second more spans than are chained at once."""
    monkeypatch.setattr(triton_plan, "count_spans", lambda *_: spans)
    check(replace(FULL, regime="slow").resized(length=length, modes=33 if spans == 2 else 4))


@pytest.mark.usefixtures("_groups_of_three")
def test_groups_with_one_step():
    check(CHANNEL_LAST.resized(batch=5))


@pytest.mark.usefixtures("_groups_of_three")
def test_groups_with_several_rates_keep_their_rows_apart():
    case = FULL.resized(batch=5, length=520)
    drawn = case.draw() | {"rate": torch.tensor([2, 0.5, 2, 0.5, 2])}
    clean = run(case, drawn)
    Expectation(case, drawn).check(clean)

    drawn["u"][1, :, 7] = drawn["gate"][1, :, 9] = torch.nan
    for name, result in run(case, drawn).items():
        if case.dim(name, "batch") is not None:
            assert result[1].isnan().any(), name
            assert torch.equal(result[[0, 2, 3, 4]], clean[name][[0, 2, 3, 4]]), name


@pytest.mark.parametrize(
    ("precision", "size", "regime"),
    [("bfloat16", 1, "lin"), ("float16", 3e3, "slow"), ("float16", 1, "tiny_steps")],
)
def test_exact_half_inputs_keep_float32_bounds(precision, size, regime):
    """One rounding to half precision in a table or a state would miss them, as would float16's range."""
    case = Case(CONV, "bare", states=True, precision=precision, regime=regime).resized(batch=1, length=600)
    drawn, dtype = case.draw(), getattr(torch, precision)
    drawn["u"] = ((drawn["u"] + 1) * size).to(dtype).float()
    drawn["C"] /= size**2

    def incoming(name, output):
        gradient = draw_gradient(name, output)
        return gradient.to(dtype).float() if name == "out" else gradient

    inputs = case.cast(drawn, TRITON.device)
    results = differentiate(case.bind(), inputs, lambda name, output: incoming(name, output).to(output))
    Expectation(case, drawn, incoming=incoming).check(results)
