// h[t] = a[t]·h[t-1] + b[t]·x[t]
//
// A lane owns a mode and a thread owns a task: up to 64 modes of one sequence, walked through time. The
// task's vectors are the inner loop, because they are independent and lie side by side in memory.
#include "s5_task.h"

namespace ssm::s5 {

struct ForwardCall {
  Problem problem;
  char* out;
  float *last_state, *checkpoints;
};

template <class Discretize>
static void scan(const ForwardCall& call, const Task& task, const Discretize& discretize, int64_t slot,
                 bool reverse) {
  Vector h[kTaskVectors];
  ChunkBuffer x_buffer, out_buffer;
  const int64_t vectors = task.vectors, ahead = reverse ? -kChunkSteps : kChunkSteps;
  task.read_state(task.p.initial_state, task.state_row(slot), h);
  for (int64_t i = 0; i < task.chunks; ++i) {
    const int64_t chunk = reverse ? task.chunks - 1 - i : i, steps = task.steps_in(chunk);
    task.write_state(call.checkpoints, task.checkpoint_row(slot, chunk), h);
    const Block x_block = task.chunk_of(task.p.x, task.group, chunk);
    const Block out_block = task.chunk_of(task.p.like_x(call.out, task.p.scans), slot, chunk);
    const Rows x = x_block.read(x_buffer), out = out_block.place(out_buffer);
    const Prefetcher next[] = {x_block.prefetcher(ahead), out_block.prefetcher(ahead)};
    for (int64_t j = 0; j < steps; ++j) {
      const int64_t k = reverse ? steps - 1 - j : j, time = chunk * kChunkSteps + k;
      const float scale = task.scale_at(time);
      if (task.restarts_at(time, reverse)) std::fill_n(h, vectors, Vector{});
      for (int64_t v = 0; v < vectors; ++v) {
        for (const Prefetcher& prefetch : next) prefetch(k, v);
        const Step<Floats> step = discretize(v, scale * task.mode[v].step);
        h[v] = mul_add(step.decay, h[v], step.gain * load_pairs(x[k], v));
        store_pairs(out[k], v, h[v]);
      }
    }
    out_block.write(out);
  }
  task.write_state(call.last_state, task.state_row(slot), h);
}

SSM_EXPORT int s5_scan_forward(const ForwardCall* call) {
  return status_of([&] {
    const Problem& p = call->problem;
    prefer_huge_pages(call->out, p.bytes_like_x(p.scans));
    for_each_task(p, Division(p), [&](const Task& task, const auto& discretize) {
      task.for_each_scan([&](int64_t slot, bool reverse) { scan(*call, task, discretize, slot, reverse); });
    });
  });
}

}  // namespace ssm::s5
