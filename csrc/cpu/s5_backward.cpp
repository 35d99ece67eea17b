// g[t] = d_out[t] + conj(a[t+1])·g[t+1], and from it every gradient of math/s5.h.
//
// Lanes and tasks are those of the forward kernel. A task takes its chunks last to first: it replays one from
// its checkpoint, keeping each step's sensitivities in cache, and then walks back through them. What several
// tasks contribute to is stored apart and added afterwards, in a fixed order.
#include <memory>

#include "s5_task.h"

namespace ssm::s5 {

struct BackwardCall {
  Problem problem;
  Sequence d_out;
  float *checkpoints, *d_last_state;
  char* d_x;
  float *d_Lambda, *d_step, *d_step_scale, *d_initial_state;
};

// A task's share of the gradients of Λ and step.
struct ModeSums {
  Vector Lambda[kTaskVectors];
  Floats step[kTaskVectors];

  explicit ModeSums(int64_t vectors) {
    std::fill_n(Lambda, vectors, Vector{});
    std::fill_n(step, vectors, Floats{});
  }
};

using History = Sensitivity<Floats>[kChunkSteps][kTaskVectors];

template <class Discretize>
static void replay(const BackwardCall& call, const Task& task, const Discretize& discretize, int64_t slot,
                   bool reverse, int64_t chunk, History& history) {
  Vector h[kTaskVectors];
  ChunkBuffer x_buffer;
  const int64_t vectors = task.vectors, steps = task.steps_in(chunk),
                ahead = reverse ? kChunkSteps : -kChunkSteps;
  task.read_state(call.checkpoints, task.checkpoint_row(slot, chunk), h);
  const Block x_block = task.chunk_of(task.p.x, task.group, chunk);
  const Rows x = x_block.read(x_buffer);
  const Prefetcher next[] = {
      x_block.prefetcher(ahead), task.chunk_of(call.d_out, slot, chunk).prefetcher(ahead),
      task.chunk_of(task.p.like_x(call.d_x, task.p.groups), task.group, chunk).prefetcher(ahead)};
  for (int64_t j = 0; j < steps; ++j) {
    const int64_t k = reverse ? steps - 1 - j : j, time = chunk * kChunkSteps + k;
    const float scale = task.scale_at(time);
    if (task.restarts_at(time, reverse)) std::fill_n(h, vectors, Vector{});
    for (int64_t v = 0; v < vectors; ++v) {
      // This loop has the arithmetic to hide all of the next chunk's traffic.
      for (const Prefetcher& prefetch : next) prefetch(k, v);
      const Floats delta = scale * task.mode[v].step;
      history[k][v] =
          step_with_sensitivity(task.mode[v], delta, discretize(v, delta), load_pairs(x[k], v), h[v]);
    }
  }
}

// `d_scale` is this block's (length, groups) sums at the task's group, or null.
static void walk_back(const BackwardCall& call, const Task& task, int64_t slot, bool reverse, int64_t chunk,
                      const History& history, Vector* g, ModeSums& totals, float* d_scale) {
  ChunkBuffer d_out_buffer, d_x_buffer;
  const int64_t vectors = task.vectors, steps = task.steps_in(chunk);
  const bool adds = slot != task.first_scan;  // to what the other direction left
  const Rows d_out = task.chunk_of(call.d_out, slot, chunk).read(d_out_buffer);
  const Block d_x_block = task.chunk_of(task.p.like_x(call.d_x, task.p.groups), task.group, chunk);
  const Rows d_x = adds ? d_x_block.read(d_x_buffer) : d_x_block.place(d_x_buffer);
  // Summing each chunk apart keeps rounding small on long sequences.
  ModeSums sums(vectors);
  for (int64_t j = 0; j < steps; ++j) {
    const int64_t k = reverse ? j : steps - 1 - j, time = chunk * kChunkSteps + k;
    const float scale = task.scale_at(time);
    Floats d_token{};
    for (int64_t v = 0; v < vectors; ++v) {
      const Sensitivity<Floats>& step = history[k][v];
      const Vector d_h = g[v] + load_pairs(d_out[k], v), d_input = conj_mul(step.gain, d_h);
      store_pairs(d_x[k], v, adds ? d_input + load_pairs(d_x[k], v) : d_input);
      const Floats d_delta = conj_mul(d_h, step.to_delta).re;
      d_token += d_delta * task.mode[v].step;
      sums.step[v] += d_delta * scale;
      sums.Lambda[v] = mul_add(conj(step.to_Lambda), d_h, sums.Lambda[v]);
      g[v] = conj_mul(step.decay, d_h);
    }
    if (task.restarts_at(time, reverse)) std::fill_n(g, vectors, Vector{});
    if (d_scale)
      d_scale[time * task.p.groups] = sum_lanes(d_token) + (adds ? d_scale[time * task.p.groups] : 0.0f);
  }
  d_x_block.write(d_x);
  for (int64_t v = 0; v < vectors; ++v) {
    totals.Lambda[v] = totals.Lambda[v] + sums.Lambda[v];
    totals.step[v] += sums.step[v];
  }
}

// total[i] = Σ parts[part][i], for `count` contiguous parts of `size` floats.
static void add_parts(const float* parts, int64_t count, int64_t size, float* total) {
  constexpr int64_t kWidth = 256;
  for (int64_t first = 0; first < size; first += kWidth) {
    const int64_t width = std::min(kWidth, size - first);
    double sums[kWidth];
    std::fill_n(sums, width, 0.0);
    for (int64_t part = 0; part < count; ++part) {
      for (int64_t i = 0; i < width; ++i) sums[i] += parts[part * size + first + i];
    }
    std::copy_n(sums, width, total + first);
  }
}

static void backward(const BackwardCall& call) {
  const Problem& p = call.problem;
  const Division division(p);
  const int64_t all_modes = p.groups * p.state, tokens = p.step_scale ? p.length * p.groups : 0;
  const std::unique_ptr<float[]> parts(new float[p.batch * (3 * all_modes + division.blocks * tokens)]);
  float* const Lambda_parts = parts.get();                           // (batch, groups, state, 2)
  float* const step_parts = Lambda_parts + p.batch * 2 * all_modes;  // (batch, groups, state)
  float* const scale_parts = step_parts + p.batch * all_modes;       // (batch, blocks, length, groups)
  prefer_huge_pages(call.d_x, p.bytes_like_x(p.groups));

  for_each_task(p, division, [&](const Task& task, const auto& discretize) {
    ModeSums totals(task.vectors);
    float* d_scale =
        tokens ? scale_parts + (task.batch * division.blocks + task.block) * tokens + task.group : nullptr;
    task.for_each_scan([&](int64_t slot, bool reverse) {
      History history;
      Vector g[kTaskVectors];
      task.read_state(call.d_last_state, task.state_row(slot), g);
      for (int64_t i = 0; i < task.chunks; ++i) {
        const int64_t chunk = reverse ? i : task.chunks - 1 - i;
        replay(call, task, discretize, slot, reverse, chunk, history);
        walk_back(call, task, slot, reverse, chunk, history, g, totals, d_scale);
      }
      task.write_state(call.d_initial_state, task.state_row(slot), g);
    });
    const int64_t row = task.batch * p.groups + task.group;
    task.write_state(Lambda_parts, row, totals.Lambda);
    std::memcpy(step_parts + row * p.state + task.first_mode, totals.step, task.modes * sizeof(float));
  });

  add_parts(Lambda_parts, p.batch, 2 * all_modes, call.d_Lambda);
  add_parts(step_parts, p.batch, all_modes, call.d_step);
  for (int64_t batch = 0; tokens && batch < p.batch; ++batch) {
    add_parts(scale_parts + batch * division.blocks * tokens, division.blocks, tokens,
              call.d_step_scale + batch * tokens);
  }
}

SSM_EXPORT int s5_scan_backward(const BackwardCall* call) {
  return status_of([&] { backward(*call); });
}

}  // namespace ssm::s5
