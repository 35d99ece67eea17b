"""The matrix products around the scans, through the faster of torch's two CPU libraries.

torch sends float32 products to MKL, which reaches half of oneDNN's rate on AMD cores. With the scans
fused, those products are most of a layer's time.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ssmkernels.ops.operators import is_traced, is_transformed

# Under this many multiply-adds, oneDNN's set-up costs more than it saves.
_SMALLEST_PRODUCT = 4_000_000
# Under this many elements, joining gradients costs less than launching more products.
_SMALLEST_JOIN = 2_000_000
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`."""
    if not _suits_onednn(x, weight, bias):
        return F.linear(x, weight, bias)
    return _OneDnnLinear.apply(x.contiguous(), weight.contiguous(), bias)


def linear_parts(x: Tensor, weight: Tensor, bias: Tensor | None, sizes: list[int]) -> Sequence[Tensor]:
    """`linear(x, weight, bias).split(sizes, -1)`, by one product for each part where that trains faster.

    The parts' gradients then need no joining. Instead those of `x` are added, and those of `weight` joined.
    """
    outputs, inputs = weight.shape
    if not (
        torch.is_grad_enabled()
        and (x.requires_grad or weight.requires_grad)
        and outputs >= 2 * (len(sizes) - 1) * inputs
        # A compiled graph serves all lengths, and has no launches to save.
        and (
            is_traced(x)
            or (x.numel() >= 2 * inputs * inputs and x.numel() // inputs * outputs >= _SMALLEST_JOIN)
        )
    ):
        return linear(x, weight, bias).split(sizes, -1)
    x = cast_for_products(x)
    biases = [None] * len(sizes) if bias is None else bias.split(sizes)
    return [linear(x, *part) for part in zip(weight.split(sizes), biases, strict=True)]


def cast_for_products(x: Tensor) -> Tensor:
    """`x` as autocast would give it to a product, so that several products cast it only once."""
    if x.is_meta or x.dtype == torch.float64 or not torch.is_autocast_enabled(x.device.type):
        return x
    return x.to(torch.get_autocast_dtype(x.device.type))


def _suits_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return (
        _HAS_ONEDNN
        and x.is_cpu
        and not is_traced(x)
        and x.dtype == weight.dtype == torch.float32
        and x.shape[-1:] == weight.shape[1:]
        and x.numel() * len(weight) >= _SMALLEST_PRODUCT
        and (bias is None or (bias.shape, bias.dtype) == (weight.shape[:1], torch.float32))
        and bool(torch.backends.mkldnn.enabled)
        and not torch.is_autocast_enabled("cpu")
        and not is_transformed()
    )


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """left @ right + bias through oneDNN, with no gradient."""
    # Gaps between a weight's rows would select oneDNN's reference loop, which is hundreds of times slower.
    weight = right.t() if right.is_contiguous() else right.t().contiguous()
    return torch.ops.mkldnn._linear_pointwise(
        left, weight, None if bias is None else bias.contiguous(), "none", [], ""
    )


def _weight_gradient(multiply: Callable[[Tensor, Tensor], Tensor], d_rows: Tensor, rows: Tensor) -> Tensor:
    """d_rowsᵀ @ rows. oneDNN copies a transposed left operand, so the narrower of the two goes there."""
    (count, outputs), inputs = d_rows.shape, rows.shape[1]
    if multiply is product and _suits_convolution(count, outputs, inputs):
        return _filter_gradient(d_rows, rows)
    # Turning the result back runs on one thread, at about four times the cost for each element.
    if count * (outputs - inputs) <= 4 * outputs * inputs:
        return multiply(d_rows.t(), rows)
    return multiply(rows.t(), d_rows).t()


def _suits_convolution(count: int, outputs: int, inputs: int) -> bool:
    # With one thread, torch keeps 1 × 1 convolutions from oneDNN.
    return count >= 1024 and min(outputs, inputs) >= 128 and torch.get_num_threads() > 1


def _filter_gradient(d_rows: Tensor, rows: Tensor) -> Tensor:
    """d_rowsᵀ @ rows as a 1 × 1 convolution's gradient, which transposes nothing and takes a fifth less."""
    d_image, image = (matrix.contiguous()[None, None].permute(0, 3, 1, 2) for matrix in (d_rows, rows))
    filters = rows.new_empty(d_rows.shape[1], rows.shape[1], 1, 1)
    return torch.ops.aten.convolution_backward(
        d_image, image, filters, None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1, [False, True, False]
    )[1].flatten(1)


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        # oneDNN returns a view, which autograd would not let the caller change in place.
        return product(x, weight.t(), bias).detach()

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        multiply = torch.matmul if torch.is_grad_enabled() else product
        rows, d_rows = x.reshape(-1, x.shape[-1]), d_out.reshape(-1, d_out.shape[-1])
        return (
            multiply(d_out, weight) if needs_x else None,
            _weight_gradient(multiply, d_rows, rows) if needs_weight else None,
            d_rows.sum(0) if needs_bias else None,
        )
