// The selective scan, backward. csrc/math/selective.h has the equations.
//
// In the walk a thread owns one channel and takes its warp's 8 states one at a time: it recomputes the
// chunk's 16 values of that state from the checkpoint, in registers, and walks back through them.
//
// dB and dC are sums over the lanes. The lanes form four rings of 8, and those of a ring take the states in
// turns that are staggered by one. A state's running sums travel round the ring to the lane whose turn it is,
// so each term costs one shuffle, and its addition is part of the multiply-add that forms it.
#include "selective_spans.h"
#include "selective_totals.h"

namespace ssm::selective {

constexpr int kRings = kLanes / kWarpStates;

template <class Element>
struct BackwardShared {
  RawPatch<Element> u[kWarps], delta[kWarps], z[kWarps], d_out[kWarps], raw_coefficients[kWarps];
  Tile steps, drives, d_y, coefficients;
  Tile inputs, step_slopes, d_z_factors;  // wait here while the walk needs the registers
  Tile y[kWarps], d_drives[kWarps], d_steps[kWarps];
  float first_states[2][kRoundStates][kLanes];  // of this round and the next
};

// Which of its warp's states a lane takes in `turn`.
SSM_INLINE int state_in_turn(int turn) { return (lane_index() / kRings + turn) % kWarpStates; }

// The cells of one state for each of a block's threads.
struct Cells {
  static constexpr int kFloatsPerCell = 3;
  float rate[kThreads], carry[kThreads], d_A[kThreads];
};

struct Cell {
  float rate, carry, d_A;
};

SSM_INLINE Cell load_cell(const Cells& cells) {
  return {cells.rate[threadIdx.x], cells.carry[threadIdx.x], cells.d_A[threadIdx.x]};
}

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
  Cell next = load_cell(cells[0]);
#pragma unroll 1
  for (int turn = 0; turn < kWarpStates; ++turn) {
    Cell cell = next;
    next = load_cell(cells[(turn + 1) % kWarpStates]);
    const int state = warp_index() * kWarpStates + state_in_turn(turn);
    const Row B = shared.coefficients.row(state), C = shared.coefficients.row(kRoundStates + state);
    float h = shared.first_states[parity][state][lane];
    Row a, kept;
#pragma unroll
    for (int t = 0; t < kChunkSteps; ++t) {
      if (restarts >> t & 1) h = 0.0f;
      a[t] = decay(step[t], cell.rate);
      kept[t] = advance(h, sums.y[t], a[t], drive[t], B[t], C[t]);
      d_C[t] = __shfl_sync(kWholeWarp, d_C[t], lane_ahead) + gradient_of_C(h, d_y[t]);
    }
    float d_A = 0.0f;  // apart from the long sum, which would round each small term
#pragma unroll
    for (int t = kChunkSteps - 1; t >= 0; --t) {
      const float g =
          retreat(cell.carry, sums.tokens[t], d_A, a[t], kept[t], cell.rate, step[t], d_y[t], B[t], C[t]);
      d_B[t] = __shfl_sync(kWholeWarp, d_B[t], lane_ahead) + g * drive[t];
      if (restarts >> t & 1) cell.carry = 0.0f;
    }
    cells[turn].carry[threadIdx.x] = cell.carry, cells[turn].d_A[threadIdx.x] = cell.d_A + d_A;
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
  shared.d_drives[warp_index()].put_row(lane_index(), d_drives);
  shared.d_steps[warp_index()].put_row(lane_index(), d_steps);
  __syncthreads();
}

struct StripGradients {
  Strip u, delta, z;
  float bias;
};

template <class Element>
SSM_INLINE StripGradients finish_tokens(const BackwardShared<Element>& shared, float D) {
  const Strip y = add_shares(shared.y), d_drives = add_shares(shared.d_drives),
              d_steps = add_shares(shared.d_steps);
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

// Starts to copy the warp's states before a chunk.
template <class Block>
SSM_INLINE void fetch_first_states(const Block& block, int ordinal, int round,
                                   float (&target)[kRoundStates][kLanes]) {
  const Scan& scan = block.scan;
  const float* source = ordinal ? scan.checkpoints + block.checkpoint_at(ordinal, round)
                                : scan.initial_state + block.states_at(block.batch, round);
  const int stride = ordinal ? block.channels : 1;
  const int live = ordinal || scan.initial_state ? block.live_states(round) : 0;
  for (int i = 0; i < kWarpStates; ++i) {
    copy_float(&target[warp_index() * kWarpStates + i][lane_index()], source + i * stride, i < live);
  }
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
      const Cell cell = load_cell(cells[turn_of_state(i)]);
      carry[i] = cell.carry, d_A[i] = cell.d_A;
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
  int parity = 1;
  const auto fetch = [&](int ordinal, int round) {
    coefficients.fetch(ordinal, round);
    fetch_first_states(block, ordinal, round, shared.first_states[parity ^ 1]);
    if (round) return;
    const Chunk chunk = block.chunk(ordinal);
    u.fetch(chunk, block.warp_channels), delta.fetch(chunk, block.warp_channels);
    d_out.fetch(chunk, block.warp_channels), restarts.fetch(chunk);
    if (gated) z.fetch(chunk, block.warp_channels);
  };
  fetch(block.end_chunk - 1, 0);

  Cells* const cells = reinterpret_cast<Cells*>(block.cells(&shared + 1));
  fill_cells(block, cells, call.d_last_state);
  const float bias = block.of_strip(scan.delta_bias), D = block.of_strip(scan.D);
  const auto d_u = block.writer(call.d.u), d_delta = block.writer(call.d.delta), d_z = block.writer(call.d.z);
  const int64_t tile = (block.batch * scan.sizes.groups + block.group) * plan.group_tiles + block.tile;
  float4* const share = reinterpret_cast<float4*>(scan.workspace + call.shares.coefficients_at +
                                                  tile * call.shares.tile_floats);
  float d_D = 0.0f, d_bias = 0.0f;

  for (int ordinal = block.end_chunk - 1; ordinal >= block.first_chunk; --ordinal) {
    const Chunk chunk = block.chunk(ordinal);
    wait_for_copies();
    __syncwarp();
    d_D +=
        prepare_tokens(shared, u.read(), block.step_sizes(delta.read(), bias, chunk), d_out.read(), gated, z);
    const unsigned restart_bits = restarts.read();

    ChunkSums sums{};
#pragma unroll 1
    for (int round = 0; round < plan.rounds; ++round) {
      parity ^= 1;
      coefficients.stage(shared.coefficients, ordinal, round, -1, fetch);
      const Strip quarter = walk_round(sums, cells + round * kWarpStates, shared, parity, restart_bits);
      if (const int state = block.first_state(round) + state_in_turn(kWarpStates - 1);
          state < scan.sizes.state) {
        float4* const own =
            share + ((chunk.index * scan.sizes.state + state) * kRings + lane_index() % kRings) * 2;
        own[0] = quarter.quad(0), own[1] = quarter.quad(1);
      }
    }
    share_sums(shared, sums);

    const StripGradients gradients = finish_tokens(shared, D);
    d_bias += gradients.bias;
    d_u.write(gradients.u, chunk, shared.d_drives[0]),
        d_delta.write(gradients.delta, chunk, shared.d_steps[0]);
    if (gated) d_z.write(gradients.z, chunk, shared.y[0]);
  }
  finish_span(block, call, cells, d_D, d_bias);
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
  const Form form = choose_form(call.scan, call.d_out, call.d.u, call.d.delta, call.d.z);
  return with_element(call.scan.sizes.dtype, [&](auto element) {
    using Element = decltype(element);
    if (const char* error = summarise_spans<-1, Element>(call.queue, {call.scan, plan, call.d_out}, form))
      return error;
    const auto kernel = form == Form::kAligned   ? selective_backward<Element, Form::kAligned>
                        : form == Form::kStrided ? selective_backward<Element, Form::kStrided>
                                                 : selective_backward<Element, Form::kPacked>;
    const int shared_bytes = plan.shared_bytes(sizeof(BackwardShared<Element>));
    if (const char* error = launch(call.queue, kernel, plan.blocks, kThreads, shared_bytes, call))
      return error;
    return add_totals<Element>(call);
  });
}

}  // namespace ssm::selective
