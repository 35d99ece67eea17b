"""Which back end serves a call, forcing one, and the warning on falling back."""

import functools
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import ssmkernels
from ssmkernels import backends
from ssmkernels.backends import cpu, triton
from tests.contract.backends import CPU
from tests.contract.observers import OperatorLog

CUDA = torch.device("cuda", 0)
needs_cpu_kernels = pytest.mark.skipif(CPU.absence is not None, reason=str(CPU.absence))


@pytest.fixture(autouse=True)
def _nothing_chosen_yet(monkeypatch):
    monkeypatch.setattr(backends, "_automatic", {})
    monkeypatch.setattr(backends, "_complaints", set())
    monkeypatch.setattr(triton, "obstacle", triton.obstacle.__wrapped__)


@pytest.fixture
def _no_cpu_library(monkeypatch):
    monkeypatch.setattr(cpu, "library_path", lambda: None)


def chosen(**placement):
    return backends.choose("s5_scan", torch.empty(0, **placement))


def scan(dtype=torch.float32):
    return ssmkernels.s5_scan(torch.ones(1, 3, 4, 2, dtype=dtype), torch.zeros(4, 2), torch.ones(4))


@needs_cpu_kernels
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", backends.KERNEL_DTYPES, ids=str)
def test_cpu_tensors_take_the_cpu_kernel(dtype):
    assert chosen(dtype=dtype) == "cpu"


@pytest.mark.filterwarnings("error")
def test_gpu_tensors_take_the_triton_kernel():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    assert chosen(device="cuda") == "triton"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("placement", [{"dtype": torch.float64}, {"device": "meta"}], ids=str)
def test_the_reference_serves_float64_and_other_devices_in_silence(placement):
    assert chosen(**placement) == "reference"


def test_the_forced_back_end_is_the_one_that_runs(backend):
    with OperatorLog() as log, torch.device(backend.device):
        scan()
    assert [backend.name in arguments[6:] for _, arguments, _ in log.calls] == [True] * backend.fused


@needs_cpu_kernels
def test_forcing_nests_and_ends_even_on_an_error():
    with pytest.raises(KeyError), ssmkernels.backend("reference"):
        with ssmkernels.backend("cpu"):
            assert chosen() == "cpu"
        assert chosen() == "reference"
        raise KeyError
    assert chosen() == "cpu"


def test_forcing_reaches_other_threads():
    with ssmkernels.backend("reference"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(chosen).result() == "reference"


@needs_cpu_kernels
@pytest.mark.usefixtures("fresh_compiler")
def test_forcing_reaches_a_function_that_is_already_compiled():
    graphs = []

    def record(graph, _):
        graphs.append(graph.code)
        return graph

    compiled = torch.compile(scan, backend=record, fullgraph=True)
    compiled()
    with ssmkernels.backend("reference"):
        compiled()
    assert ["s5_scan_forward" in code for code in graphs] == [True, False]


def test_an_unknown_name_is_refused():
    with (
        pytest.raises(ValueError, match=r"name is 'gpu'; expected one of .*'reference'"),
        ssmkernels.backend("gpu"),
    ):
        scan()


@pytest.mark.parametrize(
    ("name", "dtype", "reason"),
    [
        ("cpu", torch.float64, "does not take torch.float64"),
        ("triton", torch.float32, "CUDA tensors only"),
    ],
)
def test_a_forced_back_end_that_cannot_serve_raises(name, dtype, reason, monkeypatch):
    monkeypatch.setattr(triton, "interpreted", lambda: False)
    with ssmkernels.backend(name), pytest.raises(RuntimeError, match=f"the {name} back end .*{reason}"):
        scan(dtype)


@pytest.mark.usefixtures("_no_cpu_library")
def test_falling_back_warns_once_with_the_cause_and_the_cure():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        outs = [scan(dtype) for dtype in (torch.float32, torch.float32, torch.bfloat16)]
    assert all(out[0, :, 0, 0].tolist() == [1, 2, 3] for out in outs)
    (warning,) = caught
    assert all(
        words in str(warning.message)
        for words in ("s5_scan", "without a supported C++ compiler", "reinstall")
    )
    assert warning.filename == __file__


@pytest.mark.usefixtures("_no_cpu_library")
@pytest.mark.filterwarnings("error")
def test_forcing_never_falls_back_and_never_warns():
    with ssmkernels.backend("reference"):
        scan()
    with ssmkernels.backend("cpu"), pytest.raises(RuntimeError, match=r"without a supported C\+\+ compiler"):
        scan()


def test_a_library_that_does_not_load_is_named_as_the_cause(tmp_path, monkeypatch):
    damaged = tmp_path / "libcpu_baseline.so"
    damaged.write_text("not a library")
    monkeypatch.setattr(cpu, "library_path", lambda: damaged)
    monkeypatch.setattr(cpu, "_library", functools.cache(cpu._library.__wrapped__))
    with pytest.warns(UserWarning, match=r"does not load .*libcpu_baseline.*reinstall"):
        assert chosen() == "reference"


def test_a_failed_kernel_raises_and_nothing_retries(cpu_backend, monkeypatch):
    monkeypatch.setattr(cpu, "_kernel", lambda name: lambda fields: 1)
    with pytest.raises(MemoryError, match="s5_scan_forward"):
        scan()


def test_an_old_card_is_named_as_the_cause(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    assert "compute capability 8.0" in backends.obstacle("s5_scan", "triton", CUDA, torch.float32)


def test_a_missing_compiler_package_is_named_with_its_cure(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setitem(sys.modules, "triton", None)
    assert "pip install triton" in backends.obstacle("s5_scan", "triton", CUDA, torch.float32)
