"""The contract's tests that suit `mamba_inner_fn`.

It is composed of ops that are under the whole contract, so the GPU back ends get few cases, and it has no
operator or checkpoints of its own. In half precision it rounds between its stages, as any layer does.
"""

from dataclasses import replace

import pytest
import torch

from tests.contract import layouts, test_autograd, test_errors, test_gpu, test_layouts, test_nan
from tests.contract import test_repeatability as repeatability
from tests.contract import test_tracing as tracing
from tests.contract import test_values as values
from tests.contract.backends import REFERENCE
from tests.contract.cases import Case, over
from tests.contract.descriptions.mamba_inner import OP
from tests.contract.running import differentiate
from tests.contract.tolerance import assert_meets_contract, expect, relative_error

VARIANTS = [Case(OP, name) for name in OP.variants]
USUAL = Case(OP, "usual")
PACKED = replace(USUAL, packed=True)
NORMALISED = Case(OP, "normalised", packed=True)


@over([PACKED.resized(batch=1, length=18)])
def test_every_back_end(case, backend):
    assert_meets_contract(case, backend)


@over(
    VARIANTS
    + [
        case.resized(**{axis: size})
        for case in (NORMALISED, VARIANTS[-1])
        for axis in OP.sizes
        for size in (0, 1)
    ]
)
def test_variants_and_sizes(case, cpu_backend):
    assert_meets_contract(case, cpu_backend)


@pytest.mark.parametrize("layout", layouts.COMMON + layouts.RARE)
def test_any_layout(layout, cpu_backend):
    test_layouts.test_layouts(PACKED, layout, cpu_backend)


@pytest.mark.parametrize(
    "check",
    [
        values.test_inference,
        values.test_each_gradient_alone,
        test_layouts.test_gradient_of_a_sum,
        test_layouts.test_inputs_and_incoming_gradients_are_left_alone,
        test_autograd.test_backward_twice_through_one_graph,
        test_autograd.test_outputs_may_be_changed_in_place,
        test_autograd.test_changing_an_input_before_backward_is_an_error,
        test_errors.test_argument_on_another_device,
        test_nan.test_nan_in_the_incoming_gradient,
        repeatability.test_calls_from_python_threads,
    ],
)
def test_shared_checks(check, cpu_backend):
    check(NORMALISED, cpu_backend)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant, cpu_backend):
    test_autograd.test_activation_checkpointing(PACKED, reentrant, cpu_backend)


@pytest.mark.parametrize("fault", test_errors.FAULTS)
def test_wrong_kind_of_argument(fault, cpu_backend):
    for case in (NORMALISED, Case(OP, "given_both"), Case(OP, "given_and_normalised")):
        test_errors.test_wrong_kind_of_argument(case, fault, cpu_backend)


def test_tracing(cpu_backend, fresh_compiler):
    tracing.test_one_compilation_serves_every_length(NORMALISED, cpu_backend)
    tracing.test_export_with_any_batch_and_length(PACKED, False, cpu_backend)


@pytest.mark.parametrize(
    "check", [test_gpu.test_side_stream, test_gpu.test_cuda_graph, test_gpu.test_nothing_waits_for_the_device]
)
def test_on_a_gpu(check, gpu_backend):
    check(PACKED, gpu_backend)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("mode", ["half_input", "autocast", "both"])
@over([USUAL, NORMALISED])
def test_half_precision(case, mode, dtype, cpu_backend):
    inputs = case.inputs(cpu_backend)
    if mode != "autocast":
        inputs["xz"] = inputs["xz"].to(dtype)
    call, exact = torch.autocast("cpu", dtype, mode != "half_input")(case.bind()), expect(case).exact
    results = differentiate(call, inputs)
    with REFERENCE.forced():
        plain = differentiate(call, inputs)
    assert relative_error(results["out"], exact["out"]) <= 2 * torch.finfo(dtype).eps
    for name, result in results.items():
        assert result.dtype == (dtype if name == "out" else inputs[name.removeprefix("d_")].dtype), name
        # What rounding costs in a sum that cancels depends on the data, so the reference measures it.
        assert relative_error(result, exact[name]) <= 2 * relative_error(plain[name], exact[name]), name
