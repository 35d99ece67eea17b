"""Guarantee 1: any strides, of inputs and of incoming gradients, and 64-bit offsets."""

import pytest
import torch

from tests.contract import layouts
from tests.contract.cases import cases_for_each_axis, main_cases, over
from tests.contract.layouts import run_in_layout
from tests.contract.running import differentiate, draw_gradient, random_gradient
from tests.contract.tolerance import Expectation, assert_same_bits, expect


@pytest.mark.parametrize("layout", layouts.COMMON + layouts.RARE)
@over(case.widened(17) for case in main_cases())
def test_layouts(case, layout, backend):
    expect(case).check(run_in_layout(case, backend, layout))


@pytest.mark.parametrize("layout", layouts.COMMON)
@over(case.widened(17) for case in main_cases(precision="bfloat16"))
def test_layouts_in_half_precision(case, layout, fused_backend):
    expect(case).check(run_in_layout(case, fused_backend, layout))


@over(case.resized(**{axis: 1}) for case, axis in cases_for_each_axis(states=True, packed=True))
def test_transposed_axes_of_size_one(case, fused_backend):
    """torch calls a tensor contiguous whatever stride such an axis has."""
    expect(case).check(run_in_layout(case, fused_backend, layouts.axes_reversed))


@pytest.mark.parametrize("axis", ["batch", "length"])
@over(main_cases())
def test_expanded_inputs(case, axis, backend):
    def expanded(tensor, axes):
        return tensor.narrow(axes.index(axis), 0, 1).expand(tensor.shape) if axis in axes else tensor

    results = differentiate(case.bind(), layouts.laid_out(case, case.inputs(backend), expanded))
    Expectation(case, layouts.laid_out(case, case.draw(), expanded)).check(results)


@over(main_cases())
def test_gradient_of_a_sum(case, backend):
    """It arrives as one element with every stride zero."""
    results = differentiate(
        case.bind(), case.inputs(backend), lambda _, out: out.new_ones(()).expand(out.shape)
    )
    Expectation(case, incoming=lambda name, out: torch.ones_like(draw_gradient(name, out))).check(results)


@over(main_cases())
def test_gradient_with_no_memory(case, backend):
    """The derivative of `sgn` is a tensor of zeros with a null pointer."""

    def zeros(_, output):
        return torch._efficientzerotensor(output.shape, dtype=output.dtype, device=output.device)

    results = differentiate(case.bind(), case.inputs(backend), zeros)
    assert not any(result.any() for name, result in results.items() if name.startswith("d_"))


@over(
    case.resized(**{axis: 3})
    for case, axis in cases_for_each_axis(states=True, packed=True, precision="bfloat16")
)
def test_offsets_beyond_32_bits(case, fused_backend):
    ((axis, _),) = case.changed_sizes

    def spread(tensor, axes):
        # Only the main input and the output's gradient, since each such tensor takes 4 GiB of a GPU.
        return (
            layouts.far_apart(tensor, axes.index(axis)) if tensor.itemsize == 2 and axis in axes else tensor
        )

    expect(case).check(run_in_layout(case, fused_backend, spread))


@over(case.resized(batch=1, length=length) for case in main_cases() for length in (63, 64, 65, 127, 129, 257))
def test_nothing_is_read_past_the_end(case, fused_backend):
    drawn = case.draw()
    if case.packed:
        drawn["seq_idx"][:, -1] += 1
    Expectation(case, drawn).check(run_in_layout(case, fused_backend, layouts.fenced, drawn))


@over(main_cases())
def test_inputs_and_incoming_gradients_are_left_alone(case, fused_backend):
    inputs, incoming = case.inputs(fused_backend), {}
    differentiate(
        case.bind(), inputs, lambda name, out: incoming.setdefault(name, random_gradient(name, out))
    )
    assert_same_bits(inputs, case.inputs(fused_backend))
    assert_same_bits(incoming, {name: random_gradient(name, gradient) for name, gradient in incoming.items()})
