"""What the hardware allows: a copy of as many bytes as a kernel moves, or a model's matrix products alone."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

from bench.timing import Run, medians, waiter
from ssmkernels.ops.linear import product

_aten = torch.ops.aten
_PRODUCTS = (_aten.mm.default, _aten.addmm.default)


def copy_of(moved_bytes: int, device: torch.device) -> Callable[[], Any]:
    """Reads and writes `moved_bytes` in all, between buffers that already exist."""
    source = torch.randn(max(1, moved_bytes // 8), device=device)
    target = source.clone()
    return lambda: target.copy_(source)


class _ProductRecorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.operands: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _PRODUCTS:
            self.operands.append((torch.randn_like(args[-2]), torch.randn_like(args[-1])))
        return func(*args, **(kwargs or {}))


def _product_transposed(left: Tensor, right: Tensor) -> Tensor:
    return product(right.t(), left.t()).t()


def products_of(call: Callable[[], Any], device: torch.device) -> Callable[[], Any]:
    """The matrix products of `call`, each in the fastest way that `torch.mm` or our `product` offers."""
    with _ProductRecorder() as recorder:
        call()
    chosen = []
    for left, right in recorder.operands:
        ways = [
            lambda way=way, pair=(left, right): way(*pair) for way in (torch.mm, product, _product_transposed)
        ]
        times = (
            medians({way: Run(way, waiter(device)) for way in ways}, 3, 0)
            if device.type == "cpu"
            else {ways[0]: 0}
        )
        chosen.append(min(times, key=times.__getitem__))

    def run_all() -> None:
        for multiply in chosen:
            multiply()

    return run_all


def peak_bytes(call: Callable[[], Any], device: torch.device) -> int:
    """The most that torch allocates during `call`, beyond what was there before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        call()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(
        itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    )
