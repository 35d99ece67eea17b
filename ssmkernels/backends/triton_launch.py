"""Launching a Triton kernel again without repeating the work of its first launch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ssmkernels.backends.triton import interpreted


class Launch:
    """A kernel with its grid and all its arguments fixed, but for the tensors that lead its signature.

    Triton's own call inspects every argument each time, which takes longer than a short scan runs. Keep one
    `Launch` for each device and set of dtypes. The first tensor must be present.
    """

    def __init__(self, kernel: Any, programs: int, *constants: Any, **options: Any) -> None:
        self._kernel, self._grid, self._constants, self._options = (
            kernel,
            (programs, 1, 1),
            constants,
            options,
        )
        self._compiled: dict[tuple[bool | None, ...], Callable[..., None]] = {}

    def __call__(self, *tensors: Tensor | None) -> None:
        if not self._grid[0]:
            return
        assert tensors[0] is not None
        device = tensors[0].get_device()
        if device < 0 or interpreted():
            self._launch_through_triton(tensors)
        elif device != torch._C._cuda_getDevice():
            with torch.cuda.device(device):
                self(*tensors)
        else:
            pointers = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
            # Triton compiles for which tensors are present and which are aligned to 16 bytes.
            variant = tuple([None if pointer is None else not pointer & 15 for pointer in pointers])
            if run := self._compiled.get(variant):
                run(*pointers, *self._constants, stream=torch._C._cuda_getCurrentRawStream(device))
            else:
                self._compiled[variant] = self._launch_through_triton(tensors)[self._grid]

    def _launch_through_triton(self, tensors: Sequence[Tensor | None]) -> Any:
        real = [torch.view_as_real(t) if t is not None and t.is_complex() else t for t in tensors]
        # The kernels count on fused multiply-adds, which Triton 3.10 no longer forms by default.
        return self._kernel[self._grid](*real, *self._constants, enable_fp_fusion=True, **self._options)
