"""What is particular to `selective_scan_fn`. tests/contract/ has the guarantees that all ops share."""

import math

import pytest
import torch
import torch.nn.functional as F

from ssmkernels import selective_scan_fn
from tests.contract import layouts
from tests.contract.cases import Case, over
from tests.contract.descriptions.selective_scan import OP
from tests.contract.observers import peak_bytes
from tests.contract.running import differentiate
from tests.contract.tolerance import Expectation, assert_meets_contract, expect


def case_of(variant, extras=False, precision="float32", **sizes):
    return Case(OP, variant, states=extras, packed=extras, precision=precision).resized(**sizes)


def test_three_steps_by_hand(backend):
    ones = torch.ones(1, 1, 3, device=backend.device)
    u = ones.clone().requires_grad_()
    out = selective_scan_fn(u, math.log(2) * ones, -ones[0, :, :1], ones, ones)
    out.sum().backward()
    expected = math.log(2) * torch.tensor([[[1, 1.5, 1.75]]])
    torch.testing.assert_close(out.cpu(), expected)
    torch.testing.assert_close(u.grad.cpu(), expected.flip(-1))


def test_a_state_beyond_float16s_range(backend):
    ones = torch.ones(1, 1, 1024, dtype=torch.float16, device=backend.device)
    A = torch.zeros(1, 1, device=backend.device)
    out, last_state = selective_scan_fn(100 * ones, ones, A, ones, ones / 1024, return_last_state=True)
    assert out.isfinite().all()
    assert (out[0, 0, -1].item(), last_state.item(), last_state.dtype) == (100, 102400, torch.float32)


def test_reverse_is_the_scan_of_the_flipped_sequence(reference_backend):
    case = case_of("gated", extras=True)
    inputs = case.draw()
    flipped = {
        name: tensor.flip(-1) if "length" in case.axes(name) else tensor for name, tensor in inputs.items()
    }
    out, last_state = selective_scan_fn(**inputs, delta_softplus=True, return_last_state=True, reverse=True)
    expected = selective_scan_fn(**flipped, delta_softplus=True, return_last_state=True)
    torch.testing.assert_close((out.flip(-1), last_state), expected)


@pytest.mark.parametrize("gated", [False, True])
def test_the_output_lies_in_memory_like_z_or_else_delta(gated, fused_backend):
    inputs = case_of("gated" if gated else "ungated").inputs(fused_backend)
    leader = "z" if gated else "delta"
    inputs[leader] = inputs[leader].mT.contiguous().mT
    assert selective_scan_fn(**inputs).stride() == inputs[leader].stride()


def test_groups_must_divide_the_channels():
    inputs = case_of("gated").draw()
    with pytest.raises(ValueError, match=r"^B has shape \(2, 3, 4, 33\).*dividing the 8 channels"):
        selective_scan_fn(**inputs | {"B": torch.ones(2, 3, 4, 33)})


@over(
    case_of(variant, extras=True, batch=1, length=35, state=state)
    for variant, states in [("gated", (7, 16, 37, 300)), ("one_channel", (16, 37, 300)), ("complex", (37,))]
    for state in states
)
def test_state_sizes(case, fused_backend):
    assert_meets_contract(case, fused_backend)


LENGTH_1 = [
    *(
        case_of(variant, length=1)
        for variant in ("bare", "wide_groups", "one_channel", "constant_B", "complex")
    ),
    case_of("gated", length=1, batch=70, channels=37, state=19),
    case_of("gated", length=1, batch=3, channels=32, state=32, precision="bfloat16"),
    case_of("gated", length=1, state=0),
]


@over(LENGTH_1)
@pytest.mark.parametrize("layout", [layouts.time_last, layouts.axes_reversed, layouts.sliced])
def test_length_1(case, layout, fused_backend):
    expect(case).check(layouts.run_in_layout(case, fused_backend, layout))


def test_length_1_is_the_closed_form_and_needs_no_state(fused_backend):
    case = case_of("gated", length=1, batch=4, channels=64, state=256)
    inputs, results = case.inputs(fused_backend), {}
    peak = peak_bytes(lambda: results.update(differentiate(case.bind(), inputs)), fused_backend.device)
    u, delta, A, B, C, D, z, bias = inputs.values()
    step = F.softplus(delta + bias[:, None])
    expected = u * (step * (B * C).sum(1, keepdim=True) + D[:, None]) * F.silu(z)
    torch.testing.assert_close(results["out"], expected, rtol=1e-4, atol=1e-4)
    assert not results["d_A"].any()
    assert peak < len(u) * A.nbytes


@pytest.fixture(params=[1, 3, 8])
def _threads(request):
    previous = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(previous)


@pytest.mark.usefixtures("_threads")
@over(
    [
        case_of("gated", extras=True, batch=1, channels=1100, length=70),
        case_of("reverse", extras=True, batch=4, channels=100, length=200),
        case_of("wide_groups", batch=30, length=70),
        case_of("complex", extras=True, batch=2, channels=100, length=200, state=17),
        case_of("constant_C", batch=6, channels=70, length=130),
        case_of("gated", batch=500, channels=300, length=1),
    ]
)
def test_every_way_to_share_the_work_between_threads(case, cpu_backend):
    expect(case).check(layouts.run_in_layout(case, cpu_backend, layouts.time_first))


def test_the_fastest_decay_gives_finite_results(fused_backend):
    case = case_of("gated", extras=True, batch=1, length=5)
    drawn = case.draw()
    drawn["A"][0, 0] = torch.finfo(torch.float32).min
    Expectation(case, drawn).check(layouts.run_in_layout(case, fused_backend, layouts.time_last, drawn))


def test_a_nan_in_a_frequency_reaches_the_output(backend):
    case = case_of("complex").resized(batch=1, length=3)
    drawn = case.draw()
    drawn["A"].imag[2, 1] = torch.nan
    out = case.bind()(**case.inputs(backend, drawn))["out"]
    assert out[:, 2].isnan().all()
    assert out[:, 3:].isfinite().all()


def test_a_nan_stays_in_its_packed_sequence(cpu_backend):
    inputs = case_of("gated").draw()
    inputs["u"][:, :, 3] = torch.nan
    out = selective_scan_fn(**inputs, seq_idx=(torch.arange(33) // 10).expand(2, -1), delta_softplus=True)
    assert out[:, :, 3:10].isnan().all()
    assert out[:, :, 10:].isfinite().all()
