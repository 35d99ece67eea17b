"""The edges of the C++ S4D kernels, which the contract suite cannot know."""

from dataclasses import replace

import pytest
import torch

import ssmkernels
from ssmkernels.ops.s4d_conv import routes
from ssmkernels.ops.s4d_conv.native import CHECKPOINT_STEPS
from tests.contract.cases import Case, over
from tests.contract.descriptions.s4d import CONV, KERNEL
from tests.contract.running import differentiate, run
from tests.contract.tolerance import Expectation, assert_meets_contract, float32_bound, relative_error, widen

FILTERS = Case(KERNEL, "filters")
FROM_REST, WITH_STATES = Case(CONV, "bare"), Case(CONV, "row_rates", states=True)
GATED_FROM_REST = Case(CONV, "rate_number")
EACH = (FILTERS, GATED_FROM_REST, WITH_STATES)


@pytest.fixture(autouse=True)
def _take_the_scan(monkeypatch):
    monkeypatch.setattr(routes, "fft_is_faster", lambda *_: False)


# A chunk has 4 or 8 steps, and a block 128.
@over(case.resized(length=length) for case in EACH for length in (3, 4, 7, 8, 15, 127, 128, 131, 136))
def test_chunks_and_blocks_on_the_cpu(case, cpu_backend):
    assert_meets_contract(case, cpu_backend)


@over(
    replace(case, regime="slow").resized(length=length)
    for case, length in [
        (FROM_REST, CHECKPOINT_STEPS),
        (WITH_STATES, CHECKPOINT_STEPS + 1),
        (FROM_REST, 2 * CHECKPOINT_STEPS + 11),
    ]
)
def test_checkpoints_on_the_cpu(case, cpu_backend):
    assert_meets_contract(case, cpu_backend)


# Few channels share their modes out among the idle lanes, which some counts leave uneven or empty.
@over(
    case.resized(channels=channels, modes=modes, length=19)
    for case in EACH
    for channels, modes in [(1, 1), (1, 33), (2, 9), (3, 256), (5, 3), (9, 2), (17, 0), (17, 32), (36, 7)]
)
def test_channels_and_modes_on_the_cpu(case, cpu_backend):
    assert_meets_contract(case, cpu_backend)


@over(case.resized(batch=70, length=11) for case in EACH)
def test_several_rows_in_one_task_on_the_cpu(case, cpu_backend):
    assert_meets_contract(case, cpu_backend)


def test_rows_that_repeat_a_rate_on_the_cpu(cpu_backend):
    """They keep their tables, and still get a gradient each."""
    case = WITH_STATES.resized(batch=140, length=11)
    drawn = case.draw()
    drawn["rate"] = drawn["rate"][torch.arange(140) // 3]
    Expectation(case, drawn).check(differentiate(case.bind(), drawn))


def _assert_as_in_double(results, exact):
    """With no allowance for a decay that was rounded to float32."""
    for name, result in results.items():
        assert relative_error(result, exact[name]) <= float32_bound(name), name


@pytest.mark.parametrize("regime", ["undamped", "tiny_steps", "lin"])
def test_a_long_filter_does_not_drift_on_the_cpu(regime, cpu_backend):
    case = replace(FILTERS, regime=regime).resized(batch=1, length=100_000)
    _assert_as_in_double(run(case, cpu_backend), Expectation(case).exact)


def test_a_long_undamped_scan_does_not_drift_on_the_cpu(cpu_backend):
    length = 100_000
    case = replace(FROM_REST, regime="undamped").resized(batch=1, length=length)

    # The recurrence in float64 would take seconds.
    def by_fft(u, A, C, step):
        return {"out": ssmkernels.fft_conv(u.mT, ssmkernels.s4d_kernel(A, C, step, length)).mT}

    with ssmkernels.backend("reference"):
        exact = differentiate(by_fft, {name: widen(tensor) for name, tensor in case.draw().items()})
    _assert_as_in_double(run(case, cpu_backend), exact)
