"""Guarantee 5: the same input gives the same bits, backward too, from any thread."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.contract.cases import main_cases, over
from tests.contract.running import differentiate
from tests.contract.tolerance import assert_same_bits, expect


def racing_size(case, backend):
    """Enough rows, tiles and chunks that threads finish in a different order each time."""
    return case if backend.emulated else case.resized(batch=4, length=512).widened(70)


@pytest.mark.parametrize("flag", [True, False], ids=["deterministic_mode", "default_mode"])
@over(main_cases())
def test_ten_runs_give_the_same_bits(case, flag, fused_backend):
    torch.use_deterministic_algorithms(flag)
    inputs = racing_size(case, fused_backend).inputs(fused_backend)
    first = differentiate(case.bind(), inputs)
    for _ in range(1 if fused_backend.emulated else 9):
        assert_same_bits(differentiate(case.bind(), inputs), first)


@pytest.fixture
def _restore_thread_count():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("_restore_thread_count")
@pytest.mark.parametrize("threads", [1, 3, 8])
@over(case.resized(batch=batch, length=700).widened(70) for case in main_cases() for batch in (1, 5))
def test_any_number_of_cpu_threads(case, threads, cpu_backend):
    expectation, inputs = expect(case), case.inputs(cpu_backend)
    torch.set_num_threads(threads)
    first = differentiate(case.bind(), inputs)
    expectation.check(first)
    assert_same_bits(differentiate(case.bind(), inputs), first)


@over(main_cases())
def test_calls_from_python_threads(case, fused_backend):
    if fused_backend.emulated:
        pytest.skip("the emulator keeps its state in globals; needs a GPU")
    inputs = racing_size(case, fused_backend).inputs(fused_backend)
    main = case.main_input

    def work(factor):
        return differentiate(case.bind(), inputs | {main: inputs[main] * factor})

    factors = range(1, 9)
    alone = [work(factor) for factor in factors]
    with ThreadPoolExecutor(4) as pool:
        for together, expected in zip(pool.map(work, factors), alone, strict=True):
            assert_same_bits(together, expected)
