// One SIMD register of doubles. Two of them hold the lanes of a register of floats.
#pragma once

#include "lanes.h"

namespace ssm {

using Doubles = double __attribute__((vector_size(4 * kLanes)));

// Adding this rounds a double under 2^51 to an integer, which then sits in the low bits.
constexpr double kDoubleRoundingShift = 6755399441055744.0;

// 2^n, given n + kDoubleRoundingShift for n in [-1022, 1023].
SSM_INLINE Doubles power_of_two(Doubles shifted) {
  using Words = uint64_t __attribute__((vector_size(4 * kLanes)));
  return bit_cast<Doubles>((bit_cast<Words>(shifted) + 1023) << 52);
}

// The low (0) or high (1) half of the lanes.
SSM_INLINE Doubles to_doubles(Floats x, int half) {
#ifdef __AVX512F__
  return _mm512_maskz_cvtps_pd(
      -1, half ? _mm512_maskz_extractf32x8_ps(-1, x, 1) : _mm512_maskz_extractf32x8_ps(-1, x, 0));
#elif defined(__AVX2__)
  return _mm256_cvtps_pd(half ? _mm256_extractf128_ps(x, 1) : _mm256_castps256_ps128(x));
#else
  return half ? Doubles{x[2], x[3]} : Doubles{x[0], x[1]};
#endif
}

SSM_INLINE Floats to_floats(Doubles low, Doubles high) {
#ifdef __AVX512F__
  const __m512 first = _mm512_castps256_ps512(_mm512_maskz_cvtpd_ps(-1, low));
  return _mm512_maskz_insertf32x8(-1, first, _mm512_maskz_cvtpd_ps(-1, high), 1);
#elif defined(__AVX2__)
  return _mm256_set_m128(_mm256_cvtpd_ps(high), _mm256_cvtpd_ps(low));
#else
  // Left to see through it, gcc 12 drops the rounding from a value that goes back to double.
  return in_register(Floats{float(low[0]), float(low[1]), float(high[0]), float(high[1])});
#endif
}

}  // namespace ssm
