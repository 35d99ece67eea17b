"""Guarantee 4: states are handed on with their gradients, and packed sequences do not touch."""

import itertools

import pytest
import torch

from tests.contract.cases import core_cases, main_cases, over
from tests.contract.running import differentiate
from tests.contract.tolerance import Expectation, expect

ONE_WAY = [case for case in core_cases(states=True) if case.states and case.variant.time_order]
WITH_STATES = [case for case in main_cases(packed=False) if case.states]
PACKED = [case for case in main_cases(states=False) if case.packed]


def split_in_time(case, tensors, lengths):
    """The arguments for each of the first consecutive stretches of `lengths`."""
    return [
        {
            name: tensor
            if (dim := case.dim(name, "length")) is None
            else tensor.narrow(dim, end - length, length)
            for name, tensor in tensors.items()
        }
        for length, end in zip(lengths, itertools.accumulate(lengths), strict=True)
    ]


@pytest.mark.parametrize("lengths", [(13, 20), (1, 0, 31, 1)], ids=str)
@over(ONE_WAY)
def test_running_in_pieces(case, lengths, backend):
    order = case.variant.time_order

    def in_pieces(initial_state, **tensors):
        state, outs = initial_state, []
        for piece in split_in_time(case, tensors, lengths)[::order]:
            out, state = case.bind()(**piece, initial_state=state).values()
            outs.append(out)
        return {"out": torch.cat(outs[::order], case.dim("out", "length")), "last_state": state}

    expect(case).check(differentiate(in_pieces, case.inputs(backend)))


@pytest.mark.parametrize("used", ["out", "last_state"])
# A state of inputs reaches the last state only through a sequence that is shorter than itself.
@over(case.resized(length=2) if case.op.state_holds_inputs else case for case in WITH_STATES)
def test_loss_on_one_output_alone(case, used, backend):
    def call(**tensors):
        return {used: case.bind()(**tensors)[used]}

    results = differentiate(call, case.inputs(backend))
    Expectation(case, call=call).check(results)
    assert results["d_initial_state"].any()


@over(WITH_STATES)
def test_last_state_without_an_initial_one(case, backend):
    drawn = case.draw()
    del drawn["initial_state"]
    Expectation(case, drawn).check(differentiate(case.bind(), case.inputs(backend, drawn)))


@over(case.resized(batch=1, length=136) for case in PACKED)
def test_packed_sequences_equal_separate_calls(case, backend):
    lengths, padding = (1, 2, 61, 65), 7
    time = case.dim("out", "length")
    drawn = case.draw()
    for name, tensor in split_in_time(case, drawn, (sum(lengths), padding))[1].items():
        if "length" in case.axes(name):
            tensor.fill_(1e4)
    drawn["seq_idx"] = torch.arange(5).repeat_interleave(torch.tensor([*lengths, padding]))[None]

    def packed(**tensors):
        return {"out": case.bind()(**tensors)["out"].narrow(time, 0, sum(lengths))}

    def separately(seq_idx, **tensors):
        outs = [case.bind()(**piece)["out"] for piece in split_in_time(case, tensors, lengths)]
        return {"out": torch.cat(outs, time)}

    Expectation(case, drawn, separately).check(differentiate(packed, case.inputs(backend, drawn)))


@pytest.mark.parametrize("every", [1, 64])
@over(case.resized(batch=1, length=520) for case in main_cases() if case.packed)
def test_boundaries_on_the_edges_of_chunks(case, every, fused_backend):
    drawn = case.draw() | {"seq_idx": torch.arange(520)[None] // every}
    Expectation(case, drawn).check(differentiate(case.bind(), case.inputs(fused_backend, drawn)))


@pytest.mark.parametrize(
    ("dtype", "factor"), [(torch.int32, -1), (torch.uint8, 100), (torch.int64, 2**32)], ids=str
)
@over(PACKED)
def test_only_changes_of_seq_idx_matter(case, dtype, factor, backend):
    inputs = case.inputs(backend)
    factor = abs(factor) if case.op.negative_ids_are_padding else factor
    inputs["seq_idx"] = (inputs["seq_idx"] * factor).to(dtype)
    expect(case).check(differentiate(case.bind(), inputs))
