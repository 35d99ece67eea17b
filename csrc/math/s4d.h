// One mode of S4D under a zero-order hold, h' = a·h + b·u and y = Re(C·h), and the gradients of its
// parameters. With z = Δ·A and φ(z) = (e^z - 1)/z:
//
//   a = e^z      b = Δ·φ(z)      ∂b/∂Δ = a      ∂b/∂A = Δ²·φ'(z)      φ'(z) = (e^z - φ(z))/z
//
// The hold takes lanes of doubles. An error in a is multiplied by the number of steps that a mode remembers,
// and float32 could not even hold the phase Δ·Im A well enough. The includer supplies power_of_two and
// kDoubleRoundingShift for those lanes.
#pragma once

#include "complex.h"

namespace ssm::s4d {

// Passes on a NaN.
template <class D>
SSM_INLINE D clamped(D x, double bound) {
  x = x > bound ? D{} + bound : x;
  return x < -bound ? D{} - bound : x;
}

constexpr double inverse_factorial(int n) { return n < 2 ? 1 : inverse_factorial(n - 1) / n; }

// 1/First! + x/(First + Stride)! + x²/(First + 2·Stride)! + ..., up to the term with 1/Last!.
template <int First, int Stride, int Last, class D>
SSM_INLINE D taylor(D x) {
  constexpr double kCoefficient = inverse_factorial(First);
  if constexpr (First == Last) {
    return kCoefficient - D{};
  } else {
    return kCoefficient + x * taylor<First + Stride, Stride, Last>(x);
  }
}

// z^(2^times)
template <class T>
SSM_INLINE Complex<T> squared(Complex<T> z, int times) {
  for (int i = 0; i < times; ++i) z = {z.re * z.re - z.im * z.im, (z.re + z.re) * z.im};
  return z;
}

// e^z, to about 1e-13.
template <class D>
SSM_INLINE Complex<D> complex_exponential(Complex<D> z) {
  const D x = clamped(z.re, 700), shifted = x * 1.4426950408889634 + kDoubleRoundingShift;
  const D rest = x - (shifted - kDoubleRoundingShift) * 0.6931471805599453;
  const D turns = z.im * 0.15915494309189535;
  // Past 2^51 turns the shift no longer rounds, and there is no phase to keep.
  const D fraction = clamped(turns - ((turns + kDoubleRoundingShift) - kDoubleRoundingShift), 0.5);
  const D quarter = fraction * 1.5707963267948966, square = -quarter * quarter;
  const Complex<D> root{taylor<0, 2, 14>(square), quarter * taylor<1, 2, 13>(square)};
  return squared(root, 2) * (taylor<0, 1, 11>(rest) * power_of_two(shifted));
}

// a, b and ∂b/∂A. A caller that leaves the last unused does not pay for it.
template <class T>
struct Hold {
  Complex<T> decay, gain, gain_slope;
};

template <class D>
SSM_INLINE Hold<D> hold(Complex<D> A, D step) {
  const Complex<D> z = A * step, decay = complex_exponential(z);
  const D norm = squared_norm(z);
  // Both quotients cancel at small z, which takes their series.
  const auto small = norm < 1e-5;
  const Complex<D> inverse = conj(z) * (1.0 / norm), square = squared(z, 1);
  const auto series = [&](double constant, double linear, double quadratic) {
    return Complex<D>{constant + z.re * linear + square.re * quadratic,
                      z.im * linear + square.im * quadratic};
  };
  const Complex<D> phi = Complex<D>{decay.re - 1.0, decay.im} * inverse;
  return {decay, where(small, series(1, 1. / 2, 1. / 6), phi) * step,
          where(small, series(1. / 2, 1. / 3, 1. / 8), (decay - phi) * inverse) * (step * step)};
}

// The loss is the real part of a function that is analytic in C, b and z. These are its derivatives, with z
// acting through a alone.
template <class T>
struct Derivatives {
  Complex<T> by_C, by_gain, by_exponent;
};

// Those of Σ g[t]·K[t] for the filter K[t] = C·b·a^t, given Σ g[t]·a^t and Σ t·g[t]·a^t.
template <class T>
SSM_INLINE Derivatives<T> filter_derivatives(Complex<T> C, Complex<T> gain, Complex<T> sum,
                                             Complex<T> moment) {
  return {gain * sum, C * sum, C * (gain * moment)};
}

template <class T>
struct Gradients {
  Complex<T> A, C;
  T step;
};

template <class T>
SSM_INLINE Gradients<T> gradients(Complex<T> A, T step, const Hold<T>& hold, const Derivatives<T>& d) {
  return {conj(mul_add(hold.gain_slope, d.by_gain, d.by_exponent * step)), conj(d.by_C),
          mul_add(hold.decay, d.by_gain, A * d.by_exponent).re};
}

}  // namespace ssm::s4d
