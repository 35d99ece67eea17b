// How a convolution of a given length is transformed: its size, radices, twiddles and windows.
//
// Multiplying samples and taps by e^(iπt/2M) makes a cyclic convolution of complex size M put all that wraps
// round into the imaginary part. The real part is then the causal convolution of M samples, with no padding.
#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "lanes.h"
// After lanes.h, which it builds on.
#include "../math/complex.h"

namespace ssm::fft {

// The outer pass splits a transform into cyclic ones of the inner size, which never mix lanes.
enum class Lanes {
  kChannels,  // A unit is kLanes channels, and its inner transforms lie one after another.
  kTime,      // A unit is one channel, and its inner transforms lie side by side.
};

constexpr int outer_radix(Lanes lanes) {
  return lanes == Lanes::kTime ? kLanes : kVectorRegisters == 32 ? 8 : 4;
}

using MiddleRadices = std::integer_sequence<int, 2, 3, 4, 5, 6, 8, 9, 10>;
using LeafRadices = std::integer_sequence<int, 2, 4, 8, 12, 16>;

using Point = Complex<Floats>;

// Assigned whole, a Point would pass through the stack.
SSM_INLINE void put(Point& target, Point value) { target.re = value.re, target.im = value.im; }

// Left alone, gcc would load each part once for its sum and again for its difference.
SSM_INLINE Point get(const Point& source) {
  Floats re = source.re, im = source.im;
#ifdef __AVX2__
  asm("" : "+v"(re), "+v"(im));
#endif
  return {re, im};
}

struct Plan {
  // A pass between the outer one and the leaves. It splits blocks of `span` points into `radix` shorter ones.
  struct Level {
    int radix;
    int64_t span;
    std::vector<Complex<float>> twiddles;  // (span / radix, radix - 1)
  };

  Lanes lanes;
  int64_t inner_size;
  int leaf_radix;
  std::vector<Level> levels;
  // (inner_size, outer radix). Where lanes are time, each Point holds kLanes of the first axis.
  std::vector<Complex<float>> channel_twiddles;
  std::vector<Point> time_twiddles;

  // A short filter walks a long row in windows of `size()` samples. Each but the first starts with `halo`
  // samples of the one before, whose outputs it drops.
  int64_t windows, halo;

  int64_t size() const { return inner_size * outer_radix(lanes); }
  int64_t hop() const { return size() - halo; }

  // The vectors that `samples` steps of one unit fill.
  int64_t vectors_in(int64_t samples) const {
    return lanes == Lanes::kTime ? (samples + kLanes - 1) / kLanes : samples;
  }

  int64_t points() const { return vectors_in(size()); }

  // With room for the whole squares that the outer pass turns.
  int64_t padded_points() const { return (points() + kLanes - 1) / kLanes * kLanes; }
};

// The cheapest plan for 1 ≤ taps ≤ length. Each calling thread remembers its last few.
std::shared_ptr<const Plan> plan_for(Lanes lanes, int64_t length, int64_t taps);

}  // namespace ssm::fft
