"""Whether Triton can serve a device. Triton itself is imported only when that is asked about a GPU."""

import functools
import os

import torch


@functools.cache
def obstacle(device: torch.device) -> str | None:
    """Why this back end cannot serve `device`, or None if it can."""
    if device.type != "cuda" and not (device.type == "cpu" and interpreted()):
        return "it takes CUDA tensors only"
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        return "it needs a card of compute capability 8.0 or later"
    try:
        import triton  # noqa: F401
    except ImportError as error:
        return f"Triton does not import ({error}); run `pip install triton`"
    return None


def interpreted() -> bool:
    """Whether Triton runs kernels in its NumPy interpreter, as the tests have it do without a GPU."""
    return os.environ.get("TRITON_INTERPRET") == "1"
