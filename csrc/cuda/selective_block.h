// What the selective scan's kernels share: a block's place in the problem, and its streams of inputs.
//
// A thread has two roles. Around the walk it owns a strip, and does each token's work once for all states. In
// the walk its lane is a channel, and its warp owns 8 states of the round.
#pragma once

#include <cfloat>

#include "selective_call.h"
// After the lane primitives that it needs.
#include "../math/selective.h"

namespace ssm::selective {

using States = Floats<kWarpStates>;

template <class Element, Form kForm>
struct Block {
  static constexpr bool kAligned = kForm == Form::kAligned;
  using Reader = PatchReader<Element, kAligned>;
  using Writer = PatchWriter<Element, kAligned>;

  const Scan& scan;
  const Plan& plan;
  bool reverse;
  int64_t batch, group, first_channel;
  int tile, span;
  int channels, warp_channels;  // that exist, in the tile and in this warp's patch
  int first_chunk, end_chunk;   // counted in the order of the scan

  SSM_INLINE Block(const Scan& scan, const Plan& plan)
      : scan(scan), plan(plan), reverse(!kAligned && scan.reverse) {
    // Neighbouring blocks share B and C, and the cache lines of channel-last tensors.
    const unsigned tiles = plan.group_tiles, groups = scan.sizes.groups, spans = plan.spans;
    tile = blockIdx.x % tiles;
    group = blockIdx.x / tiles % groups;
    span = blockIdx.x / tiles / groups % spans;
    batch = blockIdx.x / tiles / groups / spans;
    first_channel = group * plan.group_channels + int64_t{tile} * kLanes;
    channels = tile + 1 < plan.group_tiles ? kLanes : (plan.group_channels - 1) % kLanes + 1;
    warp_channels = min(max(channels - warp_index() * kPatchSide, 0), kPatchSide);
    first_chunk = span * plan.span_chunks;
    end_chunk = min(first_chunk + plan.span_chunks, plan.chunks);
  }

  // Chunks start at multiples of 16 in either direction, so a reverse scan meets the partial one first.
  SSM_INLINE Chunk chunk(int ordinal) const {
    const int index = reverse ? plan.chunks - 1 - ordinal : ordinal;
    return {index, index == plan.chunks - 1 ? plan.last_chunk_steps : kChunkSteps};
  }

  SSM_INLINE Rows rows_of(const Tokens& x) const {
    const int64_t channel = first_channel + warp_index() * kPatchSide;
    return {x.data, batch * x.batch_stride + channel * x.channel_stride, x.channel_stride, x.time_stride};
  }
  SSM_INLINE Rows rows_of(const Coefficients& x) const {
    return {x.data, batch * x.batch_stride + group * x.group_stride, x.state_stride, x.time_stride};
  }
  SSM_INLINE Reader reader(const Tokens& x, RawPatch<Element> (&buffers)[kWarps]) const {
    return {rows_of(x), buffers[warp_index()], reverse};
  }
  SSM_INLINE Writer writer(const Tokens& x) const { return {rows_of(x), warp_channels, reverse}; }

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
    if (chunk.steps < kChunkSteps) {
      const unsigned live = live_steps(chunk, reverse);
      for (int i = 0; i < kStripSteps; ++i) {
        if (!(live >> (kAligned ? 0 : i) & 1)) steps.value[i] = steps.slope[i] = 0.0f;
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

  SSM_INLINE States rates(int round) const {
    States rates = load_states(scan.A, 0, round);
    for (int i = 0; i < kWarpStates; ++i) {
      rates[i] *= kLog2E;
      if (rates[i] < -FLT_MAX) rates[i] = -FLT_MAX;  // so that a step of 0 still gives a decay of 1
    }
    return rates;
  }

  // Where this thread's states of `round` start in the checkpoint before a chunk. They lie `channels` apart.
  SSM_INLINE int64_t checkpoint_at(int ordinal, int round) const {
    const int64_t state = scan.sizes.state, size = scan.sizes.channels * state;
    const int64_t own = batch * (plan.chunks - 1) * size + first_channel * state + lane_index();
    return own + (ordinal - 1) * size + int64_t{first_state(round)} * channels;
  }

  // The block's cells. `shared` is where they would lie in shared memory.
  SSM_INLINE float* cells(void* shared) const {
    return plan.cells_are_shared ? static_cast<float*>(shared)
                                 : scan.workspace + plan.cells_at + blockIdx.x * plan.cell_floats;
  }
};

// Brings B and C into a tile, one round ahead. Rows 0 to 15 of the tile are B, and the others are C.
template <class Element, Form kForm>
class CoefficientStream {
 public:
  SSM_INLINE CoefficientStream(const Block<Element, kForm>& block, RawPatch<Element> (&buffers)[kWarps])
      : block_(block),
        reader_(warp_index() ? block.rows_of(block.scan.C) : block.rows_of(block.scan.B),
                buffers[warp_index()], block.reverse) {}

  SSM_INLINE void fetch(int ordinal, int round) const {
    const int states = min(static_cast<int>(block_.scan.sizes.state) - round * kRoundStates, kRoundStates);
    reader_.fetch(block_.chunk(ordinal), states, round);
  }

  // Fills `tile` for `round`, and calls `fetch_next(ordinal, round)` unless this is the block's last round.
  // `order` is 1 or -1. A chunk's first round relies on the wait and the barrier of the work on tokens.
  template <class Fetch>
  SSM_INLINE void stage(Tile& tile, int ordinal, int round, int order, Fetch fetch_next) const {
    if (round) {
      wait_for_copies();
      __syncthreads();
    }
    tile.put_strip(reader_.read());
    __syncthreads();
    const bool wraps = round + 1 == block_.plan.rounds;
    const int next = wraps ? ordinal + order : ordinal;
    if (order > 0 ? next < block_.end_chunk : next >= block_.first_chunk)
      fetch_next(next, wraps ? 0 : round + 1);
  }

 private:
  const Block<Element, kForm>& block_;
  typename Block<Element, kForm>::Reader reader_;
};

// Finds where packed sequences start, one chunk ahead. Lane i looks at step i.
template <class Element, Form kForm>
class Restarts {
 public:
  SSM_INLINE explicit Restarts(const Block<Element, kForm>& block) : block_(block) {}

  SSM_INLINE void fetch(Chunk chunk) {
    if (kForm != Form::kPacked || !block_.scan.seq_idx) return;
    const int step = lane_index() % kChunkSteps;
    const int64_t length = block_.scan.sizes.length;
    const int64_t time =
        int64_t{chunk.index} * kChunkSteps + (block_.reverse ? kChunkSteps - 1 - step : step);
    const int64_t before = block_.reverse ? time + 1 : time - 1;
    // Beyond either end both are the same token.
    const auto load = [&](int64_t at) {
      return block_.scan.seq_idx[block_.batch * length + (at < 0 ? 0 : at < length ? at : length - 1)];
    };
    sequence_ = load(time), sequence_before_ = load(before);
  }

  // Bit i is set if the state is zeroed before step i.
  SSM_INLINE unsigned read() const {
    return kForm == Form::kPacked ? __ballot_sync(kWholeWarp, sequence_ != sequence_before_) : 0;
  }

 private:
  const Block<Element, kForm>& block_;
  int64_t sequence_ = 0, sequence_before_ = 0;
};

// A thread's states and rates. With more than one round they take turns in registers, and wait in the cells.
class ResidentStates {
 public:
  static constexpr int kFloatsPerCell = 2;
  States h, rate;

  SSM_INLINE ResidentStates(float* cells, int rounds)
      : cells_(reinterpret_cast<float4*>(cells) + threadIdx.x), rounds_(rounds) {}

  SSM_INLINE void store(int round, bool with_rates) const {
    for (int q = 0; q < 2; ++q) {
      cells_of(round)[q * kThreads] = h.quad(q);
      if (with_rates) cells_of(round)[(2 + q) * kThreads] = rate.quad(q);
    }
  }
  SSM_INLINE void load(int round) {
    for (int q = 0; q < 2; ++q) {
      h.set_quad(q, cells_of(round)[q * kThreads]);
      rate.set_quad(q, cells_of(round)[(2 + q) * kThreads]);
    }
  }
  SSM_INLINE void finish(int round) {
    if (rounds_ == 1) return;
    store(round, false);
    load(round + 1 == rounds_ ? 0 : round + 1);
  }

 private:
  SSM_INLINE float4* cells_of(int round) const { return cells_ + int64_t{round} * (4 * kThreads); }

  float4* cells_;
  int rounds_;
};

// The sum of the two warps' shares of this thread's strip.
SSM_INLINE Strip add_shares(const Tile (&shares)[kWarps]) {
  Strip sum = shares[0].strip();
  const Strip other = shares[1].strip();
  for (int i = 0; i < kStripSteps; ++i) sum[i] += other[i];
  return sum;
}

}  // namespace ssm::selective
