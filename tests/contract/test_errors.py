"""Guarantee 8: an error names the argument, what it was and what was expected."""

import re

import pytest
import torch

from tests.contract.cases import all_cases, main_cases, over

# How to spoil a tensor, and the words that must then describe it.
FAULTS = {
    "not_a_tensor": (lambda tensor: [1.0], "list"),
    "dtype": (lambda tensor: torch.zeros_like(tensor, dtype=torch.bool), "torch.bool"),
    "sparse": (lambda tensor: tensor.to_sparse(), "sparse"),
    "rank": (lambda tensor: tensor[None, None, None], "(1, 1, 1"),
}


def tensor_names(case):
    return {name for name, argument in case.arguments.items() if not argument.stands_for_size}


def assert_refused(case, inputs, name, was):
    with pytest.raises(
        (TypeError, ValueError), match=rf"^{case.op.spell(name)} .*{re.escape(was)}.*expected"
    ):
        case.bind()(**inputs)


@pytest.mark.parametrize("fault", FAULTS)
@over(main_cases())
def test_wrong_kind_of_argument(case, fault, backend):
    spoil, was = FAULTS[fault]
    inputs = case.inputs(backend)
    for name in tensor_names(case):
        assert_refused(case, inputs | {name: spoil(inputs[name])}, name, was)


@over(all_cases(states=True, packed=True))
def test_each_axis_of_each_argument_is_checked(case, backend):
    inputs = case.inputs(backend)
    # The main input sets the sizes that the others must have.
    for name in tensor_names(case) - {case.main_input}:
        for dim, size in enumerate(inputs[name].shape):
            if dim in case.arguments[name].free_dims:
                continue
            # A size of 1 would broadcast in the reference, and send a kernel out of bounds.
            for wrong in {1, size + 1} - {size}:
                shape = (*inputs[name].shape[:dim], wrong, *inputs[name].shape[dim + 1 :])
                # An adapter may reshape the argument on its way.
                was = "shape" if case.variant.function else str(shape)
                assert_refused(case, inputs | {name: inputs[name].new_zeros(shape)}, name, was)


@over(main_cases())
def test_argument_on_another_device(case, backend):
    inputs = case.inputs(backend)
    elsewhere = "meta" if backend.device.type == "cpu" else "cpu"
    for name in tensor_names(case) - {case.main_input}:
        with pytest.raises(
            ValueError, match=f"^{case.op.spell(name)} .*{elsewhere}.*expected.*{backend.device}"
        ):
            case.bind()(**inputs | {name: inputs[name].to(elsewhere)})
