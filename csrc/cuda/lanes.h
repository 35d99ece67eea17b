// What csrc/math asks of a lane type, for a GPU thread's float, and the conversions of each dtype.
#pragma once

#include "../dtype.h"
#include "hardware.h"

#define SSM_EXPORT extern "C" __attribute__((visibility("default")))

namespace ssm {

constexpr unsigned kWholeWarp = 0xffffffff;
constexpr int kLanes = 32;
constexpr float kRoundingShift = 12582912.0f;

SSM_INLINE float splat(float x) { return x; }
SSM_INLINE float abs(float x) { return fabsf(x); }
SSM_INLINE float at_least(float x, float bound) { return fmaxf(x, bound); }

inline int64_t divide_up(int64_t size, int64_t part) { return (size + part - 1) / part; }

SSM_INLINE int lane_index() { return threadIdx.x % kLanes; }
SSM_INLINE int warp_index() { return threadIdx.x / kLanes; }

// Global addresses are integers where they may lie outside a tensor, or belong to one that is absent.
SSM_INLINE int64_t address_of(const void* pointer) { return reinterpret_cast<int64_t>(pointer); }

struct BFloat16 {
  uint16_t bits;
};

struct Float16 {
  uint16_t bits;
};

SSM_INLINE float widen(float x) { return x; }
SSM_INLINE float widen(BFloat16 x) { return __uint_as_float(uint32_t{x.bits} << 16); }
SSM_INLINE float widen(Float16 x) { return from_float16(x.bits); }

// The upper of two halves that share a word.
SSM_INLINE float widen_upper(BFloat16, uint32_t pair) { return __uint_as_float(pair & 0xffff0000); }
SSM_INLINE float widen_upper(Float16, uint32_t pair) { return from_float16(pair >> 16); }

SSM_INLINE uint32_t narrow_pair(BFloat16, float low, float high) { return to_bfloat16_pair(low, high); }
SSM_INLINE uint32_t narrow_pair(Float16, float low, float high) { return to_float16_pair(low, high); }

template <class Element>
SSM_INLINE void store_narrowed_if(int wanted, int64_t address, float x) {
  if constexpr (sizeof(Element) == 4) {
    store_if(wanted, address, x);
  } else {
    store_if(wanted, address, static_cast<uint16_t>(narrow_pair(Element{}, x, 0.0f)));
  }
}

// Calls `function` with a value of the type that `dtype` names.
template <class Function>
auto with_element(DType dtype, Function function) {
  if (dtype == DType::kBFloat16) return function(BFloat16{});
  if (dtype == DType::kFloat16) return function(Float16{});
  return function(float{});
}

}  // namespace ssm
