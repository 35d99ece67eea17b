// One step of the selective scan, and its gradients.
//
//   a = exp(Δ·A)      h ← a·h + drive·B, with drive = Δ·u      y = Σ Re(C·h)      out = (y + D·u)·silu(z)
//
// Backward, g is the gradient of h, and `carry` is the part of it that comes from later steps:
//
//   g = carry + dy·C*      dC = dy·h*      dB = drive·g      d drive = Σ Re(B*·g)
//   w = kept*·g, with kept = a·h[t-1]      dA = Σ Δ·w      dΔ = Σ Re(A*·w) + u·d drive      carry ← a*·g
//
// T is the lane type, and a `Number` is T or Complex<T>. A `rate` is A·log2(e), which saves a product in
// every exponential.
#pragma once

#include <cfloat>

#include "activations.h"
#include "complex.h"
#include "elementary.h"

namespace ssm::selective {

using ssm::conj_mul;

// The real cases of what complex.h defines.
template <class T>
SSM_INLINE T conj_mul(T a, T b) {
  return a * b;
}

template <class T>
SSM_INLINE T conjugate(T a) {
  return a;
}

template <class T>
SSM_INLINE Complex<T> conjugate(Complex<T> a) {
  return conj(a);
}

template <class T>
SSM_INLINE T real(T a) {
  return a;
}

template <class T>
SSM_INLINE T real(Complex<T> a) {
  return a.re;
}

// Kept finite, because a decay of zero has a gradient of zero, which is then multiplied by its rate.
template <class T>
SSM_INLINE T rate_of(T A) {
  const T rate = A * kLog2E;
  return rate < -FLT_MAX ? splat(-FLT_MAX) : rate;
}

template <class T>
SSM_INLINE Complex<T> rate_of(Complex<T> A) {
  return {rate_of(A.re), rate_of(A.im)};
}

template <class T>
SSM_INLINE T decay(T step, T rate) {
  return exp2(step * rate);
}

template <class T>
SSM_INLINE Complex<T> decay(T step, Complex<T> rate) {
  const SinCos<T> half = sin_cos_up_to_sign(step * rate.im * (0.5f * kLn2));
  const T twice_sin = 2.0f * half.sin;
  return Complex<T>{1.0f - twice_sin * half.sin, twice_sin * half.cos} * decay(step, rate.re);
}

// Δ, and its slope with respect to delta.
template <class T>
SSM_INLINE Activation<T> step_size(T delta, T bias, bool use_softplus) {
  return use_softplus ? softplus(delta + bias) : Activation<T>{delta + bias, splat(1.0f)};
}

// Moves h on by one step and adds its share to y. Returns `kept`.
template <class T, class Number>
SSM_INLINE Number advance(Number& h, T& y, Number a, T drive, Number B, Number C) {
  const Number kept = a * h;
  h = B * drive + kept;
  y += real(C * h);
  return kept;
}

template <class T, class Number>
SSM_INLINE Number gradient_of_C(Number h, T d_y) {
  return conjugate(h) * d_y;
}

// A token's sums over the state.
template <class T>
struct TokenSums {
  T d_drive;
  T d_step_by_log2e;  // Σ Re(rate*·w)
};

// Moves `carry` back by one step, and adds the step's shares to `sums` and d_A. Returns g.
template <class T, class Number>
SSM_INLINE Number retreat(Number& carry, TokenSums<T>& sums, Number& d_A, Number a, Number kept, Number rate,
                          T step, T d_y, Number B, Number C) {
  const Number g = conjugate(C) * d_y + carry;
  const Number w = conj_mul(kept, g);
  sums.d_drive += real(conj_mul(B, g));
  sums.d_step_by_log2e += real(conj_mul(rate, w));
  d_A = w * step + d_A;
  carry = conj_mul(a, g);
  return g;
}

// The gradients of u and delta. `d_y` is the output's gradient times the gate.
template <class T>
struct TokenGradients {
  T u, delta;
};

template <class T>
SSM_INLINE TokenGradients<T> token_gradients(TokenSums<T> sums, T u, Activation<T> step, T D, T d_y) {
  return {sums.d_drive * step.value + D * d_y, (sums.d_drive * u + sums.d_step_by_log2e * kLn2) * step.slope};
}

}  // namespace ssm::selective
