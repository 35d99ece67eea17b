// One step of the S5 scan, h' = a·h + b·x, and its derivatives. With z = Δ·Λ:
//
//                     a                  b             σ = ∂a/∂z = ∂b/∂Δ    β = ∂b/∂Λ
//   zero-order hold   e^z                (a - 1)/Λ     a                    (Δ·a - b)/Λ
//   bilinear          (1 + z/2)·q        Δ·q           q²                   b²/2           q = 1/(1 - z/2)
//
// So ∂h'/∂Δ = Λ·σ·h + σ·x and ∂h'/∂Λ = Δ·σ·h + β·x. For the gradient g of h', the step contributes
// conj(b)·g to x's gradient, Re(conj(g)·∂h'/∂Δ) to Δ's, g·conj(∂h'/∂Λ) to Λ's and conj(a)·g to h's.
#pragma once

#include "complex.h"
#include "elementary.h"

namespace ssm::s5 {

template <class T>
struct Mode {
  Complex<T> Lambda, inverse;
  T step;
};

template <class T>
SSM_INLINE Mode<T> make_mode(Complex<T> Lambda, T step) {
  // Moving Λ = 0 off zero by far less than rounding lets expm1(z)/Λ give Δ with no special case.
  Lambda.re = abs(Lambda.re) + abs(Lambda.im) < 1e-18f ? splat(-1e-18f) : Lambda.re;
  return {Lambda, reciprocal(Lambda), step};
}

// A caller that leaves σ and β unused does not pay for them.
template <class T>
struct Step {
  Complex<T> decay, gain, sigma, beta;
};

struct ZeroOrderHold {
  template <class T>
  static SSM_INLINE Step<T> discretize(const Mode<T>& mode, T delta) {
    const Complex<T> z = mode.Lambda * delta;
    // By the half angle, e^z - 1 = expm1(Re z) - 2·e^(Re z)·sin·(sin - i·cos), which does not cancel at small
    // z.
    const auto [modulus, modulus_m1] = exponential(z.re);
    const auto [sin, cos] = sin_cos_up_to_sign(0.5f * z.im);
    const T chord = (modulus + modulus) * sin;
    const Complex<T> decay{modulus - chord * sin, chord * cos};
    const Complex<T> gain = Complex<T>{modulus_m1 - chord * sin, decay.im} * mode.inverse;
    // Δ·a - b does cancel there, so small z takes β = b·Δ·(1/2 + z/12 + O(z³)).
    const auto near_zero = squared_norm(z) < 0.03f;
    const Complex<T> series = Complex<T>{z.re + 6.0f, z.im} * (delta * (1.0f / 12));
    const Complex<T> beta =
        where(near_zero, gain, decay * delta - gain) * where(near_zero, series, mode.inverse);
    return {decay, gain, decay, beta};
  }
};

struct Bilinear {
  template <class T>
  static SSM_INLINE Step<T> discretize(const Mode<T>& mode, T delta) {
    const Complex<T> z = mode.Lambda * delta;
    const Complex<T> q = reciprocal(Complex<T>{1.0f - 0.5f * z.re, -0.5f * z.im});
    const Complex<T> change = z * q, gain = q * delta;
    return {{1.0f + change.re, change.im}, gain, q * q, gain * gain * splat(0.5f)};
  }
};

// What the backward pass needs to know of one step.
template <class T>
struct Sensitivity {
  Complex<T> decay, gain, to_delta, to_Lambda;
};

// Takes the step from h, in place.
template <class T>
SSM_INLINE Sensitivity<T> step_with_sensitivity(const Mode<T>& mode, T delta, const Step<T>& step,
                                                Complex<T> x, Complex<T>& h) {
  const Complex<T> sloped = step.sigma * h;
  h = mul_add(step.gain, x, step.decay * h);
  return {step.decay, step.gain, mul_add(mode.Lambda, sloped, step.sigma * x),
          mul_add(step.beta, x, sloped * delta)};
}

}  // namespace ssm::s5
