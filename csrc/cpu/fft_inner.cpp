#include "fft_inner.h"

#include "../math/fft.h"

namespace ssm::fft {
namespace {

// Passes run one after another on this many points, which stay in L1 beside the spectra that stream by.
constexpr int64_t kChunk = 16384 / sizeof(Point);

template <int... Radix, class Body>
SSM_INLINE void with_radix(std::integer_sequence<int, Radix...>, int radix, const Body& body) {
  ((radix == Radix ? body(std::integral_constant<int, Radix>{}) : void()), ...);
}

template <int Radix, bool Inverse>
__attribute__((noinline)) void middle_pass(const Plan::Level& level, Point* block, const Point* end,
                                           Lookahead& lookahead) {
  const int64_t stride = level.span / Radix;
  for (; block < end; block += Radix * stride) {
    const Complex<float>* twiddles = level.twiddles.data();
    for (Point* legs = block; legs < block + stride; ++legs, twiddles += Radix - 1) {
      lookahead.turn<Radix / 2>();
      Point x[Radix];
      const auto twiddle = [&](int k) { return Point{splat(twiddles[k - 1].re), splat(twiddles[k - 1].im)}; };
      SSM_UNROLL for (int k = 0; k < Radix; ++k) {
        x[k] = get(legs[k * stride]);
        if (Inverse && k) x[k] = conj_mul(twiddle(k), x[k]);
      }
      dft<Radix, Inverse>(x);
      SSM_UNROLL for (int k = 0; k < Radix; ++k)
          put(legs[k * stride], Inverse || !k ? x[k] : x[k] * twiddle(k));
    }
  }
}

template <bool Inverse>
void middle_pass(const Plan::Level& level, Point* begin, const Point* end, Lookahead& lookahead) {
  with_radix(MiddleRadices{}, level.radix,
             [&](auto radix) { middle_pass<radix, Inverse>(level, begin, end, lookahead); });
}

// Transforms `points` if Forward, replaces each by map(index, point), and transforms back if Inverse.
template <bool Forward, bool Inverse, class Map>
struct Walk {
  const Plan& plan;
  Point* points;
  Lookahead& lookahead;
  Map map;

  // The last pass in, the map and the first pass out share their registers, and need no twiddles.
  template <int Radix>
  __attribute__((noinline)) void leaves(int64_t begin, int64_t end) const {
    const Walk walk = *this;
    for (int64_t first = begin; first < end; first += Radix) {
      walk.lookahead.template turn<Radix*(Forward + Inverse) / 2>();
      Point x[Radix];
      SSM_UNROLL for (int k = 0; k < Radix; ++k) x[k] = get(walk.points[first + k]);
      if constexpr (Forward) dft<Radix, false>(x);
      SSM_UNROLL for (int k = 0; k < Radix; ++k) x[k] = walk.map(first + k, x[k]);
      if constexpr (Inverse) dft<Radix, true>(x);
      SSM_UNROLL for (int k = 0; k < Radix; ++k) put(walk.points[first + k], x[k]);
    }
  }

  // Depth first, so that each cache is passed through once.
  void descend(size_t depth, int64_t begin, int64_t end) const {
    if (depth == plan.levels.size())
      return with_radix(LeafRadices{}, plan.leaf_radix, [&](auto radix) { leaves<radix>(begin, end); });
    const Plan::Level& level = plan.levels[depth];
    int64_t step = level.span;
    while (2 * step <= kChunk) step *= 2;
    for (; begin < end; begin += step) {
      const int64_t stop = std::min(end, begin + step);
      if constexpr (Forward) middle_pass<false>(level, points + begin, points + stop, lookahead);
      descend(depth + 1, begin, stop);
      if constexpr (Inverse) middle_pass<true>(level, points + begin, points + stop, lookahead);
    }
  }
};

template <bool Forward, bool Inverse, class Map>
void walk(const Plan& plan, Point* points, Lookahead& lookahead, Map map) {
  Walk<Forward, Inverse, Map>{plan, points, lookahead, map}.descend(0, 0, plan.points());
}

}  // namespace

void analyse(const Plan& plan, Point* points, Floats offset, float scale, Lookahead& lookahead) {
  walk<true, false>(plan, points, lookahead,
                    [=](int64_t, Point x) { return Point{x.re + offset, x.im} * splat(scale); });
}

void synthesise(const Plan& plan, Point* points, float scale, Lookahead& lookahead) {
  walk<false, true>(plan, points, lookahead, [=](int64_t, Point x) { return x * splat(scale); });
}

void convolve(const Plan& plan, Point* points, const Point* filter, Point* spectrum, Lookahead& lookahead) {
  const auto multiply = [=](int64_t i, Point x) { return x * filter[i]; };
  if (!spectrum) return walk<true, true>(plan, points, lookahead, multiply);
  walk<true, true>(plan, points, lookahead,
                   [=](int64_t i, Point x) { return put(spectrum[i], x), multiply(i, x); });
}

void correlate(const Plan& plan, Point* points, const Point* filter, const Point* input, Point* sums,
               Lookahead& lookahead) {
  walk<true, true>(plan, points, lookahead, [=](int64_t i, Point x) {
    put(sums[i], mul_add(conj(input[i]), x, sums[i]));
    return conj_mul(filter[i], x);
  });
}

}  // namespace ssm::fft
