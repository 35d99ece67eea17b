// What the selective scan's kernels share: a block's place in the problem, and its view of each argument.
//
// A thread has two roles. Around the walk it owns a strip, and does each token's work once for all states. In
// the walk its lane is a channel, and its warp owns 8 states of the round.
#pragma once

#include "selective_call.h"
// After the lane primitives that it needs.
#include "../math/selective.h"

namespace ssm::selective {

using States = Floats<kWarpStates>;

// The part of `retreat` that needs no state: moves `carry` back by one step, and returns g.
SSM_INLINE float retreat_carry(float& carry, float a, float d_y, float C) {
  TokenSums<float> unused{};
  return retreat(carry, unused, unused.d_drive, a, 0.0f, 0.0f, 0.0f, d_y, 0.0f, C);
}

template <class Element, Form kForm>
struct Block {
  using Reader = PatchReader<Element, kLayoutOf<kForm>>;
  using Writer = PatchWriter<Element, kLayoutOf<kForm>>;

  const Scan& scan;
  const Plan& plan;
  bool reverse;
  int64_t batch, group, first_channel;
  int tile, span;
  int channels;                // that exist in the tile
  int first_chunk, end_chunk;  // counted in the order of the scan

  SSM_INLINE Block(const Scan& scan, const Plan& plan)
      : scan(scan), plan(plan), reverse(kLayoutOf<kForm> == Layout::kAny && scan.reverse) {
    // Neighbouring blocks share B and C, and the cache lines of channel-last tensors.
    const unsigned tiles = plan.group_tiles, groups = scan.sizes.groups, spans = plan.spans;
    tile = blockIdx.x % tiles;
    group = blockIdx.x / tiles % groups;
    span = blockIdx.x / tiles / groups % spans;
    batch = blockIdx.x / tiles / groups / spans;
    first_channel = group * plan.group_channels + int64_t{tile} * kLanes;
    channels = tile + 1 < plan.group_tiles ? kLanes : (plan.group_channels - 1) % kLanes + 1;

    first_chunk = span * plan.span_chunks;
    end_chunk = min(first_chunk + plan.span_chunks, plan.chunks);
  }

  // Chunks start at multiples of 16 in either direction, so a reverse scan meets the partial one first.
  SSM_INLINE Chunk chunk(int ordinal) const {
    const int index = reverse ? plan.chunks - 1 - ordinal : ordinal;
    return {static_cast<unsigned>(index), index == plan.chunks - 1};
  }

  SSM_INLINE bool owns(int ordinal) const { return first_chunk <= ordinal && ordinal < end_chunk; }

  // A tensor that is absent has none.
  SSM_INLINE Rows rows_of(const Tokens& x) const {
    const int64_t channel = first_channel + warp_index() * kPatchSide;
    const int rows = x.data ? min(max(channels - warp_index() * kPatchSide, 0), kPatchSide) : 0;
    const int64_t offset = batch * x.batch_stride + channel * x.channel_stride;
    return {x.data, offset, x.channel_stride, x.time_stride, rows, plan.last_chunk_steps, reverse};
  }
  SSM_INLINE Rows rows_of(const Coefficients& x) const {
    const int rows = (scan.sizes.state - 1) % kRoundStates + 1;
    const int64_t offset = batch * x.batch_stride + group * x.group_stride;
    return {x.data, offset, x.state_stride, x.time_stride, rows, plan.last_chunk_steps, reverse};
  }
  SSM_INLINE Reader reader(const Tokens& x, RawPatch<Element> (&buffers)[kWarps]) const {
    return {rows_of(x), buffers[warp_index()]};
  }
  SSM_INLINE Writer writer(const Tokens& x) const { return Writer(rows_of(x)); }

  // D or the bias of this thread's strips.
  SSM_INLINE float of_strip(const float* parameter) const {
    const int channel = threadIdx.x / 2;
    return parameter && channel < channels ? parameter[first_channel + channel] : 0.0f;
  }

  // Δ and its slope. Both are 0 at steps that do not exist, which therefore leave the state as it is.
  SSM_INLINE Activation<Strip> step_sizes(const Strip& delta, float bias, Chunk chunk) const {
    Activation<Strip> steps;
    const auto fill = [&](bool softplus) {
      for (int i = 0; i < kStripSteps; ++i) {
        const Activation<float> step = step_size(delta[i], bias, softplus);
        steps.value[i] = step.value, steps.slope[i] = step.slope;
      }
    };
    scan.softplus ? fill(true) : fill(false);
    if (chunk.is_last) {
      const int live = live_steps(plan.last_chunk_steps, reverse);
      for (int i = 0; i < kStripSteps; ++i) {
        if (!(live >> (kForm == Form::kAligned ? 0 : i) & 1)) steps.value[i] = steps.slope[i] = 0.0f;
      }
    }
    return steps;
  }

  SSM_INLINE int first_state(int round) const { return round * kRoundStates + warp_index() * kWarpStates; }

  // How many of the warp's states in `round` exist for this lane's channel. It may be negative or over 8.
  SSM_INLINE int live_states(int round) const {
    return lane_index() < channels ? static_cast<int>(scan.sizes.state) - first_state(round) : 0;
  }

  // Where this thread's states of `round` start in a (rows, channels, state) tensor.
  SSM_INLINE int64_t states_at(int64_t row, int round) const {
    return (row * scan.sizes.channels + first_channel + lane_index()) * scan.sizes.state + first_state(round);
  }
  SSM_INLINE States load_states(const float* tensor, int64_t row, int round) const {
    States states;
    for (int i = 0; i < kWarpStates; ++i) {
      states[i] = tensor && i < live_states(round) ? tensor[states_at(row, round) + i] : 0.0f;
    }
    return states;
  }
  SSM_INLINE void store_states(float* tensor, int64_t row, int round, const States& states) const {
    for (int i = 0; i < kWarpStates; ++i) {
      if (i < live_states(round)) tensor[states_at(row, round) + i] = states[i];
    }
  }

  // Like `Checkpoints::for_each`, for the first chunk.
  template <class Move>
  SSM_INLINE void for_each_initial_state(int round, Move move) const {
    const int64_t first = address_of(scan.initial_state) + states_at(batch, round) * sizeof(float);
    const int live = scan.initial_state ? live_states(round) : 0;
    for (int i = 0; i < kWarpStates; ++i) move(i, first + i * sizeof(float), i < live);
  }

  SSM_INLINE States rates(int round) const {
    States rates = load_states(scan.A, 0, round);
    for (int i = 0; i < kWarpStates; ++i) rates[i] = rate_of(rates[i]);
    return rates;
  }

  // The block's cells. `shared` is where they would lie in shared memory.
  SSM_INLINE float* cells(void* shared) const {
    return plan.cells_are_shared ? static_cast<float*>(shared)
                                 : scan.workspace + plan.cells_at + blockIdx.x * plan.cell_floats;
  }
};

}  // namespace ssm::selective
