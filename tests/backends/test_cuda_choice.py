"""When the CUDA library serves a card, and what is said when it cannot."""

import functools
from types import SimpleNamespace

import pytest
import torch

from ssmkernels import backends
from ssmkernels.backends import cuda, triton

CARD = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def _a_card_that_the_library_serves(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 6))
    monkeypatch.setattr(triton, "obstacle", lambda device: None)
    monkeypatch.setattr(cuda, "obstacle", cuda.obstacle.__wrapped__)
    monkeypatch.setattr(cuda, "library_path", lambda: tmp_path / "libcuda_kernels.so")
    monkeypatch.setattr(cuda, "_library", functools.cache(cuda._library.__wrapped__))
    monkeypatch.setattr(cuda, "_current_device", lambda: 0)
    monkeypatch.setattr(cuda, "_current_stream", lambda index: 0)


def probe_answers(monkeypatch, error):
    monkeypatch.setattr(cuda, "_library", lambda: None)
    monkeypatch.setattr(cuda, "_function", lambda *_: lambda fields: error)


def choice(op="selective_scan_fn"):
    return backends.fastest(op, CARD, torch.bfloat16)


def reason():
    return backends.obstacle("selective_scan_fn", "cuda", CARD, torch.bfloat16)


def test_cuda_comes_first_for_the_ops_that_it_has(monkeypatch):
    probe_answers(monkeypatch, None)
    assert choice() == ("cuda", None)
    assert choice("s5_scan") == ("triton", None)


def test_forcing_cuda_leaves_the_other_ops_to_triton(monkeypatch):
    probe_answers(monkeypatch, None)
    tensor = SimpleNamespace(device=CARD, dtype=torch.bfloat16)
    with backends.backend("cuda"):
        assert backends.choose("selective_scan_fn", tensor) == "cuda"
        assert backends.choose("causal_conv1d_fn", tensor) == "triton"
        monkeypatch.setattr(cuda, "library_path", lambda: None)
        with pytest.raises(RuntimeError, match=r"the cuda back end cannot run selective_scan_fn .*nvcc"):
            backends.choose("selective_scan_fn", tensor)


def test_an_amd_card_never_reaches_the_library(monkeypatch):
    """torch calls it "cuda" too, and the library would hand its pointers to any NVIDIA card beside it."""
    probe_answers(monkeypatch, None)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert choice() == ("triton", None)
    assert "NVIDIA" in reason()


def test_an_install_without_nvcc_uses_triton_in_silence(monkeypatch):
    monkeypatch.setattr(cuda, "library_path", lambda: None)
    assert choice() == ("triton", None)
    assert "without nvcc" in reason()


def test_a_card_that_the_library_has_no_code_for_uses_triton(monkeypatch):
    probe_answers(monkeypatch, b"no kernel image is available")
    assert choice() == ("triton", None)
    assert "no kernel image" in reason() and "TORCH_CUDA_ARCH_LIST=8.6" in reason()


def test_a_damaged_library_leaves_the_card_to_triton():
    cuda.library_path().write_text("not a library")
    assert choice() == ("triton", None)
    assert "does not load" in reason()


def test_with_neither_kernel_the_reference_serves_and_warns(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    monkeypatch.setattr(triton, "obstacle", lambda device: "the card is too old")
    name, warning = choice()
    assert name == "reference" and "too old" in warning
    assert "capability 8.0" in reason()


def test_a_launch_takes_the_stream_of_the_tensors_device(monkeypatch):
    current, seen = [0], []

    class Guard:
        def __init__(self, device):
            self.index = device.index

        def __enter__(self):
            current.append(self.index)

        def __exit__(self, *_):
            current.pop()

    monkeypatch.setattr(torch.cuda, "device", Guard)
    monkeypatch.setattr(cuda, "_current_device", lambda: current[-1])
    monkeypatch.setattr(cuda, "_current_stream", lambda index: 100 + index)
    monkeypatch.setattr(cuda, "_library", lambda: None)
    monkeypatch.setattr(cuda, "_function", lambda *_: seen.append)
    cuda.launch("kernel", torch.device("cuda", 3), 7)
    assert seen == [cuda.pack(3, 103, 7)] and current == [0]
