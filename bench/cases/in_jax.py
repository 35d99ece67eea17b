"""Running a peer that is written in JAX."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from bench.contest import Contender


def differentiated_in_jax(
    function: Callable[..., Any], inputs: Sequence[Any], d_out: Any, restore: Callable[..., Sequence[Tensor]]
) -> Contender:
    """A contender that calls the jitted `function(*inputs)` on dense copies of the tensors in `inputs`.

    `restore(out, *gradients)` takes the results, as tensors, to the layout that all contenders share.
    """
    import jax

    def to_jax(tensor: Tensor) -> Any:
        return jax.numpy.from_dlpack(tensor.clone(memory_format=torch.contiguous_format))

    def with_gradients(d_out: Any, *arguments: Any) -> Any:
        out, pull_back = jax.vjp(function, *arguments)
        return out, *pull_back(d_out)

    arguments, d_out = jax.tree.map(to_jax, (inputs, d_out))
    forward = functools.partial(jax.jit(function), *arguments)
    train = functools.partial(jax.jit(with_gradients), d_out, *arguments)

    def results() -> Sequence[Tensor]:
        out, (_, *gradients) = jax.tree.map(torch.from_dlpack, jax.block_until_ready((forward(), train())))
        return restore(out, *gradients)

    return Contender(forward, train, results, wait=jax.block_until_ready)
