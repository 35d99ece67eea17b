// With g[t] = d_out[t]·activation'(sum[t]):
//
//   d_x[s] = Σ weight[k]·g[s + (width - 1) - k]      d_weight[k] = Σ g[t]·x[t - (width - 1) + k]
//
// A thread owns whole tiles. It recomputes their sums, and those of the width - 1 steps after them, so that
// no tile waits for another. Each span's share of the filter's gradient is kept apart and added in order.
#include "conv_strip.h"

namespace ssm::convolution {

struct BackwardCall {
  Problem problem;
  Sequences d_out, d_final_states, d_x, d_initial_states;
  Filter d_filter;
};

// Turns a strip of d_out into g, from `start` to `reach`, and sums the tile's share of the filter's gradient.
template <class Form>
SSM_INLINE void back_to_sums(const Tile& tile, int64_t strip, int64_t reach, Lookahead& next_x,
                             Lookahead& next_d_out) {
  const auto taps = Taps<Form>::of_samples(tile, strip, tile.start);
  const bool activates = tile.p.silu;
  const Floats bias = tile.workspace.weights[taps.width()];
  float* plane = tile.at(tile.workspace.results, tile.start) + strip * tile.strip_floats();
  Floats *d_weights = tile.workspace.sums, d_bias = {};
  std::fill_n(d_weights, taps.width(), Floats{});

  const auto form_g = [&](int64_t i, auto count, Floats* g) __attribute__((always_inline)) {
    for (int j = 0; j < count; ++j) g[j] = load(plane + (i + j) * taps.kVectorFloats);
    if (activates) {
      Floats sums[count];
      taps.filter(i, bias, sums);
      for (int j = 0; j < count; ++j) g[j] *= silu(sums[j]).slope;
    }
    for (int j = 0; j < count; ++j)
      store(plane + (i + j) * taps.kVectorFloats, g[j] = taps.unless_padding(g[j], i + j));
  };
  const int64_t own = tile.vectors_in(tile.end - tile.start);
  for_each_group(0, own, [&](int64_t i, auto count) __attribute__((always_inline)) {
    next_x(), next_d_out();
    Floats g[count];
    form_g(i, count, g);
    for (const Floats& each : g) d_bias += each;
    for (int64_t k = 0; k < taps.width(); ++k) {
      Floats sum = g[0] * taps.input(i, k);
      for (int j = 1; j < count; ++j) sum += g[j] * taps.input(i + j, k);
      d_weights[k] += sum;
    }
  });
  d_weights[taps.width()] = d_bias;
  for_each_group(own, tile.vectors_in(reach - tile.start),
                 [&](int64_t i, auto count) __attribute__((always_inline)) {
                   Floats g[count];
                   form_g(i, count, g);
                 });
}

// Replaces a strip's samples, from the time `from` on, by their gradients.
template <class Form>
SSM_INLINE void back_to_samples(const Tile& tile, int64_t strip, int64_t from, Lookahead& next_d_x) {
  const auto taps = Taps<Form>::of_results(tile, strip, from);
  float* d_x = tile.at(tile.workspace.samples, from) + strip * tile.strip_floats();
  for_each_group(0, tile.vectors_in(tile.end - from),
                 [&](int64_t i, auto count) __attribute__((always_inline)) {
                   next_d_x();
                   Floats sums[count];
                   taps.filter(i, Floats{}, sums);
                   for (int j = 0; j < count; ++j) store(d_x + (i + j) * taps.kVectorFloats, sums[j]);
                 });
}

static void add_d_final_states(const Sequences& d_final_states, const Tile& tile, int64_t from) {
  const int64_t oldest = tile.p.length - tile.p.history();
  if (!d_final_states.data || oldest >= tile.end) return;
  float *d_samples = tile.workspace.samples, *incoming = tile.workspace.results;
  from = std::max(from, oldest);
  // Whole vectors are added, so the one in which the states begin is cleared first.
  const int64_t cleared = tile.time_in_lanes ? from - (from - tile.first_time) % kLanes : from;
  tile.clear(incoming, cleared, tile.end);
  tile.read(d_final_states, oldest, from, tile.end, incoming);
  tile.drop_foreign_states(incoming, from, tile.end);
  for (int64_t strip = 0; strip < tile.strips(); ++strip) {
    for (int64_t i = 0; i < tile.vectors_in(tile.end - cleared); ++i) {
      const int64_t offset = strip * tile.strip_floats() + i * tile.vector_floats();
      float* target = tile.at(d_samples, cleared) + offset;
      store(target, load(target) + load(tile.at(incoming, cleared) + offset));
    }
  }
}

template <class Form>
static void differentiate(const BackwardCall& call, const Floats* filter, const Tile& tile, const Box& next,
                          Floats* d_filter, bool opens_span) {
  const Problem& p = call.problem;
  const Workspace& work = tile.workspace;
  const bool owns_states = tile.start == 0 && call.d_initial_states.data;
  const int64_t from = owns_states ? tile.first_time : tile.start;
  const int64_t reach = std::min(tile.end + p.history(), p.length);
  Lookahead next_x(p.x, next), next_d_out(call.d_out, next), next_d_x(call.d_x, next);
  tile.read_samples(reach);
  tile.clear(work.results, from, tile.start);
  tile.read(call.d_out, 0, tile.start, reach, work.results);
  tile.clear(work.results, reach, tile.last_time);
  for (int64_t strip = 0; strip < tile.strips(); ++strip) {
    tile.load_weights(filter, strip);
    back_to_sums<Form>(tile, strip, reach, next_x, next_d_out);
    back_to_samples<Form>(tile, strip, from, next_d_x);
    tile.add_sums_to(d_filter, strip, opens_span);
  }
  add_d_final_states(call.d_final_states, tile, from);
  tile.write(call.d_x, 0, tile.start, tile.end, work.samples);
  if (owns_states) tile.write(call.d_initial_states, -p.history(), from, 0, work.samples);
}

// Adds each later span's sums to those of the first, and writes the totals.
static void write_d_filter(const BackwardCall& call, Floats* sums, int64_t spans) {
  const Problem& p = call.problem;
  const int64_t row = p.filter_row_vectors(), size = p.filter_vectors();
  if (spans == 0) std::fill_n(sums, size, Floats{});
  parallel_for(useful_threads(p.threads, spans * size), p.width + 1, [&](int64_t k) {
    for (int64_t span = 1; span < spans; ++span)
      for (int64_t i = k * row; i < (k + 1) * row; ++i) sums[i] += sums[span * size + i];
  });
  p.taps_of(call.d_filter).write(sums, row);
  if (call.d_filter.bias) p.bias_of(call.d_filter).write(sums + p.width * row, 0);
}

SSM_EXPORT int causal_conv1d_backward(const BackwardCall* call) {
  return status_of([&] {
    const Problem& p = call->problem;
    const Tiling tiling(p);
    prefer_huge_pages(call->d_x.data, p.elements() * element_bytes(call->d_x.dtype));
    const Memory filter = read_filter(p);
    const Memory sums = allocate(std::max<int64_t>(tiling.spans, 1) * p.filter_vectors());
    for_each_tile(tiling, [&](auto form, const Tile& tile, const Box& next, int64_t span, bool opens_span) {
      differentiate<decltype(form)>(*call, filter.get(), tile, next, &sums[span * p.filter_vectors()],
                                    opens_span);
    });
    write_d_filter(*call, sums.get(), tiling.spans);
  });
}

}  // namespace ssm::convolution
