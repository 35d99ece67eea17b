// The two 16-bit float formats. The conversions use no branches, so that loops over them vectorise on every
// target, and no subnormal float32, so that they hold while those are flushed. Both round to nearest even.
#pragma once

#include "lanes.h"

namespace ssm {

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;

  // From the bits of a float32, or of a vector of them.
  template <class Wide>
  static SSM_INLINE Wide rounded(Wide wide) {
    return ((wide & 0x7fffffff) > 0x7f800000 ? Wide{} + 0x7fc00000 : wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }

  SSM_INLINE explicit BFloat16(float value) : bits(rounded(bit_cast<uint32_t>(value))) {}

  SSM_INLINE explicit operator float() const { return bit_cast<float>(uint32_t{bits} << 16); }
};

struct Float16 {
  uint16_t bits;

  static constexpr uint32_t kBiasGap = (127 - 15) << 23;
  static constexpr uint32_t kSmallestNormal = (127 - 14) << 23;
  static constexpr uint32_t kOverflow = (127 + 16) << 23;

  Float16() = default;

  SSM_INLINE explicit Float16(float value) {
    const uint32_t wide = bit_cast<uint32_t>(value), size = wide & 0x7fffffff;
    // Floats just above 1/2 are spaced like float16's subnormals, so the addition does the rounding.
    const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(size) + 0.5f) - bit_cast<uint32_t>(0.5f);
    const uint32_t normal = (size - kBiasGap + 0xfff + (size >> 13 & 1)) >> 13;
    const uint32_t finite = pick(size < kSmallestNormal, subnormal, normal);
    bits = (wide >> 16 & 0x8000) | pick(size < kOverflow, finite, size > 0x7f800000 ? 0x7e00 : 0x7c00);
  }

  SSM_INLINE explicit operator float() const {
    const uint32_t size = bits & 0x7fff;
    const uint32_t subnormal = bit_cast<uint32_t>(float(int32_t(size)) * 0x1p-24f);
    const uint32_t normal = (size << 13) + (size < 0x7c00 ? kBiasGap : 2 * kBiasGap);
    return bit_cast<float>(uint32_t(bits & 0x8000) << 16 | pick(size < 0x400, subnormal, normal));
  }

 private:
  // With `?:` gcc would move the float arithmetic under a branch, and then refuse to vectorise it.
  static SSM_INLINE uint32_t pick(bool condition, uint32_t a, uint32_t b) {
    return b ^ ((a ^ b) & -uint32_t{condition});
  }
};

}  // namespace ssm
