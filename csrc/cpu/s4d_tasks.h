// How both S4D ops divide their work: channels into tiles that fill the lanes, and rows into slices.
#pragma once

#include "lanes.h"
#include "matrix.h"
#include "runtime.h"

#include "../math/complex.h"

namespace ssm::s4d {

using Vector = Complex<Floats>;

// What both ops' calls begin with. A row is a sequence of the batch, or a filter.
struct System {
  int64_t threads, rows, channels, modes, length, step_for_each_row;
  const float *A, *C, *step;

  int64_t step_offset(int64_t row) const { return step_for_each_row ? row * channels : 0; }
  int64_t state_floats() const { return channels * modes * 2; }
};

// Up to kLanes channels, one to a lane. If they fill at most half of the lanes, they repeat every `width`
// lanes, and each repetition takes its own `slots` of the modes.
struct Tile {
  int64_t first, channels, modes, width = kLanes, slots;

  Tile(const System& p, int64_t first)
      : first(first), channels(std::min<int64_t>(kLanes, p.channels - first)), modes(p.modes), slots(modes) {
    for (; width >= 2 * channels && slots > 1; width /= 2) slots = ceil_div(slots, 2);
  }

  // Gives every repetition the sum of them all. Where only the first is not zero, that spreads it.
  SSM_INLINE Floats fold(Floats x) const { return sum_lanes_apart(x, width); }

  void fold(Floats* vectors, int64_t count) const {
    if (width < kLanes)
      for (int64_t i = 0; i < count; ++i) vectors[i] = fold(vectors[i]);
  }

  // These two take a tensor of shape (channels,). Only the first repetition is filled.
  Floats read_values(const float* tensor) const { return widen(tensor + first, channels); }
  void write_values(float* tensor, Floats values) const { narrow(tensor + first, values, channels); }

  // These two take a tensor of shape (channels, modes, 2), and a vector for each slot.
  void read_pairs(const float* tensor, Vector* vectors) const {
    if (width == kLanes) return pairs(tensor).read(reinterpret_cast<Floats*>(vectors), 1);
    std::fill_n(vectors, slots, Vector{});
    for_each_pair([&](int64_t offset, int64_t slot, int64_t lane) {
      vectors[slot].re[lane] = tensor[offset], vectors[slot].im[lane] = tensor[offset + 1];
    });
  }

  void write_pairs(float* tensor, const Vector* vectors) const {
    if (width == kLanes) return pairs(tensor).write(reinterpret_cast<const Floats*>(vectors), 1);
    for_each_pair([&](int64_t offset, int64_t slot, int64_t lane) {
      tensor[offset] = vectors[slot].re[lane], tensor[offset + 1] = vectors[slot].im[lane];
    });
  }

  Matrix pairs(const float* tensor) const {
    char* data = reinterpret_cast<char*>(const_cast<float*>(tensor + first * modes * 2));
    return {data, DType::kFloat32, 2 * modes, channels, 1, 2 * modes};
  }

 private:
  template <class Body>
  void for_each_pair(const Body& body) const {
    for (int64_t channel = 0; channel < channels; ++channel)
      for (int64_t start = 0, lane = channel; start < modes; start += slots, lane += width)
        for (int64_t slot = 0; slot < std::min(slots, modes - start); ++slot)
          body(((first + channel) * modes + start + slot) * 2, slot, lane);
  }
};

// One tile of one slice of the rows.
struct Task {
  Tile tile;
  int64_t slice, first_row, end_row;
};

class Division {
 public:
  const int64_t tiles, threads, slices;

  // Sums over rows follow the slices, so a call that has any must not let the thread count choose them.
  Division(const System& p, bool sums_over_rows)
      : tiles(ceil_div(p.channels, kLanes)),
        threads(useful_threads(std::min(p.threads, std::max<int64_t>(1, p.rows * tiles)),
                               p.rows * p.channels * (p.length + kSetUpSteps))),
        slices(std::max<int64_t>(1, std::min(p.rows, sums_over_rows ? fixed_slices() : threads))),
        p_(p) {}

  // Each thread makes a Worker from `arguments`, and calls its `run` on an even share of the tasks. Threads
  // take different rows where they can, so that they fault in different pages.
  template <class Worker, class... Arguments>
  void run(const Arguments&... arguments) const {
    const auto workers = one_for_each_thread<Worker>(threads, arguments...);
    const int64_t all_work = std::max<int64_t>(1, p_.rows * tiles);
    parallel_for(threads, threads, [&](int64_t thread) {
      for (int64_t slice = 0, work = 0; slice < slices; ++slice) {
        const int64_t first_row = p_.rows * slice / slices, end_row = p_.rows * (slice + 1) / slices;
        for (int64_t tile = 0; tile < tiles; ++tile, work += end_row - first_row)
          if (work * threads / all_work == thread)
            workers[thread]->run(Task{Tile(p_, tile * kLanes), slice, first_row, end_row});
      }
    });
  }

 private:
  // A tile's tables cost about as much as this many steps.
  static constexpr int64_t kSetUpSteps = 32, kWantedTasks = 64;

  const System& p_;

  int64_t fixed_slices() const { return ceil_div(kWantedTasks, std::max<int64_t>(1, tiles)); }
};

// A gradient that is summed over rows. Each slice writes its own, and `finish` adds them in order.
class SliceSums {
 public:
  SliceSums(float* result, int64_t floats, int64_t slices)
      : result_(result), floats_(result ? floats : 0), slices_(slices), others_((slices - 1) * floats_) {}

  float* of(int64_t slice) const { return slice ? others_ + (slice - 1) * floats_ : result_; }

  void finish() const {
    for (int64_t slice = 1; slice < slices_; ++slice) {
      const float* __restrict part = of(slice);
      for (int64_t i = 0; i < floats_; ++i) result_[i] += part[i];
    }
  }

 private:
  float* const result_;
  const int64_t floats_, slices_;
  const Scratch<float> others_;
};

}  // namespace ssm::s4d
