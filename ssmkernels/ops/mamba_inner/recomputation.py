"""Keeping the recipe of a tensor for the backward pass in place of the tensor.

torch.utils.checkpoint would rerun the scan as well, since the scan is what saves these tensors.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ssmkernels.ops.operators import is_traced, is_transformed


class Recomputation:
    """Results of `run` that autograd saves inside `dropping_results` are computed again for backward."""

    def __init__(self, example: Tensor, enabled: bool) -> None:
        self._recipes: dict[int, _Recipe] = {}
        # A compiler chooses for itself what to keep. Activation checkpointing and offloading work by the same
        # hooks as this class, and an inner pair of hooks would hide tensors from them.
        self._enabled = (
            enabled
            and torch.is_grad_enabled()
            and not (is_traced(example) or is_transformed())
            and torch._C._autograd._saved_tensors_hooks_get_disabled_error_message() is None
            and torch._C._autograd._top_saved_tensors_default_hooks(True) is None
        )

    def run(self, function: Callable[[Tensor], Tensor], argument: Tensor) -> Tensor:
        """`function(argument)`, which must repeat. The caller keeps the result for as long as this object."""
        result = function(argument)
        if self._enabled:
            self._recipes[_storage_of(result)] = _Recipe(function, argument, result)
        return result

    def dropping_results(self) -> contextlib.AbstractContextManager[Any]:
        if not self._enabled:
            return contextlib.nullcontext()
        return torch.autograd.graph.saved_tensors_hooks(self._pack, _unpack)

    def _pack(self, tensor: Tensor) -> Callable[[], Tensor]:
        if recipe := self._recipes.get(_storage_of(tensor)):
            return functools.partial(recipe.view, tensor.shape, tensor.stride(), tensor.storage_offset())
        return functools.partial(_unchanged, tensor.detach(), tensor._version)


class _Recipe:
    def __init__(self, function: Callable[[Tensor], Tensor], argument: Tensor, result: Tensor) -> None:
        self._function, self._argument, self._strides = function, argument.detach(), result.stride()
        device = result.device.type
        self._autocast = (device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))

    @functools.cached_property
    def _result(self) -> Tensor:
        with torch.no_grad(), torch.autocast(*self._autocast):
            result = self._function(self._argument)
        if result.stride() != self._strides:
            return result.new_empty_strided(result.shape, self._strides).copy_(result)
        return result

    def view(self, shape: torch.Size, strides: tuple[int, ...], offset: Any) -> Tensor:
        return self._result.as_strided(shape, strides, offset)


def _storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _unpack(packed: Callable[[], Tensor]) -> Tensor:
    return packed()


def _unchanged(tensor: Tensor, version: int) -> Tensor:
    """Autograd's own check, which it skips for tensors that pass through hooks."""
    if tensor._version != version:
        raise RuntimeError(
            f"a tensor of shape {tuple(tensor.shape)} that is needed for gradient computation has been "
            "modified by an inplace operation"
        )
    return tensor
