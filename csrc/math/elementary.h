// Exponentials and sines without branches or tables. The polynomials are minimax fits on the reduced range.
#pragma once

namespace ssm {

template <class T>
struct Exponential {
  T value, minus_one;
};

// e^x and e^x - 1, each to float32's relative precision. Results under 2^-126 are zero.
template <class T>
SSM_INLINE Exponential<T> exponential(T x) {
  x = at_most(at_least(x, splat(-88.0f)), splat(88.7f));
  const T shifted = x * 1.44269504f + kRoundingShift;
  const T n = shifted - kRoundingShift;
  const T r = (x - n * 0.693359375f) + n * 2.12194440e-4f;
  const T tail = 0.16666542f + r * (0.0416674316f + r * (0.00836687442f + r * 0.00138718681f));
  const T expm1_r = r + r * r * (0.49999997f + r * tail);
  const T power = power_of_two(shifted);
  return {power * expm1_r + power, power * expm1_r + (power - 1.0f)};
}

template <class T>
struct SinCos {
  T sin, cos;
};

// ±(sin, cos). The common sign cancels in the double-angle formulas, which saves tracking the quadrant.
template <class T>
SSM_INLINE SinCos<T> sin_cos_up_to_sign(T angle) {
  const T n = (angle * 0.318309886f + kRoundingShift) - kRoundingShift;
  // π in three parts, the first two short enough for exact products on processors with no fused multiply-add.
  T r = ((angle - n * 3.140625f) - n * 9.67502594e-4f) - n * 1.50995799e-7f;
  // Past 2^22 turns float32 holds no phase, and the reduction leaves the polynomials' range.
  r = at_most(at_least(r, splat(-1.7f)), splat(1.7f));
  const T s = r * r;
  const T sin_tail = -0.166666597f + s * (0.00833306648f + s * (-0.000198094334f + s * 2.60510637e-6f));
  const T cos_tail = 0.0416666567f + s * (-0.00138885831f + s * (2.4769919e-5f + s * -2.62020279e-7f));
  return {r + r * s * sin_tail, 1.0f + s * (-0.5f + s * cos_tail)};
}

}  // namespace ssm
