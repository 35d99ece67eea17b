"""The two routes of `s4d_conv`, its rates, and the references of the long convolutions."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import ssmkernels
from ssmkernels.backends import cpu
from ssmkernels.ops.s4d_conv import routes
from tests.contract.cases import Case, over
from tests.contract.descriptions.s4d import CONV
from tests.contract.observers import OperatorLog
from tests.contract.running import differentiate, run
from tests.contract.tolerance import OUTPUT_BOUND, Expectation, expect, float32_bound, relative_error


@pytest.fixture
def take(monkeypatch):
    """Makes a route the faster one."""
    return lambda route: monkeypatch.setattr(routes, "fft_is_faster", lambda *_: route == "fft")


ONE_RATE = Case(CONV, "rate_scalar"), Case(CONV, "rate_number"), Case(CONV, "bare")


@over([*ONE_RATE, ONE_RATE[1].resized(length=200, modes=32)])
def test_the_routes_agree_with_each_other_and_the_recurrence(case, take, fused_backend):
    results = {}
    for route, operators in [("fft", {"s4d_kernel", "fft_conv"}), ("scan", {"s4d_conv"})]:
        take(route)
        with OperatorLog() as log:
            results[route] = run(case, fused_backend)
        assert {call[0].name().split("::")[1].rpartition("_")[0] for call in log.calls} == operators
        expect(case).check(results[route])
    for name, result in results["fft"].items():
        assert relative_error(result, results["scan"][name]) <= float32_bound(name), name


@over(
    [replace(ONE_RATE[2], regime=regime) for regime in CONV.regimes]
    + [replace(ONE_RATE[1], precision=precision) for precision in ("bfloat16", "all_float16", "mixed_halves")]
    + [ONE_RATE[1].resized(**{axis: size}) for axis in CONV.sizes for size in (0, 1)]
)
def test_the_fft_route_meets_the_contract(case, take, cpu_backend):
    take("fft")
    expect(case).check(run(case, cpu_backend))


@pytest.mark.parametrize("route", ["fft", "scan"])
def test_rows_that_share_rates(route, take, cpu_backend):
    take(route)
    case = Case(CONV, "row_rates").resized(batch=7, channels=18, length=90)
    drawn, rate = case.draw(), torch.tensor([2, 1 / 48, 2, 1, 1 / 48, 2, 0.25])
    del drawn["rate"]

    def call(**tensors):
        return case.bind()(**tensors, rate=rate)

    Expectation(case, drawn, call).check(differentiate(call, drawn))


@pytest.mark.parametrize("route", ["fft", "scan"])
def test_rate_equivariance(route, take, fused_backend):
    take(route)
    inputs = ONE_RATE[2].inputs(fused_backend)
    u = inputs.pop("u").mT
    fine = ssmkernels.s4d_conv(u.repeat_interleave(4, -1), **inputs, rate=0.25)
    assert relative_error(fine[..., 3::4], ssmkernels.s4d_conv(u, **inputs)) <= OUTPUT_BOUND


@pytest.mark.parametrize(
    ("sizes", "rates", "route"),
    [
        ((16, 64, 500, 32), 1, "fft_conv"),
        ((16, 64, 500, 32), 4, "fft_conv"),
        ((16, 64, 500, 32), 16, "s4d_conv"),
        ((1, 64, 500, 32), 1, "s4d_conv"),
        ((16, 64, 500, 4), 1, "s4d_conv"),
        ((16, 1, 4000, 4), 1, "fft_conv"),
    ],
    ids=str,
)
def test_filters_are_made_where_many_rows_and_modes_repay_them(sizes, rates, route, cpu_backend, monkeypatch):
    inputs = Case(CONV, "row_rates").resized(**dict(zip(CONV.sizes, sizes, strict=True))).draw()
    ops, kernel_call = [], cpu._kernel
    monkeypatch.setattr(cpu, "_kernel", lambda name: ops.append(name) or kernel_call(name))
    ssmkernels.s4d_conv(**inputs | {"rate": 1.0 + torch.arange(sizes[0]) % rates})
    assert ops[-1] == f"{route}_forward"


def test_growing_modes_keep_their_early_outputs(take, cpu_backend):
    take("fft")
    u, A = torch.randn(2, 1, 4096), torch.tensor([[0.05 + 1j]])
    out = ssmkernels.s4d_conv(u, A, A, torch.tensor([0.1]))
    with ssmkernels.backend("reference"):
        exact = ssmkernels.s4d_conv(u[..., :50].double(), A, A, torch.tensor([0.1]))
    assert relative_error(out[..., :50], exact) <= OUTPUT_BOUND


def test_numpy_numbers_are_numbers(cpu_backend):
    u, A, C, step = Case(CONV, "bare").draw().values()
    assert torch.equal(*(ssmkernels.s4d_conv(u.mT, A, C, step, rate=rate) for rate in (0.5, np.float32(0.5))))
    assert torch.equal(*(ssmkernels.s4d_kernel(A, C, step, length) for length in (5, np.int64(5))))


@pytest.mark.parametrize("value", [0, -1.0, math.inf, math.nan])
@pytest.mark.parametrize(
    "form", [lambda v: v, lambda v: torch.tensor(1.0 * v), lambda v: torch.tensor([1.0, v])]
)
def test_a_bad_rate_is_refused(form, value):
    with pytest.raises(ValueError, match=f"^rate has the value {value}.*expected a positive, finite number"):
        ssmkernels.s4d_conv(**Case(CONV, "row_rates").draw() | {"rate": form(value)})


@pytest.mark.parametrize(("length", "error"), [(-1, ValueError), (2.0, TypeError), (None, TypeError)])
def test_a_bad_length_is_refused(length, error):
    A = torch.randn(2, 3, dtype=torch.complex64)
    with pytest.raises(error, match=r"^length is .*expected"):
        ssmkernels.s4d_kernel(A, A, torch.ones(2), length)


def test_the_references_follow_the_equations():
    A, C = torch.randn(2, 3, 5, dtype=torch.complex128)
    A, (u, gate) = A - 3, torch.randn(2, 2, 3, 150, dtype=torch.float64)
    step, skip = torch.rand(2, 3, 1, dtype=torch.float64) / 20
    powers = torch.exp((step * A)[..., None] * torch.arange(150))
    kernel = ((C * (torch.exp(step * A) - 1) / A)[..., None] * powers).sum(1).real
    exact = (F.conv1d(F.pad(u, (149, 0)), kernel.flip(-1)[:, None], groups=3) + skip * u) * F.silu(gate)

    options = {"skip": skip[:, 0], "gate": gate}
    assert relative_error(ssmkernels.s4d_kernel(A, C, step[:, 0], 150), kernel) < 1e-12
    assert relative_error(ssmkernels.fft_conv(u, kernel, **options), exact) < 1e-12
    assert relative_error(ssmkernels.s4d_conv(u, A, C, 2 * step[:, 0], rate=0.5, **options), exact) < 1e-12


def test_modes_at_zero_integrate(backend):
    A, step = torch.zeros(1, 1, 2, device=backend.device), torch.tensor([0.25], device=backend.device)
    C, u = torch.ones_like(A), torch.ones(1, 1, 4, device=backend.device)
    assert ssmkernels.s4d_kernel(A, C, step, 4).tolist() == [pytest.approx([0.25] * 4)]
    assert ssmkernels.s4d_conv(u, A, C, step).tolist() == [[pytest.approx([0.25, 0.5, 0.75, 1])]]
