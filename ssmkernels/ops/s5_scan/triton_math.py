"""One step of the S5 scan and its derivatives, in Triton. csrc/math/s5.h derives the formulas.

A mode is the tuple (Λ, 1/Λ, step).
"""

import triton
import triton.language as tl

from ssmkernels.ops import triton_complex as cx


@triton.jit
def make_mode(Lambda, step):
    # Moving Λ = 0 off zero by far less than rounding lets expm1(Δ·Λ)/Λ give Δ with no special case.
    at_zero = tl.abs(Lambda[0]) + tl.abs(Lambda[1]) < 1e-18
    Lambda = tl.where(at_zero, -1e-18, Lambda[0]), Lambda[1]
    return Lambda, cx.reciprocal(Lambda), step


@triton.jit
def _exp_and_expm1(x):
    series = x + x * x * (0.5 + x * (0.166666667 + x * (0.0416666667 + x * 0.00833333333)))
    power = tl.exp2(x * 1.44269504)
    near_zero = tl.abs(x) < 0.125
    return tl.where(near_zero, 1.0 + series, power), tl.where(near_zero, series, power - 1.0)


@triton.jit
def _bilinear_factor(Lambda, delta):
    return cx.reciprocal((1.0 - 0.5 * delta * Lambda[0], -0.5 * delta * Lambda[1]))


@triton.jit
def discretize(mode, delta, BILINEAR: tl.constexpr):
    """The decay a and the gain b."""
    Lambda, inverse, _ = mode
    if BILINEAR:
        gain = cx.scale(_bilinear_factor(Lambda, delta), delta)
        change = cx.mul(gain, Lambda)
        return (1.0 + change[0], change[1]), gain
    else:
        modulus, modulus_m1 = _exp_and_expm1(delta * Lambda[0])
        sin, cos = cx.sin_cos_up_to_sign(delta * (0.5 * Lambda[1]))
        chord = 2.0 * modulus * sin
        decay = modulus - chord * sin, chord * cos
        return decay, cx.mul((modulus_m1 - chord * sin, decay[1]), inverse)


@triton.jit
def slopes(mode, delta, decay, gain, BILINEAR: tl.constexpr):
    """σ = ∂b/∂Δ, which is also ∂a/∂(Δ·Λ), and β = ∂b/∂Λ."""
    Lambda, inverse, _ = mode
    if BILINEAR:
        factor = _bilinear_factor(Lambda, delta)
        return cx.mul(factor, factor), cx.scale(cx.mul(gain, gain), 0.5)
    else:
        near_zero = delta * delta * (Lambda[0] * Lambda[0] + Lambda[1] * Lambda[1]) < 0.03
        twelfth = delta * delta * (1 / 12)
        left = cx.where(near_zero, gain, (delta * decay[0] - gain[0], delta * decay[1] - gain[1]))
        right = cx.where(near_zero, (0.5 * delta + twelfth * Lambda[0], twelfth * Lambda[1]), inverse)
        return decay, cx.mul(left, right)
