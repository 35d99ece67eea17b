// What math/activations.h needs from the CPU's lanes. The selective scan spends half of its time in exp2.
#pragma once

#include "lanes.h"

namespace ssm {

SSM_INLINE Floats reciprocal(Floats x) { return 1.0f / x; }

#ifdef __AVX512F__

// 2^x = 2^(k/32) · 2^f with |f| ≤ 1/64. A table in two registers moves work from the multipliers, which the
// scan saturates, to the adders and the shuffle unit.
SSM_INLINE Floats exp2(Floats x) {
  constexpr Floats kLow = {1.0f,        1.02189715f, 1.04427378f, 1.0671404f,  1.09050773f, 1.11438674f,
                           1.13878863f, 1.16372486f, 1.18920712f, 1.21524736f, 1.24185781f, 1.26905096f,
                           1.29683955f, 1.32523664f, 1.35425555f, 1.38390988f};
  constexpr Floats kHigh = {1.41421356f, 1.44518081f, 1.47682615f, 1.50916443f, 1.54221083f, 1.57598085f,
                            1.61049033f, 1.64575548f, 1.68179283f, 1.7186193f,  1.75625216f, 1.79470908f,
                            1.83400809f, 1.87416763f, 1.91520656f, 1.95714412f};
  const Floats f = _mm512_reduce_ps(x, 5 << 4 | _MM_FROUND_NO_EXC);
  const Floats whole = x - f;
  const Floats power =
      _mm512_maskz_permutex2var_ps(-1, kLow, bit_cast<__m512i>(whole + kRoundingShift / 32), kHigh);
  return _mm512_maskz_scalef_ps(-1, power * (1.0f + f * (0.693151f + f * 0.240226507f)), whole);
}

#else

SSM_INLINE Floats exp2(Floats x) {
  x = at_most(at_least(x, splat(-127.0f)), splat(128.0f));
  const Floats shifted = x + kRoundingShift, f = x - (shifted - kRoundingShift);
  const Floats tail = 0.0555050021f + f * (0.00966624545f + f * 0.00133335394f);
  return (1.0f + f * (0.693147144f + f * (0.240223513f + f * tail))) * power_of_two(shifted);
}

#endif

}  // namespace ssm
