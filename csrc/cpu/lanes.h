// The lane type of the CPU kernels: one SIMD register of floats, as wide as the compiler's target allows.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define SSM_INLINE inline __attribute__((always_inline))
// For a loop over an array that must stay in registers.
#define SSM_UNROLL _Pragma("GCC unroll 16")
#define SSM_RARELY(condition) __builtin_expect(condition, 0)

namespace ssm {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kVectorRegisters = 32;
#else
constexpr int kVectorRegisters = 16;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));

template <class To, class From>
SSM_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

SSM_INLINE Floats splat(float value) { return value - Floats{}; }
SSM_INLINE Floats abs(Floats x) { return bit_cast<Floats>(bit_cast<Ints>(x) & 0x7fffffff); }

// Both pass on a NaN in x. Given a constant bound, gcc would turn `?:` into a comparison and a blend.
#if defined(__AVX512F__)
SSM_INLINE Floats at_least(Floats x, Floats bound) { return _mm512_maskz_max_ps(-1, bound, x); }
SSM_INLINE Floats at_most(Floats x, Floats bound) { return _mm512_maskz_min_ps(-1, bound, x); }
#elif defined(__AVX2__)
SSM_INLINE Floats at_least(Floats x, Floats bound) { return _mm256_max_ps(bound, x); }
SSM_INLINE Floats at_most(Floats x, Floats bound) { return _mm256_min_ps(bound, x); }
#else
SSM_INLINE Floats at_least(Floats x, Floats bound) { return bound > x ? bound : x; }
SSM_INLINE Floats at_most(Floats x, Floats bound) { return bound < x ? bound : x; }
#endif

// Adding this rounds a float under 2^22 to an integer, which then sits in the low bits.
constexpr float kRoundingShift = 12582912.0f;

// 2^n, given n + kRoundingShift for n in [-127, 128]. The two ends give 0 and infinity.
SSM_INLINE Floats power_of_two(Floats shifted) {
  return bit_cast<Floats>((bit_cast<Bits>(shifted) + 127) << 23);
}

SSM_INLINE Floats load(const float* source) {
  Floats value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

// For a value with several uses. gcc would load it again for each, and a loop can run out of loads first.
SSM_INLINE Floats in_register(Floats value) {
#ifdef __x86_64__
  asm("" : "+v"(value));
#elif defined(__aarch64__)
  asm("" : "+w"(value));
#endif
  return value;
}

SSM_INLINE void store(float* target, Floats value) { std::memcpy(target, &value, sizeof value); }

namespace detail {

// gcc has clang's spelling only from version 12.
template <int... I>
SSM_INLINE Floats shuffle(Floats low, Floats high) {
#ifdef __clang__
  return __builtin_shufflevector(low, high, I...);
#else
  return __builtin_shuffle(low, high, Ints{I...});
#endif
}

constexpr auto kEachLane = std::make_integer_sequence<int, kLanes>{};

template <int First, int... I>
SSM_INLINE Floats every_other(Floats low, Floats high, std::integer_sequence<int, I...>) {
  return shuffle<(First + 2 * I)...>(low, high);
}

template <int First, int... I>
SSM_INLINE Floats alternate(Floats even, Floats odd, std::integer_sequence<int, I...>) {
  return shuffle<(First + I / 2 + I % 2 * kLanes)...>(even, odd);
}

// These two are fixed patterns of x86, on quads of four lanes. They run at twice the rate of a free shuffle.
template <int... I>
SSM_INLINE void interleave_in_quads(Floats& a, Floats& b, std::integer_sequence<int, I...>) {
  const Floats low = shuffle<(I / 4 * 4 + I % 4 / 2 + I % 2 * kLanes)...>(a, b);
  b = shuffle<(I / 4 * 4 + 2 + I % 4 / 2 + I % 2 * kLanes)...>(a, b);
  a = low;
}

template <int... I>
SSM_INLINE void deal_quads(Floats& a, Floats& b, std::integer_sequence<int, I...>) {
  const Floats even = shuffle<(I / 4 * 8 + I % 4)...>(a, b);
  b = shuffle<(I / 4 * 8 + 4 + I % 4)...>(a, b);
  a = even;
}

template <int Distance, int... I>
SSM_INLINE Floats fold(Floats x, int64_t least, std::integer_sequence<int, I...> lanes) {
  if (Distance < least) return x;
  x += shuffle<(I ^ Distance)...>(x, x);
  if constexpr (Distance > 1) return fold<Distance / 2>(x, least, lanes);
  return x;
}

}  // namespace detail

// Entries First, First + 2, ... of the 2·kLanes values in `low` and `high`.
template <int First>
SSM_INLINE Floats every_other(Floats low, Floats high) {
  return detail::every_other<First>(low, high, detail::kEachLane);
}

// The low (0) or high (1) half of even[0], odd[0], even[1], odd[1], ...
template <int Half>
SSM_INLINE Floats alternate(Floats even, Floats odd) {
  return detail::alternate<Half * kLanes / 2>(even, odd, detail::kEachLane);
}

// Transposes a square tile. Each round pairs the rows that differ in one bit of their number.
SSM_INLINE void transpose(Floats (&tile)[kLanes]) {
  SSM_UNROLL for (int round = 0; round < 4; ++round) {
    const int bit = round < 2 ? 2 >> round : 1 << round;
    SSM_UNROLL for (int i = 0; i + bit < kLanes; ++i) {
      if (i & bit) continue;
      if (bit < 4)
        detail::interleave_in_quads(tile[i], tile[i + bit], detail::kEachLane);
      else
        detail::deal_quads(tile[i], tile[i + bit], detail::kEachLane);
    }
  }
}

// Each lane takes the sum of those that lie a multiple of `distance`, a power of two, away from it.
SSM_INLINE Floats sum_lanes_apart(Floats x, int64_t distance) {
  return detail::fold<kLanes / 2>(x, distance, detail::kEachLane);
}

SSM_INLINE float sum_lanes(Floats x) { return sum_lanes_apart(x, 1)[0]; }

// Lane i is the sum of the lanes of vectors[i]. Each round halves the vectors and doubles the sums in each.
template <int Count = kLanes>
SSM_INLINE Floats sum_lanes_of_each(const Floats* vectors) {
  if constexpr (Count == 1) {
    return *vectors;
  } else {
    const Floats low = sum_lanes_of_each<Count / 2>(vectors),
                 high = sum_lanes_of_each<Count / 2>(vectors + Count / 2);
    return every_other<0>(low, high) + every_other<1>(low, high);
  }
}

}  // namespace ssm
