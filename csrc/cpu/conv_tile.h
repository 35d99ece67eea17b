// A tile's float32 copies of the tensors, which keep the arithmetic free of dtypes, strides and edges.
//
// A plane holds one tensor. With channels in the lanes it is (time, sequence, channel), and with time in the
// lanes (channel, time). Either way a strip of it is a run of vectors that share their weights, in which a
// tap is a constant offset: one vector of channels through all rows, or one channel's row.
#pragma once

#include "conv_problem.h"

namespace ssm::convolution {

// One thread's working memory.
struct Workspace {
  float *samples, *results, *staging;  // planes
  Floats *weights, *sums;              // of a strip: a vector for each tap and one for the bias
  Memory memory;
  std::unique_ptr<int64_t[]> ids;
  std::unique_ptr<int32_t[]> masks;

  explicit Workspace(const Tiling& tiling) {
    const Problem& p = tiling.p;
    const int64_t positions = tiling.sequences * (tiling.steps + 2 * tiling.margin);
    const int64_t plane = positions * tiling.channels / kLanes;
    memory = allocate((2 + tiling.time_in_lanes) * plane + 2 * (p.width + 1));
    weights = memory.get(), sums = weights + p.width + 1;
    samples = reinterpret_cast<float*>(sums + p.width + 1);
    results = samples + plane * kLanes, staging = results + plane * kLanes;
    if (p.seq_idx) {
      ids.reset(new int64_t[positions + tiling.sequences * p.history()]);
      masks.reset(new int32_t[positions * p.width]);
    }
  }
};

// Times are those of the whole sequence. The initial states lie at negative ones.
struct Tile : Box {
  const Problem& p;
  const Workspace& workspace;
  const bool time_in_lanes;
  const int64_t first_time, last_time;  // What a plane has room for.
  const int64_t row_floats, time_floats;

  Tile(const Tiling& tiling, const Box& box, const Workspace& workspace)
      : Box(box),
        p(tiling.p),
        workspace(workspace),
        time_in_lanes(tiling.time_in_lanes),
        first_time(start - tiling.margin),
        last_time(start + tiling.steps + tiling.margin),
        row_floats(time_in_lanes ? last_time - first_time : tiling.channels),
        time_floats(time_in_lanes ? 1 : sequences * row_floats) {}

  float* at(float* plane, int64_t time) const { return plane + (time - first_time) * time_floats; }

  int64_t strips() const { return time_in_lanes ? channels : ceil_div(channels, kLanes); }
  int64_t strip_floats() const { return time_in_lanes ? row_floats : kLanes; }
  int64_t vector_floats() const { return time_in_lanes ? kLanes : row_floats; }
  int64_t vectors_in(int64_t steps) const {
    return time_in_lanes ? ceil_div(steps, kLanes) : steps * sequences;
  }

  // These copy the times in [from, to) that `tensor` has. Its own first step lies at the time `origin`.
  void read(const Sequences& tensor, int64_t origin, int64_t from, int64_t to, float* plane) const {
    move<true>(tensor, origin, from, to, plane);
  }

  void write(const Sequences& tensor, int64_t origin, int64_t from, int64_t to, float* plane) const {
    move<false>(tensor, origin, from, to, plane);
  }

  // The samples that the outputs from `start` to `to` need.
  void read_samples(int64_t to) const {
    if (first_time < 0) {
      if (time_in_lanes || !p.initial_states.data) clear(workspace.samples, first_time, 0);
      read(p.initial_states, -p.history(), first_time, 0, workspace.samples);
    }
    read(p.x, 0, first_time, to, workspace.samples);
  }

  // With time in the lanes, both ends are rounded up to whole vectors.
  void clear(float* plane, int64_t from, int64_t to) const {
    const int64_t first = vectors_in(from - first_time), last = vectors_in(to - first_time);
    for (int64_t strip = 0; strip < strips(); ++strip, plane += strip_floats())
      for (int64_t i = first; i < last; ++i) store(plane + i * vector_floats(), Floats{});
  }

  // Zeroes those of the final states in [from, to) that lie outside the sequence of the last token.
  void drop_foreign_states(float* plane, int64_t from, int64_t to) const {
    if (!p.seq_idx || !p.length) return;
    for (int64_t sequence = 0; sequence < sequences; ++sequence) {
      const int64_t* ids = ids_of(sequence);
      for (int64_t time = from; time < to; ++time) {
        if (ids[p.length - 1] >= 0 && ids[p.length - 1] == ids[std::max<int64_t>(time, 0)]) continue;
        float* states = at(plane, time) + sequence * row_floats;
        for (int64_t c = 0; c < channels; ++c) states[time_in_lanes ? c * row_floats : c] = 0;
      }
    }
  }

  // The masks are (tap, time, sequence): all ones where that tap counts for that output.
  int64_t masks_of_tap() const { return (last_time - first_time) * sequences; }
  const int32_t* masks_at(int64_t time) const { return &workspace.masks[(time - first_time) * sequences]; }

  void make_masks() const {
    const int64_t history = p.history(), count = masks_of_tap(), earliest = first_time - history;
    int64_t* ids = workspace.ids.get();
    std::fill_n(ids, count + history * sequences, -1);
    for (int64_t sequence = 0; sequence < sequences && p.length; ++sequence) {
      const int64_t *source = ids_of(sequence), to = std::min(last_time, p.length), stride = sequences;
      int64_t time = earliest;
      for (; time < 0; ++time) ids[(time - earliest) * stride + sequence] = source[0];
      for (; time < to; ++time) ids[(time - earliest) * stride + sequence] = source[time];
    }
    for (int64_t tap = 0; tap <= history; ++tap) {
      const int64_t *output = ids + history * sequences, *sample = ids + tap * sequences;
      int32_t* masks = &workspace.masks[tap * count];
      for (int64_t i = 0; i < count; ++i) masks[i] = -((output[i] == sample[i]) & (output[i] >= 0));
    }
  }

  void load_weights(const Floats* filter, int64_t strip) const {
    const float* source = in_filter(filter, strip);
    for (int64_t k = 0; k <= p.width; ++k, source += p.filter_row_vectors() * kLanes)
      workspace.weights[k] = time_in_lanes ? splat(*source) : load(source);
  }

  void add_sums_to(Floats* filter, int64_t strip, bool overwrite) const {
    float* target = const_cast<float*>(in_filter(filter, strip));
    for (int64_t k = 0; k <= p.width; ++k, target += p.filter_row_vectors() * kLanes) {
      if (time_in_lanes)
        *target = sum_lanes(workspace.sums[k]) + (overwrite ? 0 : *target);
      else
        store(target, workspace.sums[k] + (overwrite ? Floats{} : load(target)));
    }
  }

 private:
  const int64_t* ids_of(int64_t sequence) const { return p.seq_idx + (first_sequence + sequence) * p.length; }

  const float* in_filter(const Floats* filter, int64_t strip) const {
    return reinterpret_cast<const float*>(filter) + first_channel + (time_in_lanes ? strip : strip * kLanes);
  }

  template <bool kReading>
  static void move(const Matrix& matrix, float* dense, int64_t row_floats) {
    if constexpr (kReading) return matrix.read(reinterpret_cast<Floats*>(dense), row_floats / kLanes);
    matrix.write(reinterpret_cast<Floats*>(dense), row_floats / kLanes);
  }

  template <bool kReading>
  void move(const Sequences& t, int64_t origin, int64_t from, int64_t to, float* plane) const {
    from = std::max(from, origin);
    const int64_t steps = to - from;
    if (!t.data || steps <= 0) return;
    float* dense = at(plane, from);
    const auto corner = [&](int64_t sequence, int64_t step) {
      return t.at(first_sequence + sequence, first_channel, from - origin + step);
    };
    if (time_in_lanes) {
      const Matrix matrix{corner(0, 0), t.dtype, channels, steps, t.channel_stride, t.time_stride};
      if ((from - first_time) % kLanes == 0) return move<kReading>(matrix, dense, row_floats);
      // States begin in the middle of a vector.
      if (!kReading) copy_rows(dense, steps, workspace.staging);
      move<kReading>(matrix, workspace.staging, row_floats);
      if (kReading) copy_rows(workspace.staging, steps, dense);
    } else if (steps < sequences && (t.channel_stride == 1 || t.time_stride != 1)) {
      for (int64_t i = 0; i < steps; ++i)
        move<kReading>({corner(0, i), t.dtype, sequences, channels, t.batch_stride, t.channel_stride},
                       dense + i * time_floats, row_floats);
    } else {
      for (int64_t i = 0; i < sequences; ++i)
        move<kReading>({corner(i, 0), t.dtype, steps, channels, t.time_stride, t.channel_stride},
                       dense + i * row_floats, time_floats);
    }
  }

  void copy_rows(const float* source, int64_t steps, float* target) const {
    for (int64_t c = 0; c < channels; ++c)
      std::copy_n(source + c * row_floats, steps, target + c * row_floats);
  }
};

}  // namespace ssm::convolution
