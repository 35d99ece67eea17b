// The inner loops of both S4D ops. Each passes over `chunks` chunks of `Steps` samples, with one vector for
// each sample. `Steps` is kChunkSteps, or 1 for what is left at the end of a sequence.
#pragma once

#include "prefetch.h"
#include "s4d_modes.h"

namespace ssm::s4d {

// This many modes add to the output while it is in registers, and their states stay in L1 meanwhile.
constexpr int64_t kGroupSlots = 4;
constexpr int kBlockChunks = kBlockSteps / kChunkSteps;

// Samples in reversed time, which the loops take in place of a pointer.
struct Reversed {
  const Floats* end;

  SSM_INLINE Floats operator[](int64_t i) const { return end[-1 - i]; }
  SSM_INLINE Reversed operator+(int64_t steps) const { return {end - steps}; }
};

// Calls body(chunk, count) for two chunks at a time, whose sums together cover the multipliers' latency.
template <int Steps, class Body>
SSM_INLINE void for_each_pair(int64_t chunks, const Body& body) {
  int64_t chunk = 0;
  if constexpr (Steps > 1)
    for (; chunk + 2 <= chunks; chunk += 2) body(chunk, std::integral_constant<int, 2>{});
  for (; chunk < chunks; ++chunk) body(chunk, std::integral_constant<int, 1>{});
}

// state ← a^Steps · state + entry · Σ a^(Steps-1-j) · x[j] for each chunk, with the powers in registers. A
// null `entry` stands for 1. `kept`, if given, takes the state before each chunk.
template <int Steps, class Samples>
SSM_INLINE Vector take_inputs(const Mode& mode, const Vector* entry, Vector state, Samples x, Vector* kept,
                              int64_t chunks, PrefetchQueue& queue) {
  Vector a[Steps + 1];
  SSM_UNROLL for (int k = 1; k <= Steps; ++k) a[k] = mode.powers[k - 1];
  for_each_pair<Steps>(chunks, [&](int64_t first, auto count) __attribute__((always_inline)) {
    constexpr int kCount = count;
    const Samples own = x + first * Steps;
    Vector sums[kCount];
    queue.turn<1>();
    SSM_UNROLL for (int i = 0; i < kCount; ++i) sums[i] = {own[i * Steps + Steps - 1], Floats{}};
    SSM_UNROLL for (int k = 1; k < Steps; ++k) {
      SSM_UNROLL for (int i = 0; i < kCount; ++i) {
        const Vector term = a[k] * in_register(own[i * Steps + Steps - 1 - k]);
        // Pinned, or gcc would finish one sum before it begins the next.
        sums[i] = {in_register(sums[i].re + term.re), in_register(k == 1 ? term.im : sums[i].im + term.im)};
      }
    }
    SSM_UNROLL for (int i = 0; i < kCount; ++i) {
      if (kept) kept[first + i] = state;
      state = mul_add(a[Steps], state, entry ? sums[i] * *entry : sums[i]);
    }
  });
  return state;
}

// What a mode's state before a chunk is worth at each of its steps.
struct Response {
  Vector at[kChunkSteps];

  SSM_INLINE void set(const Mode& mode, Vector first, int64_t length) {
    at[0] = first;
    if (length < kChunkSteps) return;
    SSM_UNROLL for (int j = 1; j < kChunkSteps; ++j) at[j] = first * mode.power(j);
  }
};

// y[chunk][j] += Re Σ responses[slot].at[j] · states[slot][chunk]
template <int Steps>
SSM_INLINE void give_outputs(const Response* responses, const Vector* states, int64_t slots, Floats* y,
                             int64_t chunks, PrefetchQueue& queue) {
  for_each_pair<Steps>(chunks, [&](int64_t first, auto count) __attribute__((always_inline)) {
    constexpr int kCount = count;
    Floats sums[kCount * Steps];
    SSM_UNROLL for (int j = 0; j < kCount * Steps; ++j) sums[j] = y[first * Steps + j];
#pragma GCC unroll 1
    for (int64_t slot = 0; slot < slots; ++slot) {
      const Vector *at = responses[slot].at, *source = states + slot * chunks + first;
      Vector state[kCount];
      queue.turn<1>();
      SSM_UNROLL for (int i = 0; i < kCount; ++i)
          state[i] = {in_register(source[i].re), in_register(source[i].im)};
      SSM_UNROLL for (int j = 0; j < Steps; ++j) {
        const Floats re = in_register(at[j].re), im = in_register(at[j].im);
        SSM_UNROLL for (int i = 0; i < kCount; ++i) {
          Floats& sum = sums[i * Steps + j];
          sum = in_register((sum + re * state[i].re) - im * state[i].im);
        }
      }
    }
    SSM_UNROLL for (int j = 0; j < kCount * Steps; ++j) y[first * Steps + j] = sums[j];
  });
}

// y[j] = Σ taps[k] · x[j - k] inside each chunk.
template <int Steps, class Samples>
SSM_INLINE void convolve_inside(const Floats* __restrict taps, Samples x, Floats* __restrict y,
                                int64_t chunks) {
  for (; chunks > 0; --chunks, x = x + Steps, y += Steps) {
    Floats own[Steps];
    SSM_UNROLL for (int j = 0; j < Steps; ++j) {
      own[j] = in_register(x[j]);
      Floats sum = taps[0] * own[j];
      SSM_UNROLL for (int k = 1; k <= j; ++k) sum += taps[k] * own[j - k];
      y[j] = sum;
    }
  }
}

// d_taps[k] += Σ d_y[j] · x[j - k] inside each chunk.
template <int Steps>
SSM_INLINE void correlate_inside(const Floats* x, const Floats* d_y, Floats* d_taps, int64_t chunks) {
  Floats sums[Steps] = {};
  for (; chunks > 0; --chunks, x += Steps, d_y += Steps) {
    Floats own[Steps];
    SSM_UNROLL for (int j = 0; j < Steps; ++j) {
      const Floats factor = in_register(d_y[j]);
      own[j] = in_register(x[j]);
      SSM_UNROLL for (int k = 0; k <= j; ++k) sums[k] += factor * own[j - k];
    }
  }
  SSM_UNROLL for (int k = 0; k < Steps; ++k) d_taps[k] += sums[k];
}

// totals[j] += Σ states[chunk] · x[chunk][j]. Returns Σ states[chunk] · opposite[chunks - 1 - chunk], if
// given.
template <int Steps, class Samples>
SSM_INLINE Vector correlate(const Vector* states, Samples x, const Vector* opposite, Vector* totals,
                            int64_t chunks) {
  Vector sums[Steps] = {}, by_re{}, by_im{};
  for (int64_t chunk = 0; chunk < chunks; ++chunk, x = x + Steps) {
    const Vector state = states[chunk];
    SSM_UNROLL for (int j = 0; j < Steps; ++j) sums[j] = sums[j] + state * in_register(x[j]);
    if (!opposite) continue;
    const Vector& other = opposite[chunks - 1 - chunk];
    by_re = by_re + state * in_register(other.re), by_im = by_im + state * in_register(other.im);
  }
  SSM_UNROLL for (int j = 0; j < Steps; ++j) totals[j] = totals[j] + sums[j];
  return {by_re.re - by_im.im, by_re.im + by_im.re};
}

}  // namespace ssm::s4d
