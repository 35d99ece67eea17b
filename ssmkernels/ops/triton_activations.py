"""The activations around Mamba's kernels, in Triton. Each takes float32 and returns (value, slope).

csrc/math/activations.h has the same formulas. A slope that the caller ignores costs nothing.
"""

import triton
import triton.language as tl


@triton.jit
def silu(x):
    sigmoid = 1.0 / (1.0 + tl.exp2(x * -1.44269504))
    value = x * sigmoid
    return value, sigmoid + value * (1.0 - sigmoid)


@triton.jit
def softplus(x):
    # max(x, 0) + log(1 + e). A fit of log(1 + e) / e keeps the relative precision of tiny steps.
    e = tl.exp2(tl.abs(x) * -1.44269504)
    tail = 0.17745231 + e * (-0.107681575 + e * (0.0440895392 + e * -0.00853918367))
    ratio = 0.999999806 + e * (-0.499974053 + e * (0.332754789 + e * (-0.244954586 + e * tail)))
    return tl.maximum(x, 0.0) + e * ratio, tl.where(x < 0.0, e, 1.0) / (1.0 + e)
