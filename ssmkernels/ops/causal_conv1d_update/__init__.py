"""The short causal convolution of new tokens, for decoding."""

from torch import Tensor

from ssmkernels import backends
from ssmkernels.ops.causal_conv1d.arguments import is_silu
from ssmkernels.ops.causal_conv1d_update import reference
from ssmkernels.ops.causal_conv1d_update.problem import Problem, allocate, check
from ssmkernels.ops.in_place import InPlaceOp, deciding_tensor

_OP = InPlaceOp("causal_conv1d_update", Problem, check, allocate)


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """Convolve new tokens with the samples before them, and add them to `conv_state` in place.

    There is no backward pass: one that reaches the result raises. Each tensor has its own dtype and strides.

    Args:
        x: (batch, channels) or (batch, channels, length).
        conv_state: (batch, channels, kept) with kept ≥ width - 1, or (slots, channels, kept) with
            `conv_state_indices`. It holds the last samples, oldest first.
        weight: (channels, width).
        bias: (channels,).
        activation: None, or "silu" or its other name "swish".
        cache_seqlens: integers (batch,), which make the state a ring: token t goes to place
            (cache_seqlens + t) mod kept. The caller advances them.
        conv_state_indices: integers (batch,), each row's own slot of `conv_state`. A negative one gives a row
            of zeros and changes no slot.

    Returns:
        out, with the shape and dtype of `x`.
    """
    problem = Problem(conv_state, x, weight, bias, cache_seqlens, conv_state_indices, is_silu(activation))
    kernels = _OP.check(problem)
    backend = backends.choose("causal_conv1d_update", deciding_tensor(conv_state, x))
    return reference.update(problem) if backend == "reference" else _OP.run(problem, backend, kernels)
