// The first and the last pass of a transform, which meet the samples: loading, gating and storing happen
// between their butterflies.
#pragma once

#include "elements.h"
#include "fft_lookahead.h"
#include "fft_plan.h"
// After lanes.h, which it builds on.
#include "../math/fft.h"

namespace ssm::fft {

// One vector's worth of a unit: `count` lanes at step `time` of its window.
struct Place {
  int64_t time, count;
};

// The float32 samples of one unit in one window.
struct Samples {
  float* data;
  int64_t stride, vector_bytes;

  SSM_INLINE Floats get(Place place) const { return widen(at(place), place.count); }
  SSM_INLINE void set(Place place, Floats x) const { narrow(at(place), x, place.count); }

 private:
  // A pass walks more streams than hardware follows, so each asks for its own third vector from here.
  SSM_INLINE float* at(Place place) const {
    float* address = data + place.time * stride;
    __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(address) + 3 * vector_bytes));
    return address;
  }
};

struct Steps {
  int64_t first, end;
};

namespace detail {

// The butterflies that start at step j of each segment: one, or kLanes where lanes are time.
template <Lanes Kind>
struct OuterButterfly {
  static constexpr int kRadix = outer_radix(Kind);
  static constexpr bool kTurns = Kind == Lanes::kTime;

  Point* points;
  int64_t inner_size;
  const Complex<float>* channel_twiddles;
  const Point* time_twiddles;

  SSM_INLINE Point& leg(int64_t j, int k) const { return points[j + k * (kTurns ? 1 : inner_size)]; }

  SSM_INLINE Point twiddle(int64_t j, int k) const {
    if constexpr (kTurns) return {time_twiddles[j + k].re, time_twiddles[j + k].im};
    return {splat(channel_twiddles[j * kRadix + k].re), splat(channel_twiddles[j * kRadix + k].im)};
  }

  // A segment's share of the factor e^(iπt/2M).
  template <int K>
  static SSM_INLINE Point twisted(Floats sample) {
    const Complex<float> factor = rotated<K, 4 * kRadix, true>(Complex<float>{1, 0});
    return {sample * factor.re, K ? sample * factor.im : Floats{}};
  }

  template <int... K>
  SSM_INLINE void forward(int64_t j, const Floats* samples, std::integer_sequence<int, K...>) const {
    Point x[] = {twisted<K>(samples[K])...};
    dft<kRadix, false>(x);
    ((x[K] = x[K] * twiddle(j, K)), ...);
    Floats re[] = {x[K].re...}, im[] = {x[K].im...};
    if constexpr (kTurns) transpose(re);
    ((leg(j, K).re = re[K]), ...);
    if constexpr (kTurns) transpose(im);
    ((leg(j, K).im = im[K]), ...);
  }

  template <int... K>
  SSM_INLINE void inverse(int64_t j, Floats* samples, std::integer_sequence<int, K...>) const {
    Floats re[] = {leg(j, K).re...};
    if constexpr (kTurns) transpose(re);
    Floats im[] = {leg(j, K).im...};
    if constexpr (kTurns) transpose(im);
    Point x[] = {conj_mul(twiddle(j, K), Point{re[K], im[K]})...};
    dft<kRadix, true>(x);
    ((samples[K] = rotated<K, 4 * kRadix, false>(x[K]).re), ...);
  }
};

template <Lanes Kind, bool Inverse, bool Forward, class Map>
__attribute__((noinline)) void outer_pass(const Plan& plan, Point* points, Steps steps, Lookahead& lookahead,
                                          const Map map) {
  constexpr int kRadix = outer_radix(Kind), kWidth = Kind == Lanes::kTime ? kLanes : 1;
  const int64_t inner_size = plan.inner_size;
  const OuterButterfly<Kind> butterfly{points, inner_size, plan.channel_twiddles.data(),
                                       plan.time_twiddles.data()};
  for (int64_t j = 0; j < inner_size; j += kWidth) {
    Floats samples[kRadix] = {};
    if constexpr (Inverse) {
      lookahead.turn<kRadix * 3 / 4>();
      butterfly.inverse(j, samples, Indices<kRadix>{});
    }
    const int64_t width = std::min<int64_t>(kWidth, inner_size - j);
    if (width == kWidth && j >= steps.first && j + (kRadix - 1) * inner_size + kWidth <= steps.end) {
      int64_t time = j;
      SSM_UNROLL for (int k = 0; k < kRadix; ++k, time += inner_size) {
        asm("" : "+r"(time));  // Or gcc would keep a pointer for each leg of each tensor, on the stack.
        samples[k] = map(Place{time, kLanes}, samples[k]);
      }
    } else {
      Floats edge[kRadix];  // Indexed by a variable, `samples` could not stay in registers.
      SSM_UNROLL for (int k = 0; k < kRadix; ++k) edge[k] = samples[k];
#pragma GCC unroll 1
      for (int64_t k = 0, time = j; k < kRadix; ++k, time += inner_size) {
        const Place place{time, Kind == Lanes::kTime ? std::min(width, steps.end - time) : kLanes};
        edge[k] = time >= steps.first && time < steps.end ? map(place, edge[k]) : Floats{};
      }
      SSM_UNROLL for (int k = 0; k < kRadix; ++k) samples[k] = edge[k];
    }
    if constexpr (Forward) {
      lookahead.turn<kRadix * 3 / 4>();
      butterfly.forward(j, samples, Indices<kRadix>{});
    }
  }
}

}  // namespace detail

// If Inverse, ends an inverse transform of `points`. Then replaces each vector of samples within `steps` by
// map(place, samples), and the others by zero. If Forward, begins their transform in `points`.
template <bool Inverse, bool Forward, class Map>
void outer_pass(const Plan& plan, Point* points, Steps steps, Lookahead& lookahead, const Map& map) {
  if (plan.lanes == Lanes::kTime)
    detail::outer_pass<Lanes::kTime, Inverse, Forward>(plan, points, steps, lookahead, map);
  else
    detail::outer_pass<Lanes::kChannels, Inverse, Forward>(plan, points, steps, lookahead, map);
}

}  // namespace ssm::fft
