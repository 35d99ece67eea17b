// h[t] = a·h[t-1] + b·u[t]        out[t] = (Re Σ C·h[t] + skip·u[t]) · silu(gate[t])
//
// A lane owns a channel and a thread owns a tile of them, walked through time a block at a time. One mode
// after another passes over the block, and forms its state only between chunks.
#include "s4d_scan.h"

namespace ssm::s4d {
namespace {

class Forward {
 public:
  explicit Forward(const ForwardCall& call)
      : call_(call), p_(call.problem), modes_(p_), h_(p_, modes_, !p_.initial_state) {}

  void run(const Task& task) {
    const Tile& tile = task.tile;
    for (int64_t row = task.first_row; row < task.end_row; ++row) {
      if (modes_.prepare<false>(task, row)) first_taps(p_, tile, modes_, taps_), h_.prepare(tile);
      h_.start(tile, p_.initial_state, row * p_.state_floats());
      for (int64_t time = 0; time < p_.length; time += kBlockSteps) {
        if (call_.checkpoints && time && time % kCheckpointSteps == 0)
          tile.write_pairs(call_.checkpoints + p_.checkpoint_offset(row, time / kCheckpointSteps), h_.states);
        const bool is_last = time + kBlockSteps >= p_.length;
        scan_block(tile, {row, tile.first, time},
                   is_last ? p_.after_row(task, row, 0) : Place{row, tile.first, time + kBlockSteps});
      }
      if (!call_.last_state) continue;
      for (int64_t slot = 0; slot < tile.slots; ++slot) h_.states[slot] = h_.restored(slot, h_.states[slot]);
      tile.write_pairs(call_.last_state + row * p_.state_floats(), h_.states);
    }
  }

 private:
  const ForwardCall& call_;
  const Problem& p_;
  Modes modes_;
  States h_;
  Floats taps_[kChunkSteps], u_[kBlockSteps], y_[kBlockSteps];
  PrefetchQueue queue_;

  void scan_block(const Tile& tile, Place at, Place next) {
    const int64_t steps = p_.steps_from(at.time), rest = steps % kChunkSteps;
    p_.block(p_.u, at).read(u_, 1);
    tile.fold(u_, steps);
    queue_.clear();
    p_.prefetch(queue_, p_.gate, at), p_.prefetch(queue_, call_.out, at), p_.prefetch(queue_, p_.u, next);
    scan<kChunkSteps>(tile, 0, steps / kChunkSteps);
    scan<1>(tile, steps - rest, rest);
    tile.fold(y_, steps);
    call_.write_gated(at, y_, u_);
  }

  template <int Steps>
  __attribute__((noinline)) void scan(const Tile& tile, int64_t first, int64_t chunks) {
    if (!chunks) return;
    convolve_inside<Steps>(taps_, u_ + first, y_ + first, chunks);
    Vector kept[kGroupSlots * kBlockChunks];
    for (int64_t slot = 0; slot < tile.slots; slot += kGroupSlots)
      h_.advance<Steps>(slot, std::min(slot + kGroupSlots, tile.slots), u_ + first, y_ + first, kept, chunks,
                        queue_);
  }
};

}  // namespace

SSM_EXPORT int s4d_conv_forward(const ForwardCall* call) {
  return status_of([&] {
    const Problem& p = call->problem;
    p.prefer_huge_pages_for(call->out);
    if (call->last_state) prefer_huge_pages(call->last_state, p.rows * p.state_floats() * sizeof(float));
    if (p.length < kChunkSteps) return run_single_steps(*call);
    Division(p, false).run<Forward>(*call);
  });
}

}  // namespace ssm::s4d
