"""Inner products among a few long vectors."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def gram(vectors: Sequence[Tensor]) -> Tensor:
    """The (batch, k, k) inner products of k tensors of shape (batch, size)."""
    return _Gram.apply(*vectors)


class _Gram(torch.autograd.Function):
    """Autograd would allocate and then add a full-size gradient for each side of each product."""

    @staticmethod
    def forward(ctx: Any, *vectors: Tensor) -> Tensor:
        ctx.save_for_backward(*vectors)
        count = len(vectors)
        products = {
            (i, i): torch.linalg.vector_norm(vector, dim=1).square() for i, vector in enumerate(vectors)
        }
        for i, j in itertools.combinations(range(count), 2):
            products[i, j] = products[j, i] = (vectors[i] * vectors[j]).sum(1)
        entries = [products[i, j] for i in range(count) for j in range(count)]
        return torch.stack(entries, dim=1).unflatten(1, (count, count))

    @staticmethod
    def backward(ctx: Any, d_products: Tensor) -> tuple[Tensor, ...]:
        first, *others = ctx.saved_tensors
        gradients = []
        for weights in (d_products + d_products.mT).unbind(1):
            gradient = first * weights[:, :1]
            for j, vector in enumerate(others, start=1):
                gradient.addcmul_(vector, weights[:, j : j + 1])
            gradients.append(gradient)
        return tuple(gradients)
