// One step of a transform, in a thread's registers: a small transform down its column, and the twiddles that
// leave each line of the matrix a cyclic convolution of its own.
#pragma once

#include "fft_call.h"

namespace ssm::fft_conv {

template <int kNumber>
struct Constant {
  static constexpr int kValue = kNumber;
};

// The twist that completes the right-angle factor exp(iπt / 2·size), whose other part is `Call::twists`.
constexpr float kRightAngle = 0.25f;

// The twiddles of column c are exp(-2πi · c · (k - twist) / size), for k below the radix.
//
// A table of them would take more of shared memory's bandwidth than the points do. Instead they grow outwards
// from the middle, by w[k ± 2] = 2·cos(2θ)·w[k] - w[k ∓ 2]. The error rises with the square of the number of
// turns, which is why the even and the odd ones are two chains.
struct alignas(16) Twiddles {
  Complex<float> middle, step;

  static SSM_INLINE Twiddles of(int column, int radix, int size, float twist) {
    const float half_turns = -2.0f * column / size;
    Twiddles twiddles;
    sincospif(half_turns * (radix / 2 - twist), &twiddles.middle.im, &twiddles.middle.re);
    sincospif(half_turns, &twiddles.step.im, &twiddles.step.re);
    return twiddles;
  }

  // Calls `use` with each k from `kFirst` up, and its twiddle.
  template <int kRadix, int kFirst, class Use>
  SSM_INLINE void for_each(Use use) const {
    constexpr int kMiddle = kRadix / 2;
    const float single = 2.0f * step.re, twofold = 2.0f - 4.0f * (step.im * step.im);
    const Complex<float> below = conj_mul(step, middle);
    // Every other twiddle, given two of them: that of `start`, and the one before.
    const auto chain = [&](auto start, Complex<float> upper, Complex<float> lower) {
      Complex<float> near = lower, far = upper;
      const auto advance = [&] {
        const Complex<float> next = far * twofold - near;
        near = far, far = next;
      };
#pragma unroll
      for (int k = start.kValue; k < kRadix; k += 2, advance()) use(k, far);
      near = upper, far = lower;
#pragma unroll
      for (int k = start.kValue - 2; k >= kFirst; k -= 2, advance()) use(k, far);
    };
    chain(Constant<kMiddle>{}, middle, below * single - middle);
    chain(Constant<kMiddle + 1>{}, middle * single - below, below);
  }
};

template <int kRadix, bool kInverse>
SSM_INLINE void transform_channels(Column& x) {
#pragma unroll
  for (int first = 0; first + kRadix <= kSlots; first += kRadix) {
    Complex<float> points[kRadix];
#pragma unroll
    for (int j = 0; j < kRadix; ++j) points[j] = x[first + j];
    fft::dft<kRadix, kInverse>(points);
#pragma unroll
    for (int j = 0; j < kRadix; ++j) x[first + j] = points[j];
  }
}

// Decimation in frequency, or its inverse, which decimates in time. Without a twist the first twiddle is 1.
template <int kRadix, bool kInverse, bool kMayTwist>
SSM_INLINE void step(Column& x, Twiddles twiddles) {
  if constexpr (!kInverse) transform_channels<kRadix, false>(x);
  twiddles.for_each<kRadix, kMayTwist ? 0 : 1>([&](int k, Complex<float> twiddle) {
#pragma unroll
    for (int first = 0; first + kRadix <= kSlots; first += kRadix) {
      x[first + k] = kInverse ? conj_mul(twiddle, x[first + k]) : twiddle * x[first + k];
    }
  });
  if constexpr (kInverse) transform_channels<kRadix, true>(x);
}

// Values, from the largest down, of which a kernel picks one at run time. A kernel for each radix would take
// minutes to compile.
template <int kLargest, int... kOthers>
struct Choice {
  template <class Function>
  static SSM_INLINE void with(int value, Function function) {
    if constexpr (sizeof...(kOthers) > 0) {
      if (value < kLargest) return Choice<kOthers...>::with(value, function);
    }
    function(Constant<kLargest>{});
  }

  template <class Function>
  static void on_host(Function function) {
    function(kLargest), (function(kOthers), ...);
  }
};

// As in ssmkernels/ops/fft_conv/cuda_plan.py.
using AllRadices = Choice<16, 12, 10, 8, 6, 5, 4, 3, 2, 1>;
using CoreRadices = Choice<16, 4>;

template <class Radices, bool kInverse, bool kMayTwist>
SSM_INLINE void step(Column& x, int radix, Twiddles twiddles) {
  Radices::with(radix, [&](auto chosen) { step<chosen.kValue, kInverse, kMayTwist>(x, twiddles); });
}

}  // namespace ssm::fft_conv
