// The inner loops of both S4D ops. Each passes over `chunks` chunks of `Steps` samples, with one vector for
// each sample. `Steps` is kChunkSteps, or 1 for what is left at the end of a sequence.
#pragma once

#include "prefetch.h"
#include "s4d_modes.h"

namespace ssm::s4d {

// What a mode meets on its way. A null pointer leaves its part out.
struct Sweep {
  const Floats* x;
  Floats* y;
  Vector* kept;  // takes the state before each chunk
  PrefetchQueue* queue;
};

// For each chunk, with the mode's powers in registers:
//
//   y[j] += Re(a^j · exit · state)        state ← a^Steps · state + entry · Σ a^(Steps-1-j) · x[j]
//
// A null `entry` stands for 1.
template <int Steps>
SSM_INLINE Vector sweep(const Mode& mode, const Vector* entry, Vector exit, Vector state, int64_t chunks,
                        Sweep s) {
  Vector a[Steps + 1];
  SSM_UNROLL for (int k = 1; k <= Steps; ++k) a[k] = mode.powers[k - 1];
  for (int64_t chunk = 0; chunk < chunks; ++chunk) {
    if (s.queue) s.queue->turn<1>();
    if (s.kept) s.kept[chunk] = state;
    Vector taken{};
    if (s.x) {
      const Floats* x = s.x + chunk * Steps;
      taken.re = x[Steps - 1];
      SSM_UNROLL for (int k = 1; k < Steps; ++k) {
        const Vector term = a[k] * x[Steps - 1 - k];
        taken = {taken.re + term.re, k == 1 ? term.im : taken.im + term.im};
      }
      if (entry) taken = taken * *entry;
    }
    if (s.y) {
      Floats* y = s.y + chunk * Steps;
      const Vector given = s.x ? exit * state : state;
      y[0] += given.re;
      SSM_UNROLL for (int j = 1; j < Steps; ++j) y[j] = (y[j] + a[j].re * given.re) - a[j].im * given.im;
    }
    state = s.x ? mul_add(a[Steps], state, taken) : a[Steps] * state;
  }
  return state;
}

// y[j] = Σ taps[k] · x[j - k] inside each chunk.
template <int Steps>
SSM_INLINE void convolve_inside(const Floats* __restrict taps, const Floats* __restrict x,
                                Floats* __restrict y, int64_t chunks) {
  for (; chunks > 0; --chunks, x += Steps, y += Steps) {
    SSM_UNROLL for (int j = 0; j < Steps; ++j) {
      Floats sum = taps[0] * x[j];
      SSM_UNROLL for (int k = 1; k <= j; ++k) sum += taps[k] * x[j - k];
      y[j] = sum;
    }
  }
}

// d_taps[k] += Σ d_y[j] · x[j - k] inside each chunk.
template <int Steps>
SSM_INLINE void correlate_inside(const Floats* x, const Floats* d_y, Floats* d_taps, int64_t chunks) {
  Floats sums[Steps] = {};
  for (; chunks > 0; --chunks, x += Steps, d_y += Steps) {
    SSM_UNROLL for (int j = 0; j < Steps; ++j) {
      SSM_UNROLL for (int k = 0; k <= j; ++k) sums[k] += d_y[j] * x[j - k];
    }
  }
  SSM_UNROLL for (int k = 0; k < Steps; ++k) d_taps[k] += sums[k];
}

// totals[j] += Σ states[chunk] · x[chunk][j]. Returns Σ states[chunk] · opposite[chunks - 1 - chunk], if
// given.
template <int Steps>
SSM_INLINE Vector correlate(const Vector* states, const Floats* x, const Vector* opposite, Vector* totals,
                            int64_t chunks) {
  Vector sums[Steps] = {}, product{};
  for (int64_t chunk = 0; chunk < chunks; ++chunk, x += Steps) {
    const Vector state = states[chunk];
    SSM_UNROLL for (int j = 0; j < Steps; ++j) sums[j] = sums[j] + state * x[j];
    if (opposite) product = mul_add(state, opposite[chunks - 1 - chunk], product);
  }
  SSM_UNROLL for (int j = 0; j < Steps; ++j) totals[j] = totals[j] + sums[j];
  return product;
}

}  // namespace ssm::s4d
