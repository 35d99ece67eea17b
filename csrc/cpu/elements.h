// Moving one vector between registers and consecutive elements of any dtype.
#pragma once

#include "../dtype.h"
#include "half.h"
#include "lanes.h"

namespace ssm {

template <class Body>
SSM_INLINE void with_element_type(DType dtype, const Body& body) {
  if (dtype == DType::kFloat32) return body(float{});
  if (dtype == DType::kBFloat16) return body(BFloat16{});
  return body(Float16{});
}

SSM_INLINE Floats widen(const float* source) { return load(source); }
SSM_INLINE void narrow(float* target, Floats value) { store(target, value); }

template <class Element>
SSM_INLINE Floats widen(const Element* source) {
  float values[kLanes];
#pragma GCC unroll 1  // Unrolled first, the loop would not be vectorised.
  for (int i = 0; i < kLanes; ++i) values[i] = float(source[i]);
  return load(values);
}

template <class Element>
SSM_INLINE void narrow(Element* target, Floats value) {
  float values[kLanes];
  store(values, value);
#pragma GCC unroll 1
  for (int i = 0; i < kLanes; ++i) target[i] = Element(values[i]);
}

#ifdef __AVX512F__
// gcc would run the loops above on half a register at a time, and the whole one would wait for both stores.
SSM_INLINE Floats widen(const Float16* source) {
  return _mm512_maskz_cvtph_ps(-1, _mm256_loadu_epi16(source));
}

SSM_INLINE void narrow(Float16* target, Floats value) {
  _mm256_storeu_epi16(target, _mm512_maskz_cvtps_ph(-1, value, _MM_FROUND_TO_NEAREST_INT));
}

SSM_INLINE Floats widen(const BFloat16* source) {
  return bit_cast<Floats>(bit_cast<Bits>(_mm512_maskz_cvtepu16_epi32(-1, _mm256_loadu_epi16(source))) << 16);
}

SSM_INLINE void narrow(BFloat16* target, Floats value) {
  const __m512i rounded = bit_cast<__m512i>(BFloat16::rounded(bit_cast<Bits>(value)));
  _mm256_storeu_epi16(target, _mm512_maskz_cvtepi32_epi16(-1, rounded));
}
#elif defined(__AVX2__)
SSM_INLINE Floats widen(const BFloat16* source) {
  const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(source));
  return bit_cast<Floats>(bit_cast<Bits>(_mm256_cvtepu16_epi32(halves)) << 16);
}

SSM_INLINE void narrow(BFloat16* target, Floats value) {
  const __m256i rounded = bit_cast<__m256i>(BFloat16::rounded(bit_cast<Bits>(value)));
  const __m128i halves =
      _mm_packus_epi32(_mm256_castsi256_si128(rounded), _mm256_extracti128_si256(rounded, 1));
  _mm_storeu_si128(reinterpret_cast<__m128i*>(target), halves);
}
#endif

// The first `count` lanes, from 0 to kLanes, and zeros after them. Nothing beyond `count` is read.
template <class Element>
SSM_INLINE Floats widen(const Element* source, int64_t count) {
  if (count == kLanes) return widen(source);
  Element part[kLanes] = {};
#ifdef __AVX512F__
  const __mmask16 mask = (1 << count) - 1;
  if constexpr (sizeof(Element) == 4) return _mm512_maskz_loadu_ps(mask, source);
  _mm256_storeu_epi16(part, _mm256_maskz_loadu_epi16(mask, source));
#else
  for (int i = 0; i < kLanes; ++i)
    if (i < count) part[i] = source[i];
#endif
  return widen(part);
}

template <class Element>
SSM_INLINE void narrow(Element* target, Floats value, int64_t count) {
  if (count == kLanes) return narrow(target, value);
  Element part[kLanes];
  narrow(part, value);
#ifdef __AVX512F__
  const __mmask16 mask = (1 << count) - 1;
  if constexpr (sizeof(Element) == 4) return _mm512_mask_storeu_ps(target, mask, value);
  _mm256_mask_storeu_epi16(target, mask, _mm256_loadu_epi16(part));
#else
  for (int i = 0; i < kLanes; ++i)
    if (i < count) target[i] = part[i];
#endif
}

}  // namespace ssm
