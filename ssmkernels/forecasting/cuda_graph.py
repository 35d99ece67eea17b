"""Replaying a training step as one CUDA graph. Small models are bound by launches on a GPU."""

from collections.abc import Callable

import torch
from torch import Tensor

from ssmkernels.forecasting.windows import Batch

# Kernels compile, and libraries and the optimiser allocate their state, on first use. None of that may
# happen during a capture.
_EAGER_CALLS = 3


class GraphedStep:
    """Calls `step` on batches, through a graph for those that have the first batch's shapes.

    The warm-up calls are ordinary steps on the caller's batches, and capturing runs nothing, so every
    batch is applied exactly once.
    """

    def __init__(self, step: Callable[[Batch], Tensor], device: torch.device) -> None:
        self._step = step
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._eager_calls = 0
        self._inputs: Batch | None = None
        self._captured: tuple[torch.cuda.CUDAGraph, Tensor] | None = None

    def __call__(self, batch: Batch) -> Tensor:
        if self._inputs is None:
            self._inputs = Batch(*(tensor.clone() for tensor in batch))
        if any(tensor.shape != fixed.shape for tensor, fixed in zip(batch, self._inputs, strict=True)):
            return self._step(batch)
        for tensor, fixed in zip(batch, self._inputs, strict=True):
            fixed.copy_(tensor)
        with torch.cuda.device(self._device):
            if self._eager_calls < _EAGER_CALLS:
                self._eager_calls += 1
                return self._warm_up(self._inputs)
            if self._captured is None:
                self._captured = self._capture(self._inputs)
            graph, loss = self._captured
            graph.replay()
            return loss.clone()  # The next replay overwrites `loss`.

    def _warm_up(self, inputs: Batch) -> Tensor:
        """A step on the stream of the capture, since cuBLAS keeps a workspace for each stream."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            loss = self._step(inputs)
        torch.cuda.current_stream().wait_stream(self._stream)
        return loss

    def _capture(self, inputs: Batch) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self._stream):
            loss = self._step(inputs)
        return graph, loss
