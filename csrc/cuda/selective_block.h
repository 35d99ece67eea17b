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

  SSM_INLINE Rows rows_of(const Tokens& x) const {
    const int64_t channel = first_channel + warp_index() * kPatchSide;
    const int rows = min(max(channels - warp_index() * kPatchSide, 0), kPatchSide);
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
    for (int i = 0; i < kWarpStates; ++i) {
      rates[i] *= kLog2E;
      if (rates[i] < -FLT_MAX) rates[i] = -FLT_MAX;  // so that a step of 0 still gives a decay of 1
    }
    return rates;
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
                buffers[warp_index()]) {}

  SSM_INLINE void fetch(int ordinal, int round) const {
    reader_.fetch(block_.chunk(ordinal), round, round + 1 == block_.plan.rounds);
  }

  // Fills `tile` for `round`. Unless that is the block's last, fetches the next and tells `fetch_more` which
  // it is. Chunks follow in `order`, 1 or -1. The warp must have waited for its copies, and the block have
  // left the tile.
  template <class Fetch>
  SSM_INLINE void stage(Tile& tile, int ordinal, int round, int order, Fetch fetch_more) const {
    tile.put_strip(reader_.read());
    __syncthreads();
    if (++round == block_.plan.rounds) round = 0, ordinal += order;
    if (order > 0 ? ordinal < block_.end_chunk : ordinal >= block_.first_chunk) {
      fetch(ordinal, round), fetch_more(ordinal, round);
    }
  }
  SSM_INLINE void stage(Tile& tile, int ordinal, int round, int order) const {
    stage(tile, ordinal, round, order, [](int, int) {});
  }

 private:
  const Block<Element, kForm>& block_;
  typename Block<Element, kForm>::Reader reader_;
};

// Calls `walk(round)` for each round of a chunk. If there are several, `swap(round)` follows each.
template <class Walk, class Swap>
SSM_INLINE void for_each_round(const Plan& plan, Walk walk, Swap swap) {
  int round = 0;
#pragma unroll 1
  do {
    walk(round);
    if (pinned(plan.rounds) > 1) {
      swap(round);
      wait_for_copies();
      __syncthreads();
    }
  } while (++round < plan.rounds);
}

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

// A thread's states before each chunk but the first.
class Checkpoints {
 public:
  template <class Block>
  SSM_INLINE explicit Checkpoints(const Block& block)
      : state_stride_(block.channels * kFloatBytes), live_states_(pinned(block.live_states(0))) {
    const Sizes& sizes = block.scan.sizes;
    chunk_stride_ = sizes.channels * sizes.state * kFloatBytes;
    const int64_t own =
        block.first_channel * sizes.state + block.first_state(0) * block.channels + lane_index();
    const int64_t chunks_before = block.batch * (block.plan.chunks - 1) - 1;
    first_ = pinned(address_of(block.scan.checkpoints) + chunks_before * chunk_stride_ + own * kFloatBytes);
  }

  // Calls `move(i, address, exists)` for each of the thread's states in `round`.
  template <class Move>
  SSM_INLINE void for_each(unsigned ordinal, unsigned round, Move move) const {
    const int64_t address =
        pinned(first_ + ordinal * chunk_stride_ + int64_t{round} * (kRoundStates * state_stride_));
    const int live = live_states_ - static_cast<int>(round) * kRoundStates;
    const unsigned stride = pinned(static_cast<int>(state_stride_));
    for (int i = 0; i < kWarpStates; ++i) move(i, address + int64_t{stride} * i, i < live);
  }

 private:
  static constexpr int kFloatBytes = sizeof(float);

  unsigned state_stride_;
  int live_states_;
  int64_t first_, chunk_stride_;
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
  SSM_INLINE void swap_for_next(int round) {
    store(round, false);
    load(round + 1 == rounds_ ? 0 : round + 1);
  }

 private:
  SSM_INLINE float4* cells_of(unsigned round) const { return cells_ + int64_t{round} * (4 * kThreads); }

  float4* cells_;
  int rounds_;
};

}  // namespace ssm::selective
