// The arithmetic of the short convolution on one strip of a tile, and the loop over a call's tiles.
#pragma once

#include <vector>

#include "conv_tile.h"
#include "exp2.h"
// After exp2.h, whose functions it calls.
#include "../math/activations.h"

namespace ssm::convolution {

// Independent sums that hide the latency of a multiply-add and share each load of a weight.
constexpr int kGroup = 4;

template <int N>
using Count = std::integral_constant<int, N>;

// Calls body(i, Count<N>) for groups of N vectors that together cover [first, last).
template <class Body>
SSM_INLINE void for_each_group(int64_t first, int64_t last, const Body& body) {
  for (; first + kGroup <= last; first += kGroup) body(first, Count<kGroup>{});
  for (; first < last; ++first) body(first, Count<1>{});
}

// What the inner loops know when they are compiled. A width of 0 stands for any.
template <bool TimeInLanes, bool Packed, int Width>
struct Form {
  static constexpr bool kTimeInLanes = TimeInLanes, kPacked = Packed;
  static constexpr int kWidth = Width;
};

// A strip as a filter sees it: for each vector i of outputs and each tap k, a vector of inputs.
template <class Form>
struct Taps {
  static constexpr int64_t kVectorFloats = Form::kTimeInLanes ? kLanes : Tiling::kChannelsInRow;

  const float* inputs;
  const Floats* weights;
  const int32_t* masks;
  int64_t any_width, time_floats, tap_weights, tap_masks;

  // Of the outputs from `time` on.
  static SSM_INLINE Taps of_samples(const Tile& tile, int64_t strip, int64_t time) {
    return {tile.at(tile.workspace.samples, time - tile.p.history()) + strip * tile.strip_floats(),
            tile.workspace.weights,
            Form::kPacked ? tile.masks_at(time) : nullptr,
            tile.p.width,
            tile.time_floats,
            1,
            tile.masks_of_tap()};
  }

  // The transpose: the results that the samples from `time` on have reached, through the reversed filter.
  static SSM_INLINE Taps of_results(const Tile& tile, int64_t strip, int64_t time) {
    Taps taps = of_samples(tile, strip, time);
    taps.inputs = tile.at(tile.workspace.results, time) + strip * tile.strip_floats();
    taps.weights += tile.p.history(), taps.tap_weights = -1;
    if (Form::kPacked) taps.masks += tile.p.history() * taps.tap_masks;
    taps.tap_masks = tile.sequences - taps.tap_masks;
    return taps;
  }

  SSM_INLINE int64_t width() const { return Form::kWidth ? Form::kWidth : any_width; }

  // Clearing bits, unlike a product with zero, keeps a NaN inside its own sequence.
  SSM_INLINE Floats masked(Floats value, int64_t i, int64_t k) const {
    if constexpr (!Form::kPacked) return value;
    Ints mask;
    if constexpr (Form::kTimeInLanes)
      std::memcpy(&mask, masks + k * tap_masks + i * kLanes, sizeof mask);
    else
      mask = masks[k * tap_masks + i] + Ints{};
    return bit_cast<Floats>(bit_cast<Ints>(value) & mask);
  }

  // The last tap meets an output's own sample, and counts unless that is padding.
  SSM_INLINE Floats unless_padding(Floats value, int64_t i) const { return masked(value, i, width() - 1); }

  SSM_INLINE Floats input(int64_t i, int64_t k) const {
    const int64_t tap_floats = Form::kTimeInLanes ? 1 : Form::kWidth ? kVectorFloats : time_floats;
    return masked(load(inputs + i * kVectorFloats + k * tap_floats), i, k);
  }

  template <int N>
  SSM_INLINE void filter(int64_t i, Floats start, Floats (&sums)[N]) const {
    for (Floats& sum : sums) sum = start;
    for (int64_t k = 0; k < width(); ++k)
      for (int j = 0; j < N; ++j) sums[j] += weights[k * tap_weights] * input(i + j, k);
  }
};

// Asks for a tensor's part of the next tile, a group's worth at a time, so that memory is busy during the
// arithmetic. Addresses are integers, as they may lie outside the tensor.
class Lookahead {
  uintptr_t run_;
  int64_t offset_ = 0, run_bytes_, jump_bytes_, group_bytes_;

 public:
  Lookahead(const Sequences& t, const Box& box)
      : run_(reinterpret_cast<uintptr_t>(t.at(box.first_sequence, box.first_channel, box.start))) {
    const int64_t bytes = element_bytes(t.dtype), steps = box.end - box.start;
    const bool channel_last = t.channel_stride == 1;
    run_bytes_ = (channel_last ? box.channels : steps) * bytes;
    jump_bytes_ = (!channel_last ? t.channel_stride : steps == 1 ? t.batch_stride : t.time_stride) * bytes;
    group_bytes_ = kGroup * kLanes * bytes;
  }

  SSM_INLINE void operator()() {
    for (int line = 0; line < kGroup * kLanes * 4; line += 64)
      __builtin_prefetch(reinterpret_cast<const void*>(run_ + offset_ + line), 0, 2);
    offset_ += group_bytes_;
    if (offset_ >= run_bytes_) offset_ = 0, run_ += jump_bytes_;
  }
};

template <bool kTimeInLanes, class Body>
void with_form(const Tile& tile, const Body& body) {
  if (tile.p.seq_idx) return body(Form<kTimeInLanes, true, 0>{});
  // Mamba's width.
  if (tile.p.width == 4 && tile.sequences == 1) return body(Form<kTimeInLanes, false, 4>{});
  body(Form<kTimeInLanes, false, 0>{});
}

// Calls body(form, tile, next_box, span, opens_span) for each tile, with its masks made.
template <class Body>
void for_each_tile(const Tiling& tiling, const Body& body) {
  std::vector<Workspace> workspaces;
  while (int64_t(workspaces.size()) < tiling.threads()) workspaces.emplace_back(tiling);
  parallel_for(tiling.threads(), tiling.threads(), [&](int64_t thread) {
    tiling.for_each_tile(thread, [&](int64_t span, bool opens_span, const Box& box, const Box& next) {
      const Tile tile(tiling, box, workspaces[thread]);
      if (tiling.p.seq_idx) tile.make_masks();
      const auto run = [&](auto form) { body(form, tile, next, span, opens_span); };
      tile.time_in_lanes ? with_form<true>(tile, run) : with_form<false>(tile, run);
    });
  });
}

}  // namespace ssm::convolution
