// The backward walk through one round of one chunk.
//
// In the walk a thread owns one channel and takes its warp's 8 states one at a time: it carries the
// gradient back through the 16 steps, and then recomputes the state from the checkpoint. That order keeps
// fewer values in registers than the other.
//
// dB and dC are sums over the lanes. The lanes form four rings of 8, and those of a ring take the states in
// turns that are staggered by one. A state's running sums travel round the ring to the lane whose turn it is,
// so each term costs one shuffle, and its addition is part of the multiply-add that forms it.
#pragma once

#include "selective_block.h"

namespace ssm::selective {

constexpr int kRings = kLanes / kWarpStates;

// What a thread keeps from chunk to chunk, beside its states.
struct Belongings {
  float bias[kThreads], D[kThreads], d_bias[kThreads], d_D[kThreads];
  float4* share[kThreads];  // its first place among the shares of dB and dC
};

template <class Element>
struct BackwardShared {
  RawPatch<Element> u[kWarps], delta[kWarps], z[kWarps], d_out[kWarps], raw_coefficients[kWarps];
  Tile steps, d_y;
  Tile drives, coefficients;  // After the walk these hold the warps' sums for d drive, to fit more blocks.

  // These wait here while the walk needs the registers.
  Tile inputs, step_slopes, d_z_factors;
  Belongings own;

  Tile y[kWarps], d_steps[kWarps];
  float first_states[2][kRoundStates][kLanes];  // of this round and the next
};

// Which of its warp's states a lane takes in `turn`.
SSM_INLINE int state_in_turn(int turn) { return (lane_index() / kRings + turn) % kWarpStates; }

// The cells of one state for each of a block's threads.
struct Cells {
  static constexpr int kFloatsPerCell = 3;
  float rate[kThreads], carry[kThreads], d_A[kThreads];
};

// A chunk's sums over the warp's states, for the lane's channel.
struct ChunkSums {
  Row y;
  TokenSums<float> tokens[kChunkSteps];
};

// Of lane pairs that differ in `bit`, the lower gets the sum of their `first`, and the upper of their
// `second`.
SSM_INLINE float add_across(int bit, float first, float second) {
  const bool upper = lane_index() & bit;
  return (upper ? second : first) + __shfl_xor_sync(kWholeWarp, upper ? first : second, bit);
}

// Returns a quarter of dB and dC of the state of the lane's last turn, summed over the warp's channels.
template <class Element>
SSM_INLINE Strip walk_round(ChunkSums& sums, Cells* cells, const BackwardShared<Element>& shared, int parity,
                            unsigned restarts) {
  const int lane = lane_index(), lane_ahead = (lane + kRings) % kLanes;
  const Row step = shared.steps.row(lane), drive = shared.drives.row(lane), d_y = shared.d_y.row(lane);
  Row d_B{}, d_C{};
  float next_rate = cells->rate[threadIdx.x], next_carry = cells->carry[threadIdx.x];
#pragma unroll 1
  for (int turn = 0; turn < kWarpStates; ++turn) {
    const float rate = next_rate;
    float carry = next_carry;
    const Cells& next = cells[(turn + 1) % kWarpStates];
    next_rate = next.rate[threadIdx.x], next_carry = next.carry[threadIdx.x];
    const int state = warp_index() * kWarpStates + state_in_turn(turn);
    const Row C = shared.coefficients.row(kRoundStates + state);
    Row a, later;  // `later` is the carry that reaches each step
#pragma unroll
    for (int t = kChunkSteps - 1; t >= 0; --t) {
      a[t] = decay(step[t], rate), later[t] = carry;
      const float g = retreat_carry(carry, a[t], d_y[t], C[t]);
      d_B[t] = __shfl_sync(kWholeWarp, d_B[t], lane_ahead) + g * drive[t];
      if (restarts >> t & 1) carry = 0.0f;
    }
    cells[turn].carry[threadIdx.x] = carry;
    const Row B = shared.coefficients.row(state);
    const float earlier_d_A = cells[turn].d_A[threadIdx.x];
    float h = shared.first_states[parity][state][lane];
    float d_A = 0.0f;  // apart from the long sum, which would round each small term
#pragma unroll
    for (int t = 0; t < kChunkSteps; ++t) {
      if (restarts >> t & 1) h = 0.0f;
      const float kept = advance(h, sums.y[t], a[t], drive[t], B[t], C[t]);
      d_C[t] = __shfl_sync(kWholeWarp, d_C[t], lane_ahead) + gradient_of_C(h, d_y[t]);
      retreat(later[t], sums.tokens[t], d_A, a[t], kept, rate, step[t], d_y[t], B[t], C[t]);
    }
    cells[turn].d_A[threadIdx.x] = earlier_d_A + d_A;
  }
  Strip quarter;
#pragma unroll
  for (int i = 0; i < kStripSteps; ++i) {
    const int j = kStripSteps + i;
    quarter[i] = add_across(1, add_across(2, d_B[i], d_C[i]), add_across(2, d_B[j], d_C[j]));
  }
  return quarter;
}

}  // namespace ssm::selective
