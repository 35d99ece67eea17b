"""What the tests of the CUDA kernels share."""

import pytest
import torch

from tests.contract.backends import CUDA


@pytest.fixture
def on_cuda():
    torch.use_deterministic_algorithms(True, warn_only=True)  # which fills fresh memory with NaN
    try:
        with CUDA.forced():
            yield
    finally:
        torch.use_deterministic_algorithms(False)
