"""The C++ back end of the short convolution: packs the structs of csrc/cpu/conv_*."""

from torch import Tensor

from ssmkernels.backends.cpu import DTYPE_CODES, call
from ssmkernels.ops.causal_conv1d.problem import Gradients, Problem
from ssmkernels.ops.fused import Outputs


def forward(problem: Problem, outputs: Outputs) -> None:
    _call("causal_conv1d_forward", problem, *_sequences(outputs.out), *_sequences(outputs.last_state))


def backward(
    problem: Problem, checkpoints: Tensor, d_out: Tensor, d_final_states: Tensor | None, gradients: Gradients
) -> None:
    _call(
        "causal_conv1d_backward",
        problem,
        *_sequences(d_out),
        *_sequences(d_final_states),
        *_sequences(gradients.x),
        *_sequences(gradients.initial_states),
        *_filter(gradients.weight, gradients.bias),
    )


def _call(kernel: str, problem: Problem, *fields: int) -> None:
    x, weight, bias, initial_states, seq_idx, silu = problem
    ids = None if seq_idx is None else seq_idx.long()
    call(
        kernel,
        *x.shape,
        weight.shape[1],
        silu,
        *_sequences(x),
        *_sequences(initial_states),
        *_filter(weight, bias),
        0 if ids is None else ids.data_ptr(),
        *fields,
    )


def _sequences(tensor: Tensor | None) -> tuple[int, ...]:
    if tensor is None:
        return 0, 0, 0, 0, 0
    return tensor.data_ptr(), DTYPE_CODES[tensor.dtype], *tensor.stride()


def _filter(weight: Tensor, bias: Tensor | None) -> tuple[int, ...]:
    if bias is None:
        return weight.data_ptr(), DTYPE_CODES[weight.dtype], 0, 0
    return weight.data_ptr(), DTYPE_CODES[weight.dtype], bias.data_ptr(), DTYPE_CODES[bias.dtype]
