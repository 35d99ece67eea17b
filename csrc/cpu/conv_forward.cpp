// out[t] = activation(bias + Σ weight[k]·x[t - (width - 1) + k])
//
// A thread owns whole tiles. A lane owns a channel or a time step, whichever lie side by side in x.
#include "conv_strip.h"

namespace ssm::convolution {

struct ForwardCall {
  Problem problem;
  Sequences out, final_states;
};

template <class Form>
static void convolve(const ForwardCall& call, const Floats* filter, const Tile& tile, const Box& next) {
  const Problem& p = call.problem;
  const Workspace& work = tile.workspace;
  const bool activates = p.silu;
  Lookahead next_x(p.x, next), next_out(call.out, next);
  tile.read_samples(tile.end);
  for (int64_t strip = 0; strip < tile.strips(); ++strip) {
    tile.load_weights(filter, strip);
    const auto taps = Taps<Form>::of_samples(tile, strip, tile.start);
    const Floats bias = work.weights[p.width];
    float* out = tile.at(work.results, tile.start) + strip * tile.strip_floats();
    for_each_group(0, tile.vectors_in(tile.end - tile.start),
                   [&](int64_t i, auto count) __attribute__((always_inline)) {
                     next_x(), next_out();
                     Floats sums[count];
                     taps.filter(i, bias, sums);
                     if (activates)
                       for (Floats& sum : sums) sum = silu(sum).value;
                     for (int j = 0; j < count; ++j)
                       store(out + (i + j) * taps.kVectorFloats, taps.unless_padding(sums[j], i + j));
                   });
  }
  tile.write(call.out, 0, tile.start, tile.end, work.results);

  if (call.final_states.data && tile.end == p.length) {
    const int64_t oldest = p.length - p.history();
    tile.drop_foreign_states(work.samples, oldest, p.length);
    tile.write(call.final_states, oldest, oldest, p.length, work.samples);
  }
}

SSM_EXPORT int causal_conv1d_forward(const ForwardCall* call) {
  return status_of([&] {
    const Problem& p = call->problem;
    prefer_huge_pages(call->out.data, p.elements() * element_bytes(call->out.dtype));
    const Memory filter = read_filter(p);
    for_each_tile(Tiling(p), [&](auto form, const Tile& tile, const Box& next, int64_t, bool) {
      convolve<decltype(form)>(*call, filter.get(), tile, next);
    });
  });
}

}  // namespace ssm::convolution
