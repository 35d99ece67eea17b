"""Watching what a call does: the operators that it dispatches and the memory that it takes."""

import itertools

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class OperatorLog(TorchDispatchMode):
    """Collects (operator, arguments, result) for each of this package's operators that runs inside it."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        result = operator(*arguments, **(keywords or {}))
        if operator.namespace == "ssmkernels":
            self.calls.append((operator, arguments, result))
        return result


def peak_bytes(work, device):
    """The most memory that `work()` holds at once, of what torch allocates while it runs."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())))


def total_bytes(tensors):
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)


def bytes_kept(work):
    """The memory on the CPU that the result of `work()` keeps alive, its graph included."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        _result = work()
    return sum(event.nbytes() for event in profile.kineto_results.events() if event.name() == "[memory]")
