"""The Triton launches of the two decoding ops and of a Mamba layer's token."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bench.triton_rows import Call, inspector
from ssmkernels.nn import Mamba
from ssmkernels.nn.mamba_step import fused_problem
from ssmkernels.ops.causal_conv1d_update import problem as conv_problem
from ssmkernels.ops.causal_conv1d_update import triton as conv_kernels
from ssmkernels.ops.mamba_token import triton as token_kernels
from ssmkernels.ops.selective_state_update import problem as state_problem
from ssmkernels.ops.selective_state_update import triton as state_kernels


def _half(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16)


def _integers(batch: int, wanted: bool) -> Tensor | None:
    return torch.empty(batch, dtype=torch.int32) if wanted else None


def _state_update(batch: int, channels: tuple[int, ...], size: int, pool: bool = False) -> Callable[[], None]:
    def call() -> None:
        x, B, D = _half(batch, *channels), _half(batch, size), torch.empty(channels)
        A = torch.empty(*channels, size) if len(channels) == 1 else D[..., None].expand(-1, -1, size)
        tensors = (_half(*x.shape, size), x, x, A, B, B, D, x, D, _integers(batch, pool))
        state_kernels.prepare(state_problem.Problem(*tensors, True), x)(*tensors, x)

    return call


def _conv_update(x_shape: tuple[int, ...], kept: int, width: int, ring: bool = False) -> Callable[[], None]:
    def call() -> None:
        (batch, channels), x = x_shape[:2], _half(*x_shape)
        integers = _integers(batch, ring)
        tensors = (
            _half(batch, channels, kept),
            x,
            _half(channels, width),
            _half(channels),
            integers,
            integers,
        )
        conv_kernels.prepare(conv_problem.Problem(*tensors, True), x)(*tensors, x)

    return call


def _token(features: int, dtype: torch.dtype, **options: Any) -> Callable[[], None]:
    def call() -> None:
        layer = Mamba(features, device="meta", dtype=dtype, **options).to_empty(device="cpu")
        token = torch.empty(1, 1, features, dtype=dtype)
        problem = fused_problem(layer, token, *layer.allocate_inference_cache(1, 1))
        assert problem is not None
        token_kernels.prepare(problem, token)(*problem, token)

    return call


CALLS = {
    **{f"state, batch {batch}": Call(_state_update(batch, (1536,), 16)) for batch in (1, 16, 256)},
    "state, Mamba-2 in a pool": Call(_state_update(16, (24, 64), 128, pool=True)),
    "state, odd sizes": Call(_state_update(3, (37,), 300), main=False),
    **{f"convolution, batch {batch}": Call(_conv_update((batch, 1536), 4, 4)) for batch in (1, 16, 256)},
    "convolution, rings in a pool": Call(_conv_update((3, 37, 5), 40, 31, ring=True), main=False),
    "convolution, no state": Call(_conv_update((3, 37), 0, 1, ring=True), main=False),
    "token, 768": Call(_token(768, torch.bfloat16)),
    "token, 2048": Call(_token(2048, torch.bfloat16)),
    "token, odd sizes": Call(_token(19, torch.float32, d_state=3, d_conv=1), main=False),
}

inspect = inspector(CALLS, lambda launch: None)
