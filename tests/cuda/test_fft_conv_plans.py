"""How the CUDA long convolution divides a call."""

import math

import pytest

from ssmkernels.ops.fft_conv import cuda_long, cuda_plan
from ssmkernels.ops.fft_conv.cuda_plan import make_plan
from tests.contract.backends import CUDA
from tests.contract.cases import Case
from tests.contract.descriptions.fft_conv import OP
from tests.contract.observers import peak_bytes, total_bytes
from tests.contract.running import differentiate


@pytest.mark.parametrize("has_clusters", [False, True])
@pytest.mark.parametrize("length", [2**power + 1 for power in range(9, 24)])
def test_just_above_a_power_of_two_the_size_does_not_double(length, has_clusters):
    plan = make_plan(768, length, length, has_clusters)
    assert plan.windows == 1 and length <= plan.transform.size < 1.5 * length


@pytest.mark.parametrize("length", [1120, 1280, 4096, 4097, 16384, 32768])
def test_with_clusters_nothing_goes_through_a_workspace(length):
    assert not make_plan(768, length, length, True).transform.levels


@pytest.mark.parametrize("taps", [0, 4, 100, 1000])
def test_few_taps_take_small_transforms(taps):
    transform = make_plan(768, 10**6, taps, True).transform
    assert transform.size <= max(32 * taps, 256) and not transform.levels


def test_too_many_taps_are_an_error():
    with pytest.raises(ValueError, match="kernel has 2147483648 taps"):
        make_plan(1, 2**31, 2**31, False)


@pytest.mark.parametrize(("run_blocks", "items"), [(128, 128), (192, 64), (768, 64), (1, 5000), (7, 333)])
def test_runs_share_the_work_evenly_over_the_card(run_blocks, items):
    run = cuda_plan.run_items(run_blocks, items, 132)
    waves = math.ceil(run_blocks * math.ceil(items / run) / 264)
    assert run_blocks * items >= 0.9 * 264 * waves * run


def test_the_workspace_is_a_part_of_the_call(on_cuda, monkeypatch):
    monkeypatch.setattr(cuda_long, "WORKSPACE_POINTS", (1, 2**24))
    monkeypatch.setattr(cuda_plan, "make_plan", lambda *sizes: make_plan(*sizes[:3], False))
    call = Case(OP, "time_last").resized(batch=2, channels=4, length=5120)
    inputs, results = call.cast(call.draw(), CUDA.device), {}

    def work():
        results.update(differentiate(call.bind(), inputs, lambda _, out: out.new_ones(()).expand(out.shape)))

    # In one slab, the workspace would be more than twice the results.
    assert 1 < peak_bytes(work, CUDA.device) / total_bytes(results.values()) <= 2
