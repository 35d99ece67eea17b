// The selective scan, backward. csrc/math/selective.h has the equations.
//
// For each chunk, from the last, a thread prepares its strip of tokens, walks its channel's states
// (selective_rings.h), and turns the sums into its strip's gradients.
#include <array>

#include "selective_rings.h"
#include "selective_spans.h"
#include "selective_totals.h"

namespace ssm::selective {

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
  shared.steps.put_strip(steps.value);
  shared.drives.put_strip(drives);
  shared.d_y.put_strip(d_y);
  shared.inputs.put_strip(u);
  shared.step_slopes.put_strip(steps.slope);
  return d_D;
}

template <class Element>
SSM_INLINE void share_sums(BackwardShared<Element>& shared, const ChunkSums& sums) {
  Row d_drives, d_steps;
  for (int t = 0; t < kChunkSteps; ++t) {
    d_drives[t] = sums.tokens[t].d_drive, d_steps[t] = sums.tokens[t].d_step_by_log2e;
  }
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
  const Strip y = add_strips(shared.y[0], shared.y[1]);
  const Strip d_steps = add_strips(shared.d_steps[0], shared.d_steps[1]);
  const Strip d_drives = add_strips(shared.drives, shared.coefficients);
  const Strip u = shared.inputs.strip(), steps = shared.steps.strip(), slopes = shared.step_slopes.strip();
  const Strip d_y = shared.d_y.strip(), d_z_factors = shared.d_z_factors.strip();
  StripGradients d{};
  for (int i = 0; i < kStripSteps; ++i) {
    const auto token =
        token_gradients<float>({d_drives[i], d_steps[i]}, u[i], {steps[i], slopes[i]}, D, d_y[i]);
    d.u[i] = token.u, d.delta[i] = token.delta, d.z[i] = (y[i] + D * u[i]) * d_z_factors[i];
    // A step past the end has no slope, but its sums can be infinite.
    if (slopes[i] != 0.0f) d.bias += token.delta;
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
    if (call.d.initial_state && !block.span) {
      block.store_states(call.d.initial_state, block.batch, round, carry);
    }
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
    start_together(u.copy_of(chunk), delta.copy_of(chunk), z.copy_of(chunk), d_out.copy_of(chunk));
    restarts.fetch(chunk);
  };
  fetch_tokens(block.end_chunk - 1);
  coefficients.fetch(block.end_chunk - 1, 0);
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
      const int state = block.first_state(round) + state_in_turn(kWarpStates - 1);
      if (state < scan.sizes.state) {
        float4* const quads = own.share[thread] + (chunk.index * scan.sizes.state + state) * (2 * kRings);
        quads[0] = quarter.quad(0), quads[1] = quarter.quad(1);
      }
    };
    for_each_round(plan, walk, [](int) {});
    share_sums(shared, sums);

    const StripGradients gradients = finish_tokens(shared, own.D[thread]);
    own.d_bias[thread] += gradients.bias;
    d_u.write(gradients.u, chunk, shared.d_steps[1]);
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
  const Form form = choose_form(call.scan, call.d_out, call.d.u, call.d.delta, call.d.z);
  return with_element(call.scan.sizes.dtype, [&](auto element) {
    using Element = decltype(element);
    if (const char* error = summarise_spans<-1, Element>(call.queue, {call.scan, plan, call.d_out}, form)) {
      return error;
    }
    const std::array kernels = {
        selective_backward<Element, Form::kAligned>, selective_backward<Element, Form::kTimeLast>,
        selective_backward<Element, Form::kChannelLast>, selective_backward<Element, Form::kAny>,
        selective_backward<Element, Form::kPacked>};
    const int shared_bytes = plan.shared_bytes(sizeof(BackwardShared<Element>));
    const auto kernel = kernels[static_cast<int>(form)];
    const char* error = launch(call.queue, kernel, plan.blocks, kThreads, shared_bytes, call);
    return error ? error : add_totals<Element>(call);
  });
}

}  // namespace ssm::selective
