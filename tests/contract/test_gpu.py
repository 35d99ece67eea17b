"""Guarantees 1, 7 and 9, where only real hardware can show them."""

from dataclasses import replace

import pytest
import torch

from tests.contract.cases import main_cases, over
from tests.contract.running import differentiate, random_gradient, run
from tests.contract.tolerance import assert_same_bits, expect

# The long one may be split in time, which takes further launches and buffers.
SHORT_AND_LONG = main_cases() + [case.resized(batch=1, length=4096) for case in main_cases()]


def on_device_step(case, inputs):
    """A forward and backward pass that is already compiled and copies nothing from the host."""
    incoming = {}
    differentiate(
        case.bind(), inputs, lambda name, out: incoming.setdefault(name, random_gradient(name, out))
    )
    torch.cuda.synchronize()
    return lambda: differentiate(case.bind(), inputs, lambda name, _: incoming[name])


@over(SHORT_AND_LONG)
def test_side_stream(case, gpu_backend):
    inputs = case.inputs(gpu_backend)
    main, values = inputs[case.main_input], inputs[case.main_input].clone()
    main.fill_(torch.nan)
    step = on_device_step(case, inputs)
    with torch.cuda.stream(torch.cuda.Stream()):
        # A launch on any other stream would overtake the copy and read NaN.
        torch.cuda._sleep(200_000_000)
        main.copy_(values)
        results = step()
    torch.cuda.synchronize()
    expect(case).check(results)


@over(main_cases())
def test_tensors_on_a_device_that_is_not_current(case, gpu_backend):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with torch.cuda.device(0):
        results = differentiate(case.bind(), case.cast(case.draw(), "cuda:1"))
        assert torch.cuda.current_device() == 0
    assert {result.device.index for result in results.values()} == {1}
    expect(case).check(results)


@over(SHORT_AND_LONG)
def test_cuda_graph(case, gpu_backend):
    inputs = case.inputs(gpu_backend)
    step = on_device_step(case, inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()
    for seed in (1, 2):
        other = replace(case, seed=seed)
        for name, tensor in other.inputs(gpu_backend).items():
            inputs[name].copy_(tensor)
        graph.replay()
        assert_same_bits(results, run(other, gpu_backend))


@over(SHORT_AND_LONG)
def test_nothing_waits_for_the_device(case, gpu_backend):
    step = on_device_step(case, case.inputs(gpu_backend))
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    expect(case).check(results)


@over(case.resized(batch=1) for case in main_cases())
def test_new_lengths_compile_nothing(case, gpu_backend, monkeypatch):
    triton = pytest.importorskip("triton")
    # A kernel may have a form for short and one for long sequences, each aligned or not.
    for length in (32, 33, 4096, 4097):
        run(case.resized(length=length), gpu_backend)
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **event: compiled.append(event["repr"])
    )
    for length in (
        2,
        3,
        7,
        16,
        21,
        48,
        63,
        64,
        96,
        100,
        129,
        255,
        256,
        321,
        512,
        720,
        1000,
        2048,
        5001,
        16384,
    ):
        run(case.resized(length=length), gpu_backend)
    assert not compiled


def check_repeated(case, backend, axis, copies):
    """Lay `copies` of a case end to end along `axis`. The last copy must give the case's own results."""
    size = case.sizes[axis]

    def repeated(name, tensor):
        return tensor.repeat([copies if each == axis else 1 for each in case.axes(name)])

    def last_copy(name, result):
        dim = case.dim(name, axis)
        return result / copies if dim is None else result.narrow(dim, -size, size)

    inputs = {name: repeated(name, tensor) for name, tensor in case.inputs(backend).items()}
    if axis == "length":
        # Keeps each copy apart from the next.
        inputs["seq_idx"] += torch.arange(copies * size, device=backend.device) // size * size
    results = differentiate(
        case.bind(), inputs, lambda name, out: repeated(name, random_gradient(name, last_copy(name, out)))
    )
    expect(case).check({name: last_copy(name, result) for name, result in results.items()})


@over(
    case.resized(batch=1, length=1024).widened(512) for case in main_cases(states=False, precision="bfloat16")
)
def test_dense_tensors_beyond_32_bits(case, gpu_backend):
    """Both in one test, so that parallel workers never hold two such calls at once."""
    if gpu_backend.name == "cuda":  # which hands mixed dtypes to Triton
        case = replace(case, precision="all_bfloat16")
    copies = 2**31 // case.shape(case.main_input).numel() + 2
    needed = 2 * 2 * copies * (case.shape(case.main_input).numel() + case.shape("out").numel())
    if torch.cuda.mem_get_info()[0] < case.op.memory_limit * needed:
        pytest.skip(f"needs {case.op.memory_limit * needed / 2**30:.0f} GiB of free GPU memory")
    try:
        for axis in ("batch", "length") if case.packed else ("batch",):
            check_repeated(case, gpu_backend, axis, copies)
    finally:
        torch.cuda.empty_cache()
