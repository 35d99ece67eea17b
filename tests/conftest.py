"""What every test shares: Triton's interpreter where there is no GPU, seeds, and the back-end fixtures."""

import importlib.util
import os
import re

import pytest
import torch

pytest.register_assert_rewrite("tests.contract.tolerance")

if not torch.cuda.is_available() and importlib.util.find_spec("triton"):
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import.
    from tests.backends import triton_interpreter

    triton_interpreter.install()

if workers := int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0)):
    # OpenMP threads spin while they wait, so more of them than cores slows every worker down.
    torch.set_num_threads(max(1, torch.get_num_threads() // workers))

import bench.upstream  # noqa: E402
from tests.contract.backends import BACKENDS, CPU, CUDA, REFERENCE  # noqa: E402


def pytest_collection_modifyitems(items):
    """For all but two ops the CUDA back end is Triton, so tests without those two leave it out."""
    # Without a GPU, a Mamba layer's convolution runs in Triton's slow interpreter.
    layers = "mamba.*test_every_back_end" if CUDA.emulated else "mamba"

    def is_wanted(item):
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
        has_cuda_kernels = re.search(f"selective_scan|fft_conv|{layers}", item.nodeid)
        return has_cuda_kernels or all(value is not CUDA for value in parameters)

    items[:] = filter(is_wanted, items)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=BACKENDS, ids=str)
def backend(request):
    """Each back end in turn, forced for the whole test."""
    with request.param.forced():
        yield request.param


@pytest.fixture(params=[entry for entry in BACKENDS if entry.fused], ids=str)
def fused_backend(request):
    """Each back end but the reference."""
    with request.param.forced():
        yield request.param


@pytest.fixture(params=[entry for entry in BACKENDS if entry.for_gpu], ids=str)
def gpu_backend(request):
    """Each GPU back end, on real hardware only."""
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    with request.param.forced():
        yield request.param


@pytest.fixture
def cpu_backend():
    with CPU.forced():
        yield CPU


@pytest.fixture
def reference_backend():
    with REFERENCE.forced():
        yield REFERENCE


@pytest.fixture(scope="session")
def upstream():
    """Gives upstream's references or kernels for a device, and skips the test if they are missing."""

    def load(device="cpu"):
        try:
            return bench.upstream.load(device)
        except ImportError as error:
            pytest.skip(str(error))

    return load


@pytest.fixture
def fresh_compiler():
    """torch.compile remembers each function's graphs, and gives up on one after a few."""
    torch.compiler.reset()
