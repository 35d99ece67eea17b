"""The C++ back end of `causal_conv1d_update`: packs the struct of csrc/cpu/conv_update.h."""

import torch
from torch import Tensor

from ssmkernels.backends.cpu import DTYPE_CODES, addresses, call
from ssmkernels.ops.causal_conv1d_update.problem import Problem, count_tokens, three_strides
from ssmkernels.ops.operators import dense


def update(problem: Problem, out: Tensor) -> None:
    state, x, weight, bias, counts, indices, silu = problem
    integers = [None if tensor is None else dense(tensor, torch.int64) for tensor in (counts, indices)]
    width = weight.shape[1]
    call(
        "causal_conv1d_update",
        *(*state.shape, x.shape[0], count_tokens(x), width, silu, *addresses(integers)),
        *(state.data_ptr(), DTYPE_CODES[state.dtype], *state.stride()),
        *(x.data_ptr(), DTYPE_CODES[x.dtype], *three_strides(x)),
        *(out.data_ptr(), DTYPE_CODES[x.dtype], *three_strides(out)),
        *(weight.data_ptr(), DTYPE_CODES[weight.dtype], width, 1),
        *((0, 0, 0) if bias is None else (bias.data_ptr(), DTYPE_CODES[bias.dtype], 1)),
    )
