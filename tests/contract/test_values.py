"""Guarantees 1 to 3: right values and gradients for every variant, size, dtype and rate."""

from dataclasses import replace

import pytest
import torch

from tests.contract.cases import PRECISIONS, all_cases, cases_for_each_axis, core_cases, main_cases, over
from tests.contract.running import as_leaves, differentiate, draw_gradient, random_gradient
from tests.contract.tolerance import Expectation, assert_meets_contract, expect


@over(all_cases() + all_cases(states=True, packed=True) + main_cases(states=False))
def test_variants(case, backend):
    assert_meets_contract(case, backend)


@over(
    case.resized(**{axis: size})
    for case, axis in cases_for_each_axis(states=True, packed=True)
    for size in (0, 1)
)
def test_empty_and_single_axes(case, backend):
    assert_meets_contract(case, backend)


@over(case.resized(**dict.fromkeys(case.sizes, size)) for case in main_cases() for size in (0, 1))
def test_all_axes_empty_or_single(case, backend):
    assert_meets_contract(case, backend)


# Under a vector, one over the widest vector, and several tiles with a remainder.
@over(case.widened(width) for case in main_cases() for width in (3, 17, 70))
def test_odd_widths(case, backend):
    assert_meets_contract(case, backend)


@over(case.resized(batch=1, length=length) for case in core_cases(states=True) for length in (2, 16, 32, 130))
def test_lengths_around_chunks(case, backend):
    assert_meets_contract(case, backend)


# So few sequences leave a GPU idle unless time is split between programs.
@over(
    case.resized(batch=1, length=length)
    for case in core_cases(states=True) + main_cases() + main_cases(states=False, packed=False)
    for length in (1100, 4096)
)
def test_few_long_sequences(case, fused_backend):
    assert_meets_contract(case, fused_backend)


@over(
    case.resized(batch=batch, length=length).widened(70)
    for case in main_cases()
    for batch, length in [(3, 1100), (150, 40)]
)
def test_many_tiles_and_chunks(case, fused_backend):
    assert_meets_contract(case, fused_backend)


@over(case.resized(length=600) for case in all_cases(states=True, packed=True) if len(case.axes("out")) > 4)
def test_long_sequences_with_extra_axes(case, fused_backend):
    assert_meets_contract(case, fused_backend)


@over(
    case.resized(**{"batch": 1, "length": 8, case.op.width_axis: 1, axis: 70_000})
    for case, axis in cases_for_each_axis(states=True, packed=True)
    if axis != "length"
)
def test_axes_beyond_65535(case, backend):
    assert_meets_contract(case, backend)


@over(
    replace(case, regime=regime).resized(batch=1)
    for case in core_cases(states=True)
    for regime in case.op.regimes
)
def test_extreme_rates(case, backend):
    assert_meets_contract(case, backend)


# An initial state would hide the inputs' share of the output when steps are tiny.
@over(
    replace(case, regime=regime).resized(batch=1)
    for case in main_cases(states=False, packed=False)
    for regime in case.op.regimes
)
def test_extreme_rates_from_rest(case, backend):
    assert_meets_contract(case, backend)


@over(
    replace(case, regime=regime).resized(batch=1, length=100_000)
    for case in main_cases(packed=False)
    for regime in case.op.long_regimes or [None]
)
def test_length_100000(case, fused_backend):
    assert_meets_contract(case, fused_backend)


@over(case for precision in PRECISIONS if precision != "float32" for case in main_cases(precision=precision))
def test_half_and_mixed_precision(case, backend):
    assert_meets_contract(case, backend)


@over(case.widened(17) for precision in ("bfloat16", "float16") for case in main_cases(precision=precision))
def test_half_precision_in_whole_vectors(case, backend):
    assert_meets_contract(case, backend)


@over(case.resized(batch=1, length=200) for case in main_cases(precision="float16"))
def test_state_and_sums_are_float32(case, backend):
    """Inputs that float16 holds exactly cost no rounding, so a float16 state or sum would stand out."""
    drawn = case.draw()
    drawn[case.main_input] = drawn[case.main_input].half().float()

    def incoming(name, output):
        gradient = draw_gradient(name, output)
        return gradient.half().float() if name == "out" else gradient

    results = differentiate(
        case.bind(), case.inputs(backend, drawn), lambda name, out: incoming(name, out).to(out)
    )
    Expectation(case, drawn, incoming=incoming).check(results)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("half_input", [False, True], ids=["float32_input", "half_input"])
@over(main_cases())
def test_autocast_changes_nothing(case, half_input, dtype, backend):
    case = replace(case, precision=dtype if half_input else "float32")
    call = torch.autocast(backend.device.type, getattr(torch, dtype))(case.bind())
    expect(case).check(differentiate(call, case.inputs(backend)))


@over(core_cases(states=True) + [case.resized(batch=1, length=1100) for case in main_cases()])
def test_inference(case, backend):
    with torch.inference_mode():
        outputs = case.bind()(**case.inputs(backend))
    expect(case).check(outputs, names=outputs)


@over(case.resized(batch=1) for case in main_cases())
def test_each_gradient_alone(case, backend):
    for name, leaf in as_leaves(case.inputs(backend)).items():
        if leaf.requires_grad:
            outputs = case.bind()(**case.inputs(backend) | {name: leaf})
            outputs = {key: output for key, output in outputs.items() if output.requires_grad}
            torch.autograd.backward(
                list(outputs.values()), [random_gradient(*item) for item in outputs.items()]
            )
            expect(case).check({f"d_{name}": leaf.grad}, names=[f"d_{name}"])
