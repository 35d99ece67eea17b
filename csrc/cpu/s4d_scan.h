// What the two passes of S4D's chunked scan share.
//
// The state h runs forward: the input enters it through b, and it exits to the next output through C·a. Its
// adjoint μ is the same recurrence on reversed time, with the two factors exchanged. Samples in one chunk
// meet through the filter's first taps instead.
#pragma once

#include "exp2.h"
#include "s4d_chunks.h"
#include "strided.h"

#include "../math/activations.h"

namespace ssm::s4d {

constexpr int64_t kCheckpointSteps = 1024;

// One block of one row, for the tile that starts at `channel`.
struct Place {
  int64_t row, channel, time;
};

struct Problem : System {
  Strided<3> u, gate;  // (batch, channels, length)
  const float *skip, *initial_state;

  int64_t stretches() const { return std::max<int64_t>(1, ceil_div(length, kCheckpointSteps)); }
  int64_t steps_from(int64_t time) const { return std::min<int64_t>(kBlockSteps, length - time); }

  // Of the state before any stretch but the first.
  int64_t checkpoint_offset(int64_t row, int64_t stretch) const {
    return (row * (stretches() - 1) + stretch - 1) * state_floats();
  }

  // A row of the matrix is a step.
  Matrix block(const Strided<3>& tensor, Place at) const {
    const int64_t count = std::min<int64_t>(kLanes, channels - at.channel);
    return tensor.rectangle(count, steps_from(at.time), at.row, at.channel, at.time).transposed();
  }

  // Where a thread most likely goes when it has finished a row.
  Place after_row(const Task& task, int64_t row, int64_t time) const {
    if (row + 1 < task.end_row) return {row + 1, task.tile.first, time};
    return {task.first_row, task.tile.first + kLanes, time};
  }

  void prefetch(PrefetchQueue& queue, const Strided<3>& tensor, Place at) const {
    if (tensor.data && at.channel < channels) queue.add(block(tensor, at), false);
  }

  void prefer_huge_pages_for(const Strided<3>& tensor) const {
    if (tensor.data) prefer_huge_pages(tensor.data, rows * channels * length * element_bytes(tensor.dtype));
  }
};

struct ForwardCall {
  Problem problem;
  Strided<3> out;
  float *last_state, *checkpoints;

  // Overwrites `y` and a `spare` buffer of its size.
  void write_gated(Place at, Floats* y, Floats* spare) const {
    if (problem.gate.data) {
      const Matrix gate = problem.block(problem.gate, at);
      gate.read(spare, 1);
      for (int64_t i = 0; i < gate.rows; ++i) y[i] *= silu(spare[i]).value;
    }
    problem.block(out, at).write(y, 1);
  }
};

// The forward pass of a sequence that is shorter than a chunk.
void run_single_steps(const ForwardCall& call);

// The filter's taps inside a chunk, with the skip term in the first.
inline void first_taps(const Problem& p, const Tile& tile, const Modes& modes, Floats* taps) {
  Floats sums[kChunkSteps] = {p.skip ? tile.read_values(p.skip) : Floats{}};
  for (int64_t slot = 0; slot < tile.slots; ++slot) {
    const Vector weight = modes.C[slot] * modes[slot].gain;
    sums[0] += weight.re;
    if (p.length < kChunkSteps) continue;
    SSM_UNROLL for (int k = 1; k < kChunkSteps; ++k) sums[k] += (weight * modes[slot].power(k)).re;
  }
  std::copy_n(sums, kChunkSteps, taps);
}

// The states of a tile's modes, or their adjoints. From rest they are held divided by the entry's factor,
// which saves a tenth of the work. A state that is given cannot be, since that factor may be zero.
template <Vector Mode::* Entry, Vector Mode::* Exit>
class Recurrence {
 public:
  const Scratch<Vector> states;

  Recurrence(const Problem& p, const Modes& modes, bool from_rest)
      : states(p.modes), p_(p), modes_(modes), responses_(p.modes), from_rest_(from_rest) {}

  // Follows a change of the modes' tables.
  void prepare(const Tile& tile) {
    for (int64_t slot = 0; slot < tile.slots; ++slot)
      responses_[slot].set(modes_[slot], restored(slot, modes_[slot].*Exit), p_.length);
  }

  // From a tensor of pairs, or from zero if it is null.
  void start(const Tile& tile, const float* tensor, int64_t offset) {
    if (tensor) return tile.read_pairs(tensor + offset, states);
    std::fill_n(&states[0], tile.slots, Vector{});
  }

  // The true value of something that is linear in the held states.
  SSM_INLINE Vector restored(int64_t slot, Vector held) const {
    return from_rest_ ? modes_[slot].*Entry * held : held;
  }

  // Passes the modes from `first` up to `end` over x, leaves each one's state before every chunk in `kept`,
  // and adds their output to y, if given.
  template <int Steps, class Samples>
  SSM_INLINE void advance(int64_t first, int64_t end, Samples x, Floats* y, Vector* kept, int64_t chunks,
                          PrefetchQueue& queue) {
    for (int64_t slot = first; slot < end; ++slot) {
      const Mode& mode = modes_[slot];
      Vector *own = kept + (slot - first) * chunks, state = states[slot];
      state = from_rest_ ? take_inputs<Steps>(mode, nullptr, state, x, own, chunks, queue)
                         : take_inputs<Steps>(mode, &(mode.*Entry), state, x, own, chunks, queue);
      // Each chunk has repeated the rounding error of its decay. Undone here, it cannot build up.
      states[slot] = Steps > 1 ? state + mode.drift * splat(chunks) * state : state;
    }
    if (y) give_outputs<Steps>(responses_ + first, kept, end - first, y, chunks, queue);
  }

 private:
  const Problem& p_;
  const Modes& modes_;
  const Scratch<Response> responses_;
  const bool from_rest_;
};

using States = Recurrence<&Mode::gain, &Mode::readout>;
using Adjoints = Recurrence<&Mode::readout, &Mode::gain>;

}  // namespace ssm::s4d
