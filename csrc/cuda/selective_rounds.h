// What a block of the selective scan needs as it goes from round to round and from chunk to chunk.
#pragma once

#include "selective_block.h"

namespace ssm::selective {

// Brings B and C into a tile, one round ahead. Rows 0 to 15 of the tile are B, and the others are C.
template <class Element, Form kForm>
class CoefficientStream {
 public:
  SSM_INLINE CoefficientStream(const Block<Element, kForm>& block, RawPatch<Element> (&buffers)[kWarps])
      : block_(block),
        reader_(warp_index() ? block.rows_of(block.scan.C) : block.rows_of(block.scan.B),
                buffers[warp_index()]) {}

  SSM_INLINE void fetch(int ordinal, int round) const {
    reader_.copy_of(block_.chunk(ordinal), round, round + 1 == block_.plan.rounds).start();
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
      fetch(ordinal, round);
      fetch_more(ordinal, round);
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

// Finds where packed sequences start, one chunk ahead. Lanes i and 16 + i look at step i, and each at one
// word of its index, which halves the registers that wait through the walk.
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
      const int64_t token = block_.batch * length + (at < 0 ? 0 : at < length ? at : length - 1);
      return reinterpret_cast<const uint32_t*>(block_.scan.seq_idx + token)[lane_index() / kChunkSteps];
    };
    sequence_ = load(time), sequence_before_ = load(before);
  }

  // Bit i is set if the state is zeroed before step i.
  SSM_INLINE unsigned read() const {
    if (kForm != Form::kPacked) return 0;
    const unsigned differences = __ballot_sync(kWholeWarp, sequence_ != sequence_before_);
    return differences | differences >> kChunkSteps;
  }

 private:
  const Block<Element, kForm>& block_;
  uint32_t sequence_ = 0, sequence_before_ = 0;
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
