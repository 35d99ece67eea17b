"""Each compiled form of the CUDA scan, on sizes that leave every kind of tile partly filled.

The contract suite's half-precision cases mostly mix dtypes, which Triton takes, and its state is small.
test_sanitizers.py runs this file again under AddressSanitizer.
"""

from dataclasses import replace

import pytest
import torch

import ssmkernels
from ssmkernels.ops.selective_scan import cuda
from tests.contract import layouts
from tests.contract.backends import CUDA
from tests.contract.cases import Case
from tests.contract.descriptions.selective_scan import OP
from tests.contract.running import differentiate, random_gradient
from tests.contract.tolerance import Expectation, assert_same_bits, expect
from tests.cuda import host

pytestmark = pytest.mark.usefixtures("on_cuda")

PRECISIONS = ("float32", "all_bfloat16", "all_float16")


def channel_last(tensor, axes):
    return layouts.time_first(tensor, axes) if "length" in axes else tensor


def sliced_channel_last(tensor, axes):
    """Each step's channels start at another alignment."""
    if "length" not in axes or tensor.ndim < 3:
        return tensor
    return layouts.sliced(tensor.transpose(-1, -2), axes).transpose(-1, -2)


def transformers_layout(tensor, axes):
    return sliced_channel_last(tensor, axes) if "state" in axes else tensor


def case(variant="gated", states=True, packed=False, **sizes):
    return Case(OP, variant, states, packed).resized(**{"batch": 1, "channels": 37, "state": 16} | sizes)


# Lengths from 177 up are split in time, and states wait in global memory from 33 backward and 65 forward.
CALLS = {
    "aligned": (case(batch=2, length=40), layouts.time_last),
    "aligned_split": (case(length=200, state=19), layouts.time_last),
    "odd_length": (case(batch=2, length=37, state=35), layouts.time_last),
    "misaligned_split": (case(length=197, channels=17, states=False), layouts.misaligned),
    "ungated": (case("ungated", length=17, state=5), layouts.sliced),
    "bare": (case("bare", length=24, states=False), layouts.time_last),
    "large_state": (case(length=181, channels=9, state=67), channel_last),
    "channel_last": (case(batch=2, length=35), sliced_channel_last),
    "aligned_channel_last": (case(batch=2, length=37, channels=40, state=24), channel_last),
    "aligned_channel_last_split": (case("ungated", length=197, channels=24, state=8), channel_last),
    "mixed_layouts": (case(length=48, channels=64), transformers_layout),
    "groups": (case("wide_groups", batch=2, length=21), layouts.time_last),
    "reverse": (case("reverse", length=43, state=20), layouts.time_last),
    "reverse_channel_last": (case("reverse", length=27, channels=24), channel_last),
    "reverse_packed_split": (case("reverse", packed=True, length=185), sliced_channel_last),
    "packed_split": (case(packed=True, length=208, channels=8, state=17), layouts.time_last),
    "gathered": (case(length=19), layouts.every_other),
}


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", CALLS)
def test_values_in_both_orders_of_the_threads(name, precision):
    call, layout = CALLS[name]
    call = replace(call, precision=precision)
    results = []
    for order in (host.Order.ASCENDING, host.Order.DESCENDING):
        with host.in_order(order):
            results.append(layouts.run_in_layout(call, CUDA, layout))
    expect(call).check(results[0])
    assert_same_bits(*results)


@pytest.mark.parametrize("axis", ["batch", "channels", "length", "state"])
def test_offsets_beyond_32_bits(axis):
    if host.SANITIZED:
        pytest.skip("AddressSanitizer would touch the shadow of all 4 GiB")
    call = replace(case(length=19, channels=9).resized(**{axis: 3}), precision="all_bfloat16")
    inputs = call.inputs(CUDA)
    name = "B" if axis == "state" else "u"
    # Stored with `axis` first, so that the other of the last two axes keeps its stride of 1.
    inputs[name] = layouts.far_apart(inputs[name], call.dim(name, axis))
    if CUDA.emulated or axis != "channels":  # On a GPU, 3 channels go to Triton.
        assert cuda._in_lines(inputs[name]) is inputs[name]
    expect(call).check(differentiate(call.bind(), inputs))


def test_a_restart_stops_nan():
    call = case(states=False, packed=True, length=200, channels=8, state=4)
    drawn = call.draw() | {"seq_idx": (torch.arange(200)[None] >= 70).long()}
    clean = differentiate(call.bind(), call.inputs(CUDA, drawn))
    drawn["u"][:, :, 5] = torch.nan
    results = differentiate(call.bind(), call.inputs(CUDA, drawn))
    assert results["out"][:, :, 5:70].isnan().all()
    assert torch.equal(results["out"][:, :, 70:], clean["out"][:, :, 70:])


@pytest.mark.parametrize("bit", [0, 32])
def test_either_word_of_seq_idx_starts_a_sequence(bit):
    call = case(packed=True, length=20, channels=8, state=4)
    drawn = call.draw() | {"seq_idx": (torch.arange(20)[None] // 7) << bit}
    Expectation(call, drawn).check(differentiate(call.bind(), call.inputs(CUDA, drawn)))


def test_steps_that_pad_a_chunk_spare_an_infinite_rate():
    call = case("reverse", length=5, channels=8, state=2)
    inputs = call.inputs(CUDA)
    inputs["A"][:, 0] = -torch.inf
    outputs = call.bind()(**inputs)
    with ssmkernels.backend("reference"):
        torch.testing.assert_close(outputs, call.bind()(**inputs))


def test_a_mode_that_would_overflow_over_a_span_stays_at_rest():
    call = case("bare", states=False, length=200, channels=8, state=2)
    drawn = call.draw()
    drawn["A"].fill_(6.0)
    drawn["u"][:, :, :195] = 0
    with torch.no_grad():
        outputs = call.bind()(**call.inputs(CUDA, drawn))
    Expectation(call, drawn, incoming=random_gradient).check(outputs, names=outputs)
