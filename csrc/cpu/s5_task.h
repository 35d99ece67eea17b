// The arguments of the S5 kernels, and how their work is divided into tasks.
#pragma once

#include "lanes.h"
// After lanes.h, which it builds on.
#include "../math/s5.h"
#include "rows.h"
#include "runtime.h"

namespace ssm::s5 {

using Vector = Complex<Floats>;

// The steps between checkpoints; CHECKPOINT_STEPS in ssmkernels/ops/s5_scan/native.py.
constexpr int64_t kChunkSteps = 16;
// The most modes of one task. A chunk's sensitivities then take 32 KB, which fits in L1.
constexpr int64_t kTaskModes = 64;
constexpr int64_t kTaskVectors = kTaskModes / kLanes;

// A (batch, length, slots, state, 2) tensor. Slots are groups for inputs and scans for outputs.
struct Sequence {
  char* data;
  DType dtype;
  int64_t batch_stride, time_stride, slot_stride, mode_stride, part_stride;
};

// `Problem` of ssmkernels/ops/s5_scan/problem.py, field by field as native.py packs it.
struct Problem {
  int64_t threads, batch, length, groups, scans, state, bilinear;
  const uint8_t* directions;  // for each group: 1 forward, 2 backward, 3 both
  Sequence x;
  float *Lambda, *step, *step_scale, *initial_state;
  const int64_t* seq_idx;

  // A contiguous tensor like x, with `slots` slots.
  Sequence like_x(char* data, int64_t slots) const {
    return {data, x.dtype, length * slots * state * 2, slots * state * 2, state * 2, 2, 1};
  }

  int64_t bytes_like_x(int64_t slots) const {
    return batch * length * slots * state * 2 * element_bytes(x.dtype);
  }
};

// Room for one chunk of a tensor that cannot be used in place.
struct ChunkBuffer {
  alignas(64) float data[kChunkSteps * 2 * kTaskModes];

  operator Rows() { return {data, 2 * kTaskModes}; }
};

// How the modes are cut into blocks, and how many threads share the tasks.
struct Division {
  int64_t threads, block_modes = kTaskModes, blocks, tasks;

  explicit Division(const Problem& p)
      : threads(useful_threads(p.threads, p.batch * p.length * p.scans * p.state)) {
    const auto count = [&] { return tasks = p.batch * p.groups * (blocks = ceil_div(p.state, block_modes)); };
    while (count() < threads && block_modes > kLanes) block_modes /= 2;
  }
};

// One block of modes of one group of one batch row, for all time and in all of the group's directions.
struct Task {
  const Problem& p;
  int64_t batch, group, block, first_mode, modes, vectors, first_scan, chunks;
  Mode<Floats> mode[kTaskVectors];

  Task(const Problem& problem, const Division& division, int64_t index) : p(problem) {
    block = index % division.blocks;
    group = index / division.blocks % p.groups;
    batch = index / division.blocks / p.groups;
    first_mode = block * division.block_modes;
    modes = std::min(division.block_modes, p.state - first_mode);
    vectors = ceil_div(modes, kLanes);
    chunks = ceil_div(p.length, kChunkSteps);
    first_scan = p.scans == p.groups       ? group
                 : p.scans == 2 * p.groups ? 2 * group
                                           : group + std::count(p.directions, p.directions + group, 3);
    Vector Lambda[kTaskVectors];
    read_state(p.Lambda, group, Lambda);
    float step[kTaskModes] = {};
    std::copy_n(p.step + group * p.state + first_mode, modes, step);
    for (int64_t v = 0; v < vectors; ++v) mode[v] = make_mode(Lambda[v], load(step + v * kLanes));
  }

  // Calls body(scan, reverse) for each of the group's directions.
  template <class Body>
  void for_each_scan(const Body& body) const {
    int64_t scan = first_scan;
    for (const bool reverse : {false, true}) {
      if (p.directions[group] & (reverse ? 2 : 1)) body(scan++, reverse);
    }
  }

  int64_t steps_in(int64_t chunk) const { return std::min(kChunkSteps, p.length - chunk * kChunkSteps); }

  Block chunk_of(const Sequence& s, int64_t slot, int64_t chunk) const {
    const int64_t offset = batch * s.batch_stride + chunk * kChunkSteps * s.time_stride +
                           slot * s.slot_stride + first_mode * s.mode_stride;
    return {s.data + offset * element_bytes(s.dtype),
            s.dtype,
            steps_in(chunk),
            modes,
            s.time_stride,
            s.mode_stride,
            s.part_stride};
  }

  float scale_at(int64_t time) const {
    return p.step_scale ? p.step_scale[(batch * p.length + time) * p.groups + group] : 1.0f;
  }

  // Whether the scan enters a new packed sequence at `time`.
  bool restarts_at(int64_t time, bool reverse) const {
    if (!p.seq_idx || time == (reverse ? p.length - 1 : 0)) return false;
    const int64_t* id = p.seq_idx + batch * p.length + time;
    return id[0] != id[reverse ? 1 : -1];
  }

  int64_t state_row(int64_t scan) const { return batch * p.scans + scan; }
  int64_t checkpoint_row(int64_t scan, int64_t chunk) const {
    return (batch * p.scans + scan) * chunks + chunk;
  }

  // The task's part of one row of a contiguous (rows, state, 2) array. A null array reads as zeros.
  void read_state(float* array, int64_t row, Vector* state) const {
    if (!array) return void(std::fill_n(state, vectors, Vector{}));
    float buffer[2 * kTaskModes];
    const float* pairs = state_block(array, row).read({buffer, 0})[0];
    for (int64_t v = 0; v < vectors; ++v) state[v] = load_pairs(pairs, v);
  }

  void write_state(float* array, int64_t row, const Vector* state) const {
    if (!array) return;
    float buffer[2 * kTaskModes];
    const Block target = state_block(array, row);
    const Rows pairs = target.place({buffer, 0});
    for (int64_t v = 0; v < vectors; ++v) store_pairs(pairs[0], v, state[v]);
    target.write(pairs);
  }

 private:
  Block state_block(float* array, int64_t row) const {
    return {reinterpret_cast<char*>(array + 2 * (row * p.state + first_mode)),
            DType::kFloat32,
            1,
            modes,
            0,
            2,
            1};
  }
};

// Gives a task's coefficients for each token, and computes them only once where Δ never changes.
template <class Rule, bool kScaled>
class Discretizer {
  const Task& task_;
  Step<Floats> fixed_[kScaled ? 1 : kTaskVectors];

 public:
  explicit Discretizer(const Task& task) : task_(task) {
    if constexpr (!kScaled) {
      for (int64_t v = 0; v < task.vectors; ++v)
        fixed_[v] = Rule::discretize(task.mode[v], task.mode[v].step);
    }
  }

  SSM_INLINE Step<Floats> operator()(int64_t vector, Floats delta) const {
    if constexpr (kScaled) return Rule::discretize(task_.mode[vector], delta);
    return fixed_[vector];
  }
};

// Calls body(task, discretizer) for every task, in parallel.
template <class Body>
void for_each_task(const Problem& p, const Division& division, const Body& body) {
  parallel_for(division.threads, division.tasks, [&](int64_t index) {
    const Task task(p, division, index);
    if (p.bilinear) {
      p.step_scale ? body(task, Discretizer<Bilinear, true>(task))
                   : body(task, Discretizer<Bilinear, false>(task));
    } else {
      p.step_scale ? body(task, Discretizer<ZeroOrderHold, true>(task))
                   : body(task, Discretizer<ZeroOrderHold, false>(task));
    }
  });
}

}  // namespace ssm::s5
