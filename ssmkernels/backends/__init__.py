"""Choosing the back end that serves a call, and saying why the others do not."""

import contextlib
import warnings
from collections.abc import Iterator

import torch

from ssmkernels.backends import cpu, cuda, triton

# Fastest first.
BACKENDS = ("cuda", "triton", "cpu", "reference")
FUSED_BACKENDS_OF = {
    "causal_conv1d_fn": ("triton", "cpu"),
    "causal_conv1d_update": ("triton", "cpu"),
    "fft_conv": ("cuda", "triton", "cpu"),
    "s4d_conv": ("triton", "cpu"),
    "s4d_kernel": ("triton", "cpu"),
    "s5_scan": ("triton", "cpu"),
    "selective_scan_fn": ("cuda", "triton", "cpu"),
    "selective_state_update": ("triton", "cpu"),
    "Mamba.step": ("triton", "cpu"),
}
KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

# Process-wide, like torch's own back-end switches: activation checkpointing reruns a GPU forward pass on
# autograd's thread, where a thread-local choice would be lost.
_forced: str | None = None
_automatic: dict[tuple[str, torch.device, torch.dtype], str] = {}
_complaints: set[str] = set()


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """Run every op on the back end `name`, in all threads. A call that it cannot serve raises.

    `name` is "reference", "cpu", "triton" or "cuda". Under "cuda", an op with no CUDA kernel runs on Triton.
    """
    global _forced
    if name not in BACKENDS:
        raise ValueError(f"name is {name!r}; expected one of {', '.join(map(repr, BACKENDS))}")
    previous, _forced = _forced, name
    try:
        yield
    finally:
        _forced = previous


def obstacle(op: str, name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the back end `name` cannot run `op` on such tensors, or None if it can."""
    if name == "reference":
        return None
    if name not in FUSED_BACKENDS_OF[op]:
        return f"{op} has no {name} kernel"
    if dtype not in KERNEL_DTYPES:
        return f"it does not take {dtype}"
    return {"cpu": cpu, "cuda": cuda, "triton": triton}[name].obstacle(device)


def require(op: str, name: str, device: torch.device, dtype: torch.dtype) -> None:
    if reason := obstacle(op, name, device, dtype):
        raise RuntimeError(f"the {name} back end cannot run {op} on {device}: {reason}")


def choose(op: str, tensor: torch.Tensor) -> str:
    """The back end for a call of `op` whose main input is `tensor`."""
    return _choose(op, tensor.device, tensor.dtype, _forced)


def _choose(op: str, device: torch.device, dtype: torch.dtype, forced: str | None) -> str:
    if forced is not None:
        if forced == "cuda" and forced not in FUSED_BACKENDS_OF[op]:
            forced = "triton"
        require(op, forced, device, dtype)
        return forced
    key = (op, device, dtype)
    if key not in _automatic:
        _automatic[key], complaint = fastest(op, device, dtype)
        if complaint and complaint not in _complaints:
            _complaints.add(complaint)
            warnings.warn(complaint, stacklevel=4)
    return _automatic[key]


# What torch.compiler.assume_constant_result does. Calling it would import Dynamo, and with that Triton.
_choose._dynamo_marked_constant = True  # type: ignore[attr-defined]


def fastest(op: str, device: torch.device, dtype: torch.dtype) -> tuple[str, str | None]:
    """The back end that serves such tensors by default, and a warning if a faster one should have."""
    fused = {"cpu": "cpu", "cuda": "triton"}.get(device.type)
    if fused is None or dtype not in KERNEL_DTYPES:
        return "reference", None
    if device.type == "cuda" and not obstacle(op, "cuda", device, dtype):
        return "cuda", None
    if reason := obstacle(op, fused, device, dtype):
        return "reference", f"{op} is running on its slow reference, not the {fused} kernel: {reason}"
    return fused, None
