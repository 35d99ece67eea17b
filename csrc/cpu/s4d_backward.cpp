// The gradients of s4d_forward.cpp. With g = d_out·silu(gate), and h and μ entering a chunk of T steps from
// its two ends, the chunk's part of the loss is the real part of
//
//   Σ K[j-i]·g[j]·u[i]  +  C·Σ a^(j+1)·g[j]·h  +  b·Σ a^k·u[T-1-k]·μ  +  a^T·h·μ
//
// So it is enough to sum g[j]·u[i], g[j]·h, u[T-1-k]·μ and h·μ over the chunks, and to differentiate once.
//
// A lane owns a channel and a thread owns a tile of them. It takes the stretches between checkpoints from
// the last to the first: forward for the states and the gate's gradient, then back for the adjoints.
#include "s4d_scan.h"

namespace ssm::s4d {
namespace {

struct BackwardCall {
  Problem problem;
  Strided<3> d_out, d_u, d_gate;
  const float *checkpoints, *d_last_state;
  float *d_A, *d_C, *d_step, *d_skip, *d_initial_state;
};

// A mode's sums over chunks.
struct Sums {
  Vector g_h[kChunkSteps], u_mu[kChunkSteps], h_mu, h_mu_of_single_steps;
};

class Backward {
 public:
  Backward(const BackwardCall& call, const GradientTargets& targets, const SliceSums& d_skip)
      : call_(call),
        p_(call.problem),
        d_skip_(d_skip),
        stretch_steps_(std::min(p_.length, kCheckpointSteps)),
        modes_(p_),
        gradients_(p_, targets),
        h_(p_, modes_, !p_.initial_state),
        mu_(p_, modes_, !call.d_last_state),
        sums_(p_.modes),
        kept_((stretch_steps_ / kChunkSteps + p_.length % kChunkSteps) * Tile(p_, 0).slots),
        u_(stretch_steps_),
        g_(stretch_steps_) {}

  void run(const Task& task) {
    const Tile& tile = task.tile;
    Floats d_skip{};
    gradients_.start(task);
    for (int64_t row = task.first_row; row < task.end_row; ++row) {
      if (modes_.prepare<true>(task, row))
        first_taps(p_, tile, modes_, taps_), h_.prepare(tile), mu_.prepare(tile);
      if (p_.step_for_each_row || row == task.first_row) {
        std::fill_n(&sums_[0], tile.slots, Sums{});
        std::fill_n(d_taps_, kChunkSteps, Floats{});
      }
      run_row(task, row);
      if (p_.step_for_each_row || row + 1 == task.end_row) {
        gradients_.add(task, row, modes_, [&](int64_t slot) { return derivatives(slot); });
        d_skip += d_taps_[0];
      }
    }
    gradients_.write(task);
    if (call_.d_skip) tile.write_values(d_skip_.of(task.slice), d_skip);
  }

 private:
  const BackwardCall& call_;
  const Problem& p_;
  const SliceSums& d_skip_;
  const int64_t stretch_steps_;
  Modes modes_;
  ModeGradients gradients_;
  States h_;
  Adjoints mu_;
  const Scratch<Sums> sums_;
  const Scratch<Vector> kept_;   // h before each chunk of a stretch
  const Scratch<Floats> u_, g_;  // of the same stretch
  Floats taps_[kChunkSteps], d_taps_[kChunkSteps];
  Floats y_[kBlockSteps], slope_[kBlockSteps];
  PrefetchQueue queue_;

  void run_row(const Task& task, int64_t row) {
    const Tile& tile = task.tile;
    const int64_t state_offset = row * p_.state_floats(), last_stretch = p_.stretches() - 1;
    mu_.start(tile, call_.d_last_state, state_offset);
    for (int64_t slot = 0; slot < tile.slots; ++slot) mu_.states[slot] = conj(mu_.states[slot]);
    for (int64_t stretch = last_stretch; stretch >= 0; --stretch) {
      if (stretch)
        h_.start(tile, call_.checkpoints, p_.checkpoint_offset(row, stretch));
      else
        h_.start(tile, p_.initial_state, state_offset);
      const int64_t start = stretch * kCheckpointSteps;
      run_stretch(tile, {row, tile.first, start},
                  stretch ? Place{row, tile.first, start - kCheckpointSteps}
                          : p_.after_row(task, row, last_stretch * kCheckpointSteps));
    }
    if (!call_.d_initial_state) return;
    for (int64_t slot = 0; slot < tile.slots; ++slot)
      mu_.states[slot] = conj(mu_.restored(slot, mu_.states[slot]));
    tile.write_pairs(call_.d_initial_state + state_offset, mu_.states);
  }

  void run_stretch(const Tile& tile, Place start, Place next_stretch) {
    const int64_t blocks = ceil_div(std::min(kCheckpointSteps, p_.length - start.time), kBlockSteps);
    const auto place = [&](int64_t block) {
      return Place{start.row, start.channel, start.time + block * kBlockSteps};
    };
    for (int64_t block = 0; block < blocks; ++block) {
      queue_.clear(), p_.prefetch(queue_, call_.d_gate, place(block));
      if (block + 1 < blocks) prefetch_inputs(place(block + 1));
      forward_block(tile, place(block));
    }
    for (int64_t block = blocks - 1; block >= 0; --block) {
      queue_.clear(), p_.prefetch(queue_, call_.d_u, place(block));
      // Going back needs little from memory, so it fetches for the next stretch too.
      const Place later{next_stretch.row, next_stretch.channel, next_stretch.time + block * kBlockSteps};
      if (later.time < p_.length) prefetch_inputs(later);
      backward_block(tile, place(block));
    }
  }

  void prefetch_inputs(Place at) {
    p_.prefetch(queue_, p_.u, at), p_.prefetch(queue_, call_.d_out, at), p_.prefetch(queue_, p_.gate, at);
  }

  // A block's states lie mode by mode: those of its whole chunks, and after them those of its single steps.
  Vector* kept_at(const Tile& tile, int64_t offset) const {
    return kept_ + offset / kChunkSteps * tile.slots;
  }

  void forward_block(const Tile& tile, Place at) {
    const int64_t steps = p_.steps_from(at.time), rest = steps % kChunkSteps, whole = steps - rest;
    const int64_t offset = at.time % kCheckpointSteps;
    Floats *u = u_ + offset, *g = g_ + offset;
    p_.block(p_.u, at).read(u, 1);
    p_.block(call_.d_out, at).read(g, 1);
    if (p_.gate.data) {
      p_.block(p_.gate, at).read(slope_, 1);
      for (int64_t i = 0; i < steps; ++i) {
        const Activation<Floats> gate = silu(slope_[i]);
        slope_[i] = g[i] * gate.slope, g[i] *= gate.value;
      }
    }
    tile.fold(u, steps), tile.fold(g, steps);
    scan_states<kChunkSteps>(tile, offset, y_, whole / kChunkSteps);
    scan_states<1>(tile, offset + whole, y_ + whole, rest);
    if (!p_.gate.data) return;
    tile.fold(y_, steps);
    for (int64_t i = 0; i < steps; ++i) y_[i] *= slope_[i];
    p_.block(call_.d_gate, at).write(y_, 1);
  }

  void backward_block(const Tile& tile, Place at) {
    const int64_t steps = p_.steps_from(at.time), rest = steps % kChunkSteps, whole = steps - rest;
    const int64_t offset = at.time % kCheckpointSteps;
    scan_adjoints<1>(tile, offset + whole, y_, rest);
    scan_adjoints<kChunkSteps>(tile, offset, y_ + rest, whole / kChunkSteps);
    tile.fold(y_, steps);
    p_.block(call_.d_u, at).write(y_ + steps - 1, -1);
  }

  template <int Steps>
  __attribute__((noinline)) void scan_states(const Tile& tile, int64_t offset, Floats* y, int64_t chunks) {
    if (!chunks) return;
    const Floats *u = u_ + offset, *g = g_ + offset;
    Vector* kept = kept_at(tile, offset);
    if (!p_.gate.data) y = nullptr;  // Only the gate's gradient needs the output.
    correlate_inside<Steps>(u, g, d_taps_, chunks);
    if (y) convolve_inside<Steps>(taps_, u, y, chunks);
    for (int64_t slot = 0; slot < tile.slots;) {
      const int64_t end = std::min(slot + kGroupSlots, tile.slots);
      h_.advance<Steps>(slot, end, u, y, kept, chunks, queue_);
      for (; slot < end; ++slot, kept += chunks) correlate<Steps>(kept, g, nullptr, sums_[slot].g_h, chunks);
    }
  }

  // Leaves d_u in reversed time.
  template <int Steps>
  __attribute__((noinline)) void scan_adjoints(const Tile& tile, int64_t offset, Floats* d_u,
                                               int64_t chunks) {
    if (!chunks) return;
    const Reversed u{u_ + offset + chunks * Steps}, g{g_ + offset + chunks * Steps};
    const Vector* kept = kept_at(tile, offset);
    Vector adjoints[kGroupSlots * kBlockChunks];
    convolve_inside<Steps>(taps_, g, d_u, chunks);
    for (int64_t slot = 0; slot < tile.slots;) {
      const int64_t end = std::min(slot + kGroupSlots, tile.slots);
      mu_.advance<Steps>(slot, end, g, d_u, adjoints, chunks, queue_);
      for (const Vector* own = adjoints; slot < end; ++slot, own += chunks, kept += chunks) {
        Vector& h_mu = Steps == 1 ? sums_[slot].h_mu_of_single_steps : sums_[slot].h_mu;
        h_mu = h_mu + correlate<Steps>(own, u, kept, sums_[slot].u_mu, chunks);
      }
    }
  }

  Derivatives<Floats> derivatives(int64_t slot) const {
    const Mode& mode = modes_[slot];
    const Sums& sums = sums_[slot];
    // Σ c[k]·a^k and Σ k·c[k]·a^k.
    struct Series {
      Vector sum, moment;
      SSM_INLINE void add(int k, Vector term) { sum = sum + term, moment = moment + term * splat(k); }
    } inside{}, g_h{}, u_mu{};
    const bool has_chunks = p_.length >= kChunkSteps;
    for (int k = 0; k < (has_chunks ? kChunkSteps : 1); ++k) {
      inside.add(k, mode.power(k) * d_taps_[k]);
      g_h.add(k + 1, mode.power(k + 1) * sums.g_h[k]);
      u_mu.add(k, mode.power(k) * sums.u_mu[k]);
    }
    Vector h_mu = mode.power(1) * sums.h_mu_of_single_steps;
    if (has_chunks) h_mu = mul_add(mode.power(kChunkSteps) * splat(kChunkSteps), sums.h_mu, h_mu);

    const Vector C = modes_.C[slot];
    const Derivatives<Floats> d = filter_derivatives(C, mode.gain, inside.sum, inside.moment);
    const Vector with_h = h_.restored(slot, C * g_h.moment + mu_.restored(slot, h_mu));
    return {d.by_C + h_.restored(slot, g_h.sum), d.by_gain + mu_.restored(slot, u_mu.sum),
            d.by_exponent + with_h + mode.gain * mu_.restored(slot, u_mu.moment)};
  }
};

}  // namespace

SSM_EXPORT int s4d_conv_backward(const BackwardCall* call) {
  return status_of([&] {
    const Problem& p = call->problem;
    p.prefer_huge_pages_for(call->d_u), p.prefer_huge_pages_for(call->d_gate);
    const Division division(p, true);
    const GradientTargets targets(p, division.slices, call->d_A, call->d_C, call->d_step);
    const SliceSums d_skip(call->d_skip, p.channels, division.slices);
    division.run<Backward>(*call, targets, d_skip);
    targets.finish(), d_skip.finish();
  });
}

}  // namespace ssm::s4d
