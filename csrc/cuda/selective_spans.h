// Splitting time between blocks. Over a span, the state and its gradient each pass through an affine map:
//
//   h ← exp(A·ΣΔ)·h + (what the span makes of h = 0), or only the last term if a sequence starts in the span
//
// A first kernel writes each span's map as its summary. A block of the main kernel applies those before its
// own.
#pragma once

#include "selective_rounds.h"

namespace ssm::selective {

struct SummaryCall {
  Scan scan;
  Plan plan;
  Tokens d_out;
};

template <class Element>
struct SummaryShared {
  RawPatch<Element> source[kWarps], delta[kWarps], z[kWarps], raw_coefficients[kWarps];
  Tile steps, inputs, coefficients;
};

// A summary is rows of 32 channels: one for each state, then ΣΔ, then whether a sequence starts.
SSM_INLINE float* summary_of(const Scan& scan, const Plan& plan, int spans_ahead) {
  const int64_t block = blockIdx.x + spans_ahead * scan.sizes.groups * plan.group_tiles;
  return scan.workspace + block * plan.summary_floats;
}

// Takes `h` through the spans that precede the block's own. kOrder is 1 for the state and -1 for its
// gradient.
template <int kOrder, class Block>
SSM_INLINE States enter_span(const Block& block, int round, States h, const States& rate) {
  const Plan& plan = block.plan;
#pragma unroll 2
  for (int away = kOrder > 0 ? block.span : plan.spans - 1 - block.span; away > 0; --away) {
    const float* summary = summary_of(block.scan, plan, -kOrder * away) + lane_index();
    const float* states = summary + int64_t{block.first_state(round)} * kLanes;
    const float total_step = summary[plan.summary_floats - 2 * kLanes];
    const bool restarts = summary[plan.summary_floats - kLanes];
    for (int i = 0; i < kWarpStates; ++i) {
      // A growing mode may overflow over a whole span, though nothing has entered it yet.
      h[i] = states[i * kLanes] + (restarts || h[i] == 0.0f ? 0.0f : decay(total_step, rate[i]) * h[i]);
    }
  }
  return h;
}

template <int kOrder, class Element>
SSM_INLINE void summarise_round(ResidentStates& states, const SummaryShared<Element>& shared,
                                unsigned restarts) {
  const int first_row = (kOrder > 0 ? 0 : kRoundStates) + warp_index() * kWarpStates;
  float unused = 0.0f;

#pragma unroll
  for (int n = 0; n < 4; ++n) {
    const int q = kOrder > 0 ? n : 3 - n;
    const Floats<4> step = shared.steps.quad(lane_index(), q), input = shared.inputs.quad(lane_index(), q);
#pragma unroll
    for (int i = 0; i < kWarpStates; ++i) {
      const Floats<4> coefficient = shared.coefficients.quad(first_row + i, q);
      float& h = states.h[i];
#pragma unroll
      for (int m = 0; m < 4; ++m) {
        const int t = kOrder > 0 ? m : 3 - m;
        const float a = decay(step[t], states.rate[i]);
        if (kOrder < 0) retreat_carry(h, a, input[t], coefficient[t]);
        if (restarts >> (4 * q + t) & 1) h = 0.0f;
        if (kOrder > 0) advance(h, unused, a, input[t], coefficient[t], 0.0f);
      }
    }
  }
}

template <int kOrder, class Element, Form kForm>
static __global__ void __launch_bounds__(kThreads, 6) selective_summary(const SummaryCall call) {
  const Scan& scan = call.scan;
  const Plan& plan = call.plan;
  const Block<Element, kForm> block(scan, plan);
  if (block.span == (kOrder > 0 ? plan.spans - 1 : 0)) return;  // No span follows it.

  auto& shared = *reinterpret_cast<SummaryShared<Element>*>(shared_memory());
  const bool gated = kOrder < 0 && scan.z.data;
  const auto source = block.reader(kOrder > 0 ? scan.u : call.d_out, shared.source);
  const auto delta = block.reader(scan.delta, shared.delta), z = block.reader(scan.z, shared.z);
  const CoefficientStream coefficients(block, shared.raw_coefficients);
  Restarts restarts(block);
  const auto fetch_tokens = [&](int ordinal) {
    const Chunk chunk = block.chunk(ordinal);
    start_together(source.copy_of(chunk), delta.copy_of(chunk));
    restarts.fetch(chunk);
    if (gated) z.copy_of(chunk).start();
  };
  int ordinal = kOrder > 0 ? block.first_chunk : block.end_chunk - 1;
  fetch_tokens(ordinal);
  coefficients.fetch(ordinal, 0);

  ResidentStates states(block.cells(&shared + 1), plan.rounds);
  for (int round = plan.rounds - 1; round >= 0; --round) {
    states.h = {}, states.rate = block.rates(round);
    states.store(round, true);
  }
  const float bias = block.of_strip(scan.delta_bias);
  float total_step = 0.0f;
  unsigned any_restarts = 0;

  for (; block.owns(ordinal); ordinal += kOrder) {
    wait_for_copies();
    __syncthreads();
    const Strip steps = block.step_sizes(delta.read(), bias, block.chunk(ordinal)).value;
    Strip inputs = source.read();
    float strip_step = 0.0f;
    for (int i = 0; i < kStripSteps; ++i) {
      strip_step += steps[i];
      if (kOrder > 0) inputs[i] *= steps[i];
    }
    total_step += strip_step;
    if (gated) {
      const Strip gates = z.read();
      for (int i = 0; i < kStripSteps; ++i) inputs[i] *= silu(gates[i]).value;
    }
    shared.steps.put_strip(steps);
    shared.inputs.put_strip(inputs);
    const unsigned restart_bits = restarts.read();
    any_restarts |= restart_bits;
    __syncwarp();
    if (block.owns(ordinal + kOrder)) fetch_tokens(ordinal + kOrder);
    const auto walk = [&](int round) {
      coefficients.stage(shared.coefficients, ordinal, round, kOrder);
      restart_bits ? summarise_round<kOrder>(states, shared, restart_bits)
                   : summarise_round<kOrder>(states, shared, 0);
    };
    for_each_round(plan, walk, [&](int round) { states.swap_for_next(round); });
  }

  float* const summary = summary_of(scan, plan, 0);
  for (int round = 0; round < plan.rounds; ++round) {
    float* const own = summary + int64_t{block.first_state(round)} * kLanes + lane_index();
    for (int i = 0; i < kWarpStates; ++i) own[i * kLanes] = states.h[i];
    states.swap_for_next(round);
  }
  total_step += __shfl_xor_sync(kWholeWarp, total_step, 1);
  const int half = threadIdx.x % 2;
  summary[plan.summary_floats - (2 - half) * kLanes + threadIdx.x / 2] =
      half ? any_restarts != 0 : total_step;
}

template <class Element>
int summary_shared_bytes(const Plan& plan) {
  return plan.shared_bytes(sizeof(SummaryShared<Element>));
}

// Why the launch failed, or null. Exponentials bound this kernel, so one form serves all that are not
// aligned.
template <int kOrder, class Element>
const char* summarise_spans(Queue queue, const SummaryCall& call, Form form) {
  if (call.plan.spans == 1) return nullptr;
  const auto kernel = form == Form::kAligned       ? selective_summary<kOrder, Element, Form::kAligned>
                      : form == Form::kChannelLast ? selective_summary<kOrder, Element, Form::kChannelLast>
                                                   : selective_summary<kOrder, Element, Form::kPacked>;
  return launch(queue, kernel, call.plan.blocks, kThreads, summary_shared_bytes<Element>(call.plan), call);
}

}  // namespace ssm::selective
