// The selective scan, backward. csrc/math/selective.h has the equations.
//
// In the walk a thread owns one channel and takes its warp's 8 states one at a time: it recomputes the
// chunk's 16 values of that state from the checkpoint, in registers, and walks back through them.
//
// dB and dC are sums over the lanes. The lanes form four rings of 8, and those of a ring take the states in
// turns that are staggered by one. A state's running sums travel round the ring to the lane whose turn it is,
// so each term costs one shuffle, and its addition is part of the multiply-add that forms it.
#include <array>

#include "selective_spans.h"
#include "selective_totals.h"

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
    Row a, later;
#pragma unroll
    for (int t = kChunkSteps - 1; t >= 0; --t) {
      a[t] = decay(step[t], rate), later[t] = carry;
      d_B[t] =
          __shfl_sync(kWholeWarp, d_B[t], lane_ahead) + retreat_carry(carry, a[t], d_y[t], C[t]) * drive[t];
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
    const int later = kStripSteps + i;
    quarter[i] = add_across(1, add_across(2, d_B[i], d_C[i]), add_across(2, d_B[later], d_C[later]));
  }
  return quarter;
}

// Puts what the walk and `finish_tokens` need of this thread's strip in the tiles. Returns its share of dD.
template <class Element, class Reader>
SSM_INLINE float prepare_tokens(BackwardShared<Element>& shared, const Strip& u,
                                const Activation<Strip>& steps, Strip d_y, bool gated, const Reader& z) {
  if (gated) {
    Strip d_z_factors = z.read();
    for (int i = 0; i < kStripSteps; ++i) {
      const Activation<float> gate = silu(d_z_factors[i]);
      d_z_factors[i] = d_y[i] * gate.slope;
      d_y[i] *= gate.value;
    }
    shared.d_z_factors.put_strip(d_z_factors);
  }
  Strip drives;
  float d_D = 0.0f;
  for (int i = 0; i < kStripSteps; ++i) {
    drives[i] = steps.value[i] * u[i];
    d_D += d_y[i] * u[i];
  }
  shared.steps.put_strip(steps.value), shared.drives.put_strip(drives), shared.d_y.put_strip(d_y);
  shared.inputs.put_strip(u), shared.step_slopes.put_strip(steps.slope);
  return d_D;
}

template <class Element>
SSM_INLINE void share_sums(BackwardShared<Element>& shared, const ChunkSums& sums) {
  Row d_drives, d_steps;
  for (int t = 0; t < kChunkSteps; ++t)
    d_drives[t] = sums.tokens[t].d_drive, d_steps[t] = sums.tokens[t].d_step_by_log2e;
  shared.y[warp_index()].put_row(lane_index(), sums.y);
  shared.d_steps[warp_index()].put_row(lane_index(), d_steps);
  __syncthreads();
  (warp_index() ? shared.coefficients : shared.drives).put_row(lane_index(), d_drives);
  __syncthreads();
}

struct StripGradients {
  Strip u, delta, z;
  float bias;
};

template <class Element>
SSM_INLINE StripGradients finish_tokens(const BackwardShared<Element>& shared, float D) {
  const Strip y = add_strips(shared.y[0], shared.y[1]),
              d_steps = add_strips(shared.d_steps[0], shared.d_steps[1]);
  const Strip d_drives = add_strips(shared.drives, shared.coefficients);
  const Strip u = shared.inputs.strip(), steps = shared.steps.strip(), slopes = shared.step_slopes.strip();
  const Strip d_y = shared.d_y.strip(), d_z_factors = shared.d_z_factors.strip();
  StripGradients d{};
  for (int i = 0; i < kStripSteps; ++i) {
    const auto token =
        token_gradients<float>({d_drives[i], d_steps[i]}, u[i], {steps[i], slopes[i]}, D, d_y[i]);
    d.u[i] = token.u, d.delta[i] = token.delta, d.z[i] = (y[i] + D * u[i]) * d_z_factors[i];
    d.bias += token.delta;
  }
  return d;
}

// The turn in which a lane takes its warp's state `i`.
SSM_INLINE int turn_of_state(int i) { return (i + kWarpStates - lane_index() / kRings) % kWarpStates; }

template <class Block>
SSM_INLINE void fill_cells(const Block& block, Cells* cells, const float* d_last_state) {
  for (int round = 0; round < block.plan.rounds; ++round, cells += kWarpStates) {
    const States rate = block.rates(round);
    const States carry =
        enter_span<-1>(block, round, block.load_states(d_last_state, block.batch, round), rate);
    for (int i = 0; i < kWarpStates; ++i) {
      Cells& own = cells[turn_of_state(i)];
      own.rate[threadIdx.x] = rate[i], own.carry[threadIdx.x] = carry[i], own.d_A[threadIdx.x] = 0.0f;
    }
  }
}

// Writes the block's share of the parameters' gradients, and that of the initial state.
template <class Block>
SSM_INLINE void finish_span(const Block& block, const BackwardCall& call, const Cells* cells, float d_D,
                            float d_bias) {
  const Sizes& sizes = call.scan.sizes;
  float* const share = call.scan.workspace + call.shares.parameters_at +
                       (block.batch * call.plan.spans + block.span) * call.shares.span_floats;
  for (int round = 0; round < call.plan.rounds; ++round, cells += kWarpStates) {
    States carry, d_A;
    for (int i = 0; i < kWarpStates; ++i) {
      const Cells& own = cells[turn_of_state(i)];
      carry[i] = own.carry[threadIdx.x], d_A[i] = own.d_A[threadIdx.x];
    }
    block.store_states(share, 0, round, d_A);
    if (call.d.initial_state && !block.span)
      block.store_states(call.d.initial_state, block.batch, round, carry);
  }
  const float sum = add_across(1, d_D, d_bias);
  if (const int channel = threadIdx.x / 2; channel < block.channels) {
    share[(sizes.state + threadIdx.x % 2) * sizes.channels + block.first_channel + channel] = sum;
  }
}

template <class Element, Form kForm>
static __global__ void __launch_bounds__(kThreads, 4) selective_backward(const BackwardCall call) {
  const Scan& scan = call.scan;
  const Plan& plan = call.plan;
  const Block<Element, kForm> block(scan, plan);
  auto& shared = *reinterpret_cast<BackwardShared<Element>*>(shared_memory());
  const bool gated = scan.z.data;
  const auto u = block.reader(scan.u, shared.u), delta = block.reader(scan.delta, shared.delta);
  const auto z = block.reader(scan.z, shared.z), d_out = block.reader(call.d_out, shared.d_out);
  const CoefficientStream coefficients(block, shared.raw_coefficients);
  Restarts restarts(block);
  const Checkpoints checkpoints(block);
  int parity = 1;
  const auto fetch_states = [&](int ordinal, int round) {
    float* const first_states = &shared.first_states[parity ^ 1][warp_index() * kWarpStates][lane_index()];
    const auto copy = [&](int i, int64_t at, bool exists) {
      copy_float(first_states + i * kLanes, at, exists);
    };
    ordinal ? checkpoints.for_each(ordinal, round, copy) : block.for_each_initial_state(round, copy);
  };
  const auto fetch_tokens = [&](int ordinal) {
    const Chunk chunk = block.chunk(ordinal);
    u.fetch(chunk), delta.fetch(chunk);
    d_out.fetch(chunk), restarts.fetch(chunk);
    if (gated) z.fetch(chunk);
  };
  fetch_tokens(block.end_chunk - 1), coefficients.fetch(block.end_chunk - 1, 0),
      fetch_states(block.end_chunk - 1, 0);

  Cells* const cells = reinterpret_cast<Cells*>(block.cells(&shared + 1));
  fill_cells(block, cells, call.d_last_state);
  const int thread = threadIdx.x;
  Belongings& own = shared.own;
  own.bias[thread] = block.of_strip(scan.delta_bias), own.D[thread] = block.of_strip(scan.D);
  own.d_bias[thread] = own.d_D[thread] = 0.0f;
  const auto d_u = block.writer(call.d.u), d_delta = block.writer(call.d.delta), d_z = block.writer(call.d.z);
  const int64_t tile = (block.batch * scan.sizes.groups + block.group) * plan.group_tiles + block.tile;
  float* const share = scan.workspace + call.shares.coefficients_at + tile * call.shares.tile_floats;
  own.share[thread] = reinterpret_cast<float4*>(share + lane_index() % kRings * kStripSteps);

  for (int ordinal = block.end_chunk - 1; ordinal >= block.first_chunk; --ordinal) {
    const Chunk chunk = block.chunk(ordinal);
    wait_for_copies();
    __syncwarp();
    const Activation<Strip> steps = block.step_sizes(delta.read(), own.bias[thread], chunk);
    own.d_D[thread] += prepare_tokens(shared, u.read(), steps, d_out.read(), gated, z);
    const unsigned restart_bits = restarts.read();
    __syncwarp();
    if (ordinal > block.first_chunk) fetch_tokens(ordinal - 1);

    ChunkSums sums{};
    const auto walk = [&](int round) {
      parity ^= 1;
      coefficients.stage(shared.coefficients, ordinal, round, -1, fetch_states);
      Cells* const own_cells = cells + round * kWarpStates;
      const Strip quarter = restart_bits ? walk_round(sums, own_cells, shared, parity, restart_bits)
                                         : walk_round(sums, own_cells, shared, parity, 0);
      if (const int state = block.first_state(round) + state_in_turn(kWarpStates - 1);
          state < scan.sizes.state) {
        float4* const quads = own.share[thread] + (chunk.index * scan.sizes.state + state) * (2 * kRings);
        quads[0] = quarter.quad(0), quads[1] = quarter.quad(1);
      }
    };
    for_each_round(plan, walk, [](int) {});
    share_sums(shared, sums);

    const StripGradients gradients = finish_tokens(shared, own.D[thread]);
    own.d_bias[thread] += gradients.bias;
    d_u.write(gradients.u, chunk, shared.d_steps[1]),
        d_delta.write(gradients.delta, chunk, shared.d_steps[0]);
    if (gated) d_z.write(gradients.z, chunk, shared.y[0]);
  }
  finish_span(block, call, cells, own.d_D[thread], own.d_bias[thread]);
}

SSM_EXPORT void selective_scan_backward_needs(const Sizes* sizes, Needs* needs) {
  const Plan plan(*sizes, Cells::kFloatsPerCell);
  *needs = with_element(sizes->dtype, [&](auto element) {
    using Element = decltype(element);
    const int shared_bytes = plan.shared_bytes(sizeof(BackwardShared<Element>));
    return Needs{Shares(*sizes, plan).end, plan.blocks, plan.spans, shared_bytes,
                 summary_shared_bytes<Element>(plan)};
  });
}

SSM_EXPORT const char* selective_scan_backward(const BackwardArguments* arguments) {
  const Plan plan(arguments->scan.sizes, Cells::kFloatsPerCell);
  const BackwardCall call{*arguments, plan, Shares(arguments->scan.sizes, plan)};
  const Form form = choose_form(call.scan, {call.d_out, call.d.u, call.d.delta, call.d.z});
  return with_element(call.scan.sizes.dtype, [&](auto element) {
    using Element = decltype(element);
    if (const char* error = summarise_spans<-1, Element>(call.queue, {call.scan, plan, call.d_out}, form))
      return error;
    const std::array kernels = {
        selective_backward<Element, Form::kAligned>, selective_backward<Element, Form::kTimeLast>,
        selective_backward<Element, Form::kAny>, selective_backward<Element, Form::kPacked>};
    const int shared_bytes = plan.shared_bytes(sizeof(BackwardShared<Element>));
    if (const char* error =
            launch(call.queue, kernels[static_cast<int>(form)], plan.blocks, kThreads, shared_bytes, call))
      return error;
    return add_totals<Element>(call);
  });
}

}  // namespace ssm::selective
