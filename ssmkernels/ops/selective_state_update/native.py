"""The C++ back end of `selective_state_update`: packs the struct of csrc/cpu/state_update.h."""

from typing import Any

import torch
from torch import Tensor

from ssmkernels.backends.cpu import DTYPE_CODES, call
from ssmkernels.ops.operators import dense
from ssmkernels.ops.selective_state_update.problem import Problem, describe


def update(problem: Problem, out: Tensor) -> None:
    sizes, strides = describe(problem)
    indices = problem.state_batch_indices
    if indices is not None:
        indices = dense(indices, torch.int64)
    fields = [*sizes, problem.softplus, 0 if indices is None else indices.data_ptr(), out.data_ptr()]
    tensor: Any
    for tensor, its_strides in zip(problem, strides, strict=False):
        fields += (0, 0) if tensor is None else (tensor.data_ptr(), DTYPE_CODES[tensor.dtype])
        fields += its_strides
    call("selective_state_update", *fields)
