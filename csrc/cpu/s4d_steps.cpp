// h ← a·h + b·u[t]        out[t] = (Re Σ C·h + skip·u[t]) · silu(gate[t]),   for fewer steps than a chunk has
//
// Such a call is mostly its discretisation and the traffic of its states. So here a lane owns a mode, which
// leaves the states as they lie in memory, and the hold is S5's, in float32. A thread owns a tile of
// channels.
#include "rows.h"
#include "s4d_scan.h"

#include "../math/s5.h"

namespace ssm::s4d {
namespace {

class SingleSteps {
 public:
  explicit SingleSteps(const ForwardCall& call)
      : call_(call),
        p_(call.problem),
        vectors_(ceil_div(p_.modes, kLanes)),
        modes_(kLanes * vectors_),
        buffer_(kLanes * vectors_ * 2 * kLanes) {}

  void run(const Task& task) {
    const Tile& tile = task.tile;
    const Floats skip = p_.skip ? tile.read_values(p_.skip) : Floats{};
    for (int64_t row = task.first_row; row < task.end_row; ++row) {
      const Floats step = tile.read_values(p_.step + p_.step_offset(row));
      if (row == task.first_row || std::memcmp(&step, &step_, sizeof step)) discretize(tile, step);
      const Place at{row, tile.first, 0};
      Floats u[kChunkSteps], y[kChunkSteps], terms[kChunkSteps][kLanes];
      if (p_.length) p_.block(p_.u, at).read(u, 1);
      for (int64_t t = 0; t < p_.length; ++t)
        std::fill(terms[t] + tile.channels, terms[t] + kLanes, Floats{});
      p_.length == 1 ? advance(tile, row, u, terms, 1) : advance(tile, row, u, terms, p_.length);
      for (int64_t t = 0; t < p_.length; ++t) y[t] = sum_lanes_of_each(terms[t]) + skip * u[t];
      if (p_.length) call_.write_gated(at, y, u);
    }
  }

 private:
  struct Held {
    Vector decay, gain, C;
  };

  const ForwardCall& call_;
  const Problem& p_;
  const int64_t vectors_;  // of each channel
  const Scratch<Held> modes_;
  const Scratch<float> buffer_;  // for pairs that do not fill whole vectors
  Floats step_;

  Rows buffer() const { return {buffer_, 2 * kLanes * vectors_}; }

  Block pairs(const Tile& tile, const float* tensor, int64_t row) const {
    char* data = tile.pairs(tensor + row * p_.state_floats()).data;
    return {data, DType::kFloat32, tile.channels, p_.modes, 2 * p_.modes, 2, 1};
  }

  void discretize(const Tile& tile, Floats step) {
    step_ = step;
    const Rows A = pairs(tile, p_.A, 0).read(buffer());
    for (int64_t channel = 0; channel < tile.channels; ++channel) {
      const Floats delta = splat(step_[channel]);
      for (int64_t v = 0; v < vectors_; ++v) {
        const auto held =
            s5::ZeroOrderHold::discretize(s5::make_mode(load_pairs(A[channel], v), delta), delta);
        Held& mode = modes_[channel * vectors_ + v];
        mode.decay = held.decay, mode.gain = held.gain;
      }
    }
    const Rows C = pairs(tile, p_.C, 0).read(buffer());
    for (int64_t channel = 0; channel < tile.channels; ++channel)
      for (int64_t v = 0; v < vectors_; ++v) modes_[channel * vectors_ + v].C = load_pairs(C[channel], v);
  }

  // The lanes of terms[t][channel] add up to Re Σ C·h.
  SSM_INLINE void advance(const Tile& tile, int64_t row, const Floats* u, Floats (*terms)[kLanes],
                          int64_t steps) {
    const Block first = p_.initial_state ? pairs(tile, p_.initial_state, row) : Block{};
    const Block last = call_.last_state ? pairs(tile, call_.last_state, row) : Block{};
    const Rows source = first.data ? first.read(buffer()) : buffer();
    const Rows target = last.data ? last.place(buffer()) : buffer();
    const Prefetcher next_row[] = {first.prefetcher(p_.channels), last.prefetcher(p_.channels)};
    // Copied, because a store through `target` could change a member as far as the compiler knows.
    const Held* mode = modes_;
    const int64_t vectors = vectors_, channels = tile.channels;
    const bool from_rest = !first.data, keeps_state = last.data;
    for (int64_t channel = 0; channel < channels; ++channel) {
      Floats sums[kChunkSteps];
      for (int64_t t = 0; t < steps; ++t) sums[t] = Floats{};
      for (int64_t v = 0; v < vectors; ++v, ++mode) {
        Vector h{};
        if (!from_rest) h = load_pairs(source[channel], v), next_row[0](channel, v);
        for (int64_t t = 0; t < steps; ++t) {
          h = mul_add(mode->decay, h, mode->gain * splat(u[t][channel]));
          sums[t] += (mode->C * h).re;
        }
        if (keeps_state) store_pairs(target[channel], v, h), next_row[1](channel, v);
      }
      for (int64_t t = 0; t < steps; ++t) terms[t][channel] = sums[t];
    }
    if (last.data) last.write(target);
  }
};

}  // namespace

void run_single_steps(const ForwardCall& call) { Division(call.problem, false).run<SingleSteps>(call); }

}  // namespace ssm::s4d
