// K[t] = Re Σ C·b·a^t
//
// A lane owns a channel and a thread owns a tile of them. A power is the product of the one at its block's
// start, which is carried in double precision, and of at most a block's worth of float32 factors.
#include "s4d_chunks.h"
#include "strided.h"

namespace ssm::s4d {
namespace {

struct FilterCall {
  System system;
  Strided<3> taps;  // (filters, channels, length): the filter, or its gradient
  float *d_A, *d_C, *d_step;
};

// a^t at the start of each block in turn.
class BlockPowers {
 public:
  explicit BlockPowers(int64_t modes) : powers_(modes), factors_(modes) {}

  void start(const Modes& modes, int64_t slots) {
    for (int64_t slot = 0; slot < slots; ++slot) {
      powers_[slot] = Precise::of(modes[slot].power(0));
      factors_[slot] = modes.decays[slot].squared(kBlockDoublings);
    }
  }

  SSM_INLINE Vector next(int64_t slot) {
    const Precise power = powers_[slot];
    powers_[slot] = power * factors_[slot];
    return power.rounded();
  }

 private:
  const Scratch<Precise> powers_, factors_;
};

Matrix block_of(const FilterCall& call, const Tile& tile, int64_t row, int64_t time) {
  const int64_t steps = std::min<int64_t>(kBlockSteps, call.system.length - time);
  return call.taps.rectangle(tile.channels, steps, row, tile.first, time).transposed();
}

class Generator {
 public:
  explicit Generator(const FilterCall& call)
      : call_(call), modes_(call.system), powers_(call.system.modes), responses_(call.system.modes) {}

  void run(const Task& task) {
    for (int64_t row = task.first_row; row < task.end_row; ++row) {
      modes_.prepare<false>(task, row);
      powers_.start(modes_, task.tile.slots);
      for (int64_t slot = 0; slot < task.tile.slots; ++slot)
        responses_[slot].set(modes_[slot], modes_.C[slot] * modes_[slot].gain, call_.system.length);
      for (int64_t time = 0; time < call_.system.length; time += kBlockSteps)
        generate(task.tile, block_of(call_, task.tile, row, time));
    }
  }

 private:
  const FilterCall& call_;
  Modes modes_;
  BlockPowers powers_;
  const Scratch<Response> responses_;
  PrefetchQueue queue_;

  template <int Steps>
  SSM_INLINE void add_group(int64_t first, int64_t slots, Vector* powers, Floats* taps, int64_t chunks) {
    Vector kept[kGroupSlots * kBlockChunks];
    Vector factors[kGroupSlots];
    SSM_UNROLL for (int i = 0; i < kGroupSlots; ++i) factors[i] =
        i < slots ? modes_[first + i].power(Steps) : Vector{};
    // The modes are the inner loop, so that their products do not wait for each other.
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      SSM_UNROLL for (int i = 0; i < kGroupSlots; ++i) {
        kept[i * chunks + chunk] = powers[i];
        powers[i] = powers[i] * factors[i];
      }
    }
    give_outputs<Steps>(responses_ + first, kept, slots, taps, chunks, queue_);
  }

  void generate(const Tile& tile, const Matrix& block) {
    Floats taps[kBlockSteps];
    std::fill_n(taps, block.rows, Floats{});
    const int64_t chunks = block.rows / kChunkSteps, rest = block.rows % kChunkSteps;
    queue_.clear(), queue_.add(block, false);
    for (int64_t first = 0; first < tile.slots; first += kGroupSlots) {
      const int64_t slots = std::min(kGroupSlots, tile.slots - first);
      Vector powers[kGroupSlots];
      SSM_UNROLL for (int i = 0; i < kGroupSlots; ++i) powers[i] =
          i < slots ? powers_.next(first + i) : Vector{};
      if (chunks) add_group<kChunkSteps>(first, slots, powers, taps, chunks);
      if (rest) add_group<1>(first, slots, powers, taps + chunks * kChunkSteps, rest);
    }
    tile.fold(taps, block.rows);
    block.write(taps, 1);
  }
};

// Evaluates Σ g[t]·a^t and Σ t·g[t]·a^t for the filter's gradient g, inside a block by Horner's rule.
class Differentiator {
 public:
  Differentiator(const FilterCall& call, const GradientTargets& targets)
      : call_(call),
        modes_(call.system),
        powers_(call.system.modes),
        gradients_(call.system, targets),
        sums_(2 * call.system.modes) {}

  void run(const Task& task) {
    const Tile& tile = task.tile;
    gradients_.start(task);
    for (int64_t row = task.first_row; row < task.end_row; ++row) {
      modes_.prepare<true>(task, row);
      powers_.start(modes_, tile.slots);
      std::fill_n(&sums_[0], 2 * tile.slots, Vector{});
      for (int64_t time = 0; time < call_.system.length; time += kBlockSteps) evaluate(tile, row, time);
      gradients_.add(task, row, modes_, [&](int64_t slot) {
        return filter_derivatives(modes_.C[slot], modes_[slot].gain, sums_[2 * slot], sums_[2 * slot + 1]);
      });
    }
    gradients_.write(task);
  }

 private:
  const FilterCall& call_;
  Modes modes_;
  BlockPowers powers_;
  ModeGradients gradients_;
  const Scratch<Vector> sums_;
  PrefetchQueue queue_;

  void evaluate(const Tile& tile, int64_t row, int64_t time) {
    const Matrix block = block_of(call_, tile, row, time);
    const int64_t steps = block.rows, chunks = steps / kChunkSteps, rest = steps % kChunkSteps;
    Floats g[2][kBlockSteps];
    block.read(g[0], 1);
    tile.fold(g[0], steps);
    for (int64_t i = 0; i < steps; ++i) g[1][i] = g[0][i] * float(time + i);
    queue_.clear();
    if (time + steps < call_.system.length) queue_.add(block_of(call_, tile, row, time + steps), false);
    for (int64_t slot = 0; slot < tile.slots; ++slot) {
      const Vector power = powers_.next(slot);
      for (int i = 0; i < 2; ++i) {
        const Reversed x{g[i] + steps};
        Vector sum = take_inputs<1>(modes_[slot], nullptr, Vector{}, x, nullptr, rest, queue_);
        if (chunks)
          sum = take_inputs<kChunkSteps>(modes_[slot], nullptr, sum, x + rest, nullptr, chunks, queue_);
        sums_[2 * slot + i] = mul_add(power, sum, sums_[2 * slot + i]);
      }
    }
  }
};

}  // namespace

SSM_EXPORT int s4d_kernel_forward(const FilterCall* call) {
  return status_of([&] {
    const System& p = call->system;
    prefer_huge_pages(call->taps.data, p.rows * p.channels * p.length * sizeof(float));
    Division(p, false).run<Generator>(*call);
  });
}

SSM_EXPORT int s4d_kernel_backward(const FilterCall* call) {
  return status_of([&] {
    const Division division(call->system, true);
    const GradientTargets targets(call->system, division.slices, call->d_A, call->d_C, call->d_step);
    division.run<Differentiator>(*call, targets);
    targets.finish();
  });
}

}  // namespace ssm::s4d
