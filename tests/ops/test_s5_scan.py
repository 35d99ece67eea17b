"""What is particular to `s5_scan`: results worked out by hand, its options and its errors."""

import math

import pytest
import torch

from ssmkernels import s5_scan
from tests.contract.cases import Case
from tests.contract.descriptions.s5_scan import OP
from tests.contract.running import as_leaves
from tests.contract.tolerance import OUTPUT_BOUND

LN2 = math.log(2)


def one_mode(backend, xs, Lambda, step, dtype=torch.float32):
    """One row of real inputs. Four copies of the mode reuse the contract suite's GPU kernels."""
    x = torch.zeros(1, len(xs), 4, 2, dtype=dtype)
    x[..., 0] = torch.tensor(xs)[:, None]
    tensors = {"x": x, "Lambda": torch.full((4,), complex(Lambda)), "step": torch.full((4,), float(step))}
    return as_leaves({name: tensor.to(backend.device) for name, tensor in tensors.items()})


def first_mode(pairs):
    return [complex(*pair) for pair in pairs[0, :, 0].tolist()]


def near(values):
    return pytest.approx(values, rel=OUTPUT_BOUND)


def test_a_state_that_halves(backend):
    inputs = one_mode(backend, [1, 1, 1], Lambda=-1, step=LN2)
    out = s5_scan(**inputs)
    out[..., 0].sum().backward()
    assert first_mode(out) == near([0.5, 0.75, 0.875])
    assert first_mode(inputs["x"].grad) == near([0.875, 0.75, 0.5])
    # The states are 1 - exp(-tΔ), so their sum changes with Δ by 1/2 + 2/4 + 3/8.
    assert inputs["step"].grad[0].item() == near(1.375)


def test_a_quarter_turn_each_step(backend):
    out = s5_scan(**one_mode(backend, [1, 0, 0], Lambda=1j, step=math.pi / 2))
    assert first_mode(out) == near([1 + 1j, -1 + 1j, -1 - 1j])


def test_bilinear(backend):
    """z = -2/3 gives a = 1/2 and b = 3Δ/4."""
    out = s5_scan(**one_mode(backend, [1, 1, 1], Lambda=-1 / 3, step=2), discretization="bilinear")
    assert first_mode(out) == near([1.5, 2.25, 2.625])


def test_a_mode_at_zero_integrates_in_both_directions(backend):
    scale = torch.tensor([[1.0, 2.0, 4.0]], device=backend.device)
    out = s5_scan(**one_mode(backend, [1, 10, 100], Lambda=0, step=0.5), step_scale=scale, direction="both")
    assert first_mode(out[:, :, 0]) == near([0.5, 10.5, 210.5])
    assert first_mode(out[:, :, 1]) == near([210.5, 210, 200])


def test_the_last_state_may_pass_the_range_of_float16(backend):
    inputs = one_mode(backend, [100] * 1024, Lambda=0, step=1, dtype=torch.float16)
    with torch.no_grad():
        out, last_state = s5_scan(**inputs, return_last_state=True)
    assert first_mode(out)[639] == 64000
    assert (last_state.dtype, last_state[0, 0].item()) == (torch.complex64, 102400)


@pytest.mark.parametrize(
    ("groups", "direction", "scans"),
    [
        ((), "forward", ()),
        ((), ["backward"], ()),
        ((), "both", (2,)),
        ((1,), "forward", (1,)),
        ((3,), "both", (6,)),
        ((2,), ("both", "backward"), (3,)),
    ],
)
def test_the_scans_axis(groups, direction, scans):
    x, Lambda, step = torch.zeros(2, 5, *groups, 4, 2), torch.zeros(*groups, 4, 2), torch.ones(*groups, 4)
    out, last_state = s5_scan(x, Lambda, step, direction=direction, return_last_state=True)
    assert (out.shape, last_state.shape) == ((2, 5, *scans, 4, 2), (2, *scans, 4, 2))


def test_double_precision_parameters_serve_a_float32_input():
    inputs = Case(OP, "forward").draw()
    wide = as_leaves(inputs | {"Lambda": inputs["Lambda"].cdouble(), "step": inputs["step"].double()})
    out = s5_scan(**wide)
    out.sum().backward()
    assert torch.equal(out, s5_scan(**inputs))
    assert (wide["Lambda"].grad.dtype, wide["step"].grad.dtype) == (torch.complex128, torch.float64)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"direction": "reverse"}, "direction is 'reverse'; expected one of 'forward', 'backward', 'both'"),
        ({"direction": None}, "direction is None; expected"),
        ({"direction": ["forward", 1]}, "direction is 1; expected"),
        ({"direction": ["forward"] * 3}, "direction has 3 entries; expected one for each of 2 groups"),
        ({"direction": []}, "direction has 0 entries"),
        ({"discretization": "euler"}, "discretization is 'euler'; expected one of 'zoh', 'bilinear'"),
        (
            {"x": torch.zeros(2, 33, 2, 4, 3)},
            "x has shape (2, 33, 2, 4, 3); expected (batch, length, [groups], state, 2)",
        ),
        ({"x": torch.zeros(2, 33, 2, 4, dtype=torch.complex64)}, "x has dtype torch.complex64; expected"),
        ({"step": torch.zeros(2, 4, dtype=torch.complex64)}, "step has dtype torch.complex64; expected"),
        ({"step": 0.1}, "step is a float; expected a tensor"),
        ({"step_scale": 1j}, "step_scale is a complex; expected"),
        (
            {"step_scale": torch.ones(33)},
            "step_scale has shape (33,); expected (2, 33, 2) or (2, 33) or (2,) or ()",
        ),
        ({"seq_idx": torch.zeros(2, 33)}, "seq_idx has dtype torch.float32; expected"),
        (
            {"direction": "both", "initial_state": torch.zeros(2, 2, 4, 2)},
            "initial_state has shape (2, 2, 4, 2); expected (2, 4, 4, 2)",
        ),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_errors(wrong, message):
    with pytest.raises((TypeError, ValueError)) as error:
        s5_scan(**Case(OP, "groups").draw() | wrong)
    assert str(error.value).startswith(message)


@pytest.mark.usefixtures("cpu_backend")
def test_an_exported_program_refuses_dtypes_that_its_example_did_not_have():
    class Scan(torch.nn.Module):
        def forward(self, x, rates, step):
            return s5_scan(x, rates, step)

    x, Lambda, step = torch.randn(2, 5, 3, 2), -torch.rand(3, 2), torch.rand(3)
    program = torch.export.export(Scan(), (x, Lambda, step)).module()
    with pytest.raises(TypeError, match=r"step has dtype torch\.bfloat16"):
        program(x, Lambda, step.bfloat16())
