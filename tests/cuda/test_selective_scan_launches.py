"""Which calls the CUDA scan takes, how it divides them, and what it does when a launch fails."""

import contextlib
from dataclasses import replace
from unittest import mock

import pytest
import torch

import ssmkernels
from ssmkernels.backends import cuda as library
from ssmkernels.ops.selective_scan import cuda
from tests.contract.backends import CUDA
from tests.contract.cases import Case
from tests.contract.descriptions.selective_scan import OP
from tests.contract.observers import peak_bytes, total_bytes
from tests.contract.running import differentiate, run
from tests.contract.tolerance import assert_meets_contract
from tests.cuda import host

COMMON = Case(OP, "gated").resized(batch=1, length=18)


@pytest.fixture
def launches():
    """The calls into the library, with the real rule for what Triton takes."""
    if CUDA.absence:
        pytest.skip(CUDA.absence)
    with (
        host.emulated(hand_off=True) if CUDA.emulated else contextlib.nullcontext(),
        ssmkernels.backend("cuda"),
        mock.patch.object(library, "launch", wraps=library.launch) as launch,
    ):
        yield launch


def test_the_common_form_runs_both_passes_here(launches):
    assert_meets_contract(COMMON, CUDA)
    names = [call.args[0] for call in launches.call_args_list]
    assert names == ["selective_scan_forward", "selective_scan_backward"]


@pytest.mark.parametrize(
    "case",
    [
        replace(COMMON, variant_name="complex"),
        replace(COMMON, variant_name="constant_C"),
        replace(COMMON, precision="bfloat16"),
        COMMON.resized(channels=7),
        COMMON.resized(length=1),
        COMMON.resized(length=0),
    ],
    ids=str,
)
def test_rare_forms_go_to_triton_in_both_passes(case, launches):
    pytest.importorskip("triton")
    assert_meets_contract(case, CUDA)
    launches.assert_not_called()


def test_a_length_of_one_may_change_hands_between_the_passes(launches):
    """The last state is asked for, and then left out of the loss."""
    pytest.importorskip("triton")
    case = replace(COMMON, states=True).resized(length=1)
    inputs = case.inputs(CUDA)
    del inputs["initial_state"]

    def call(**tensors):
        return {"out": case.bind()(**tensors)["out"]}

    results = differentiate(call, inputs)
    assert launches.call_count == 1
    with ssmkernels.backend("reference"):
        torch.testing.assert_close(results, differentiate(call, inputs), rtol=1e-4, atol=1e-5)


def test_triton_needs_no_more_checkpoints_than_are_allocated():
    triton = pytest.importorskip("ssmkernels.ops.selective_scan.triton")
    assert triton.CHECKPOINT_STEPS % cuda.CHECKPOINT_STEPS == 0


@pytest.mark.parametrize("name", cuda.SETTINGS)
@pytest.mark.parametrize(
    ("shape", "is_split"),
    [((1, 1536, 8192), True), ((64, 2048, 2048), False), ((1, 1536, 64), False)],
    ids=str,
)
def test_time_is_split_only_for_few_long_sequences(name, shape, is_split, launches):
    assert (cuda.make_plan(name, shape, 16, 1, torch.bfloat16, CUDA.device).spans > 1) == is_split


def test_extra_memory_stays_under_its_limit(launches):
    case = replace(COMMON, precision="all_bfloat16").resized(channels=64, length=160, state=16)
    inputs, results = case.inputs(CUDA), {}

    def work():
        results.update(differentiate(case.bind(), inputs, lambda _, out: out.new_ones(()).expand(out.shape)))

    extra = peak_bytes(work, CUDA.device) - total_bytes(results.values())
    assert 0 < extra <= 0.6 * inputs["u"].numel() * 16


def test_a_failed_launch_raises(launches, monkeypatch):
    assert library.obstacle(torch.empty(0, device=CUDA.device).device) is None  # cached before calls fail
    monkeypatch.setattr(library, "_function", lambda *_: lambda fields: b"out of luck")
    with pytest.raises(RuntimeError, match=r"selective_scan_forward could not be launched .*out of luck"):
        run(COMMON, CUDA)
