// The activations around Mamba's kernels, with their slopes.
//
// Beside what complex.h lists, these ask their includer for exp2 and reciprocal, each good to a few units in
// the last place. exp2 must give 0 and infinity beyond float32's range, and pass on a NaN.
#pragma once

namespace ssm {

constexpr float kLog2E = 1.44269504f, kLn2 = 0.693147181f;

// A slope that the caller ignores costs nothing.
template <class T>
struct Activation {
  T value, slope;
};

template <class T>
SSM_INLINE Activation<T> silu(T x) {
  const T sigmoid = reciprocal(1.0f + exp2(x * -kLog2E));
  const T value = x * sigmoid;
  return {value, sigmoid + value * (1.0f - sigmoid)};
}

// log(1 + e^x) = max(x, 0) + log(1 + e), with e = e^-|x| in (0, 1]. A minimax fit of log(1 + e) / e keeps the
// relative precision of tiny steps, which a logarithm of 1 + e would lose.
template <class T>
SSM_INLINE Activation<T> softplus(T x) {
  const T e = exp2(abs(x) * -kLog2E);
  const T tail = 0.17745231f + e * (-0.107681575f + e * (0.0440895392f + e * -0.00853918367f));
  const T ratio = 0.999999806f + e * (-0.499974053f + e * (0.332754789f + e * (-0.244954586f + e * tail)));
  return {at_least(x, splat(0.0f)) + e * ratio, (x < 0.0f ? e : splat(1.0f)) * reciprocal(1.0f + e)};
}

}  // namespace ssm
