import pytest
import torch


@pytest.fixture(autouse=True)
def _poison_fresh_memory():
    """In deterministic mode torch.empty is full of NaN, so an element that a kernel forgets shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
