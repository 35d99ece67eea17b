"""The Triton launches of the short convolution."""

from collections.abc import Callable

import torch

from bench.cases.causal_conv1d import CASE
from bench.disassembly import Compiled
from bench.triton_rows import Call, inspector
from ssmkernels.ops.causal_conv1d import fused
from ssmkernels.ops.causal_conv1d.arguments import make_problem
from ssmkernels.ops.causal_conv1d.triton_plan import WARPS


def _convolution(
    shape: tuple[int, ...],
    channel_last: bool,
    dtype: torch.dtype = torch.bfloat16,
    width: int = 4,
    packed: bool = False,
    states: bool = False,
) -> Callable[[], None]:
    """Forward with backward on unfilled tensors. x is half of a projection, as in a Mamba layer."""

    def call() -> None:
        batch, length, channels = shape
        if channel_last:
            x = torch.empty(batch, length, 2 * channels, dtype=dtype).mT[:, :channels]
        else:
            x = torch.empty(batch, 2 * channels, length, dtype=dtype)[:, :channels]
        initial_states = x.new_empty(batch, channels, width - 1) if states else None
        seq_idx = torch.empty(batch, length, dtype=torch.int32) if packed else None
        weight, bias = torch.empty(channels, width), torch.empty(channels)
        problem = make_problem(x.requires_grad_(), weight, bias, initial_states, seq_idx, "silu")
        outputs = fused.convolve(problem, "triton", states)[: 1 + states]
        torch.autograd.grad(outputs, x, [torch.empty_like(output) for output in outputs])

    return call


def _outputs_in_a_turn(launch: Compiled) -> float | None:
    if launch.kernel.name not in ("conv_forward", "conv_backward"):
        return None
    form = launch.arguments["FORM"]
    return form.steps * form.rows * form.block / (32 * WARPS)


_SHAPES = CASE.shapes["cuda"]
CALLS = {
    **{f"{shape} channel-last": Call(_convolution(shape, True)) for shape in _SHAPES},
    # A length of whole vectors, and one that is not.
    **{f"{shape} time-last": Call(_convolution(shape, False)) for shape in _SHAPES[::2]},
    "float32, channel-last": Call(_convolution(_SHAPES[0], True, torch.float32)),
    "packed": Call(_convolution(_SHAPES[0], True, packed=True)),
    "length 1, width 2": Call(_convolution((10272, 1, 256), True, width=2)),
    "every option": Call(_convolution((2, 99, 19), False, torch.float16, 3, True, True), main=False),
    "every option, width 31": Call(
        _convolution((2, 99, 19), True, torch.float16, 31, True, True), main=False
    ),
}

inspect = inspector(CALLS, _outputs_in_a_turn)
