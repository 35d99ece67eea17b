// The selective scan, forward:
//
//   h ← exp(Δ·A)·h + Δ·u·B      out = (Σ C·h + D·u)·silu(z)
//
// In the walk a thread owns 8 states of one channel, in registers. B and C are the same for all lanes.
#include "selective_spans.h"

namespace ssm::selective {

struct ForwardArguments {
  Queue queue;
  Scan scan;
  Tokens out;
  float* last_state;
};

struct ForwardCall : ForwardArguments {
  Plan plan;
};

template <class Element>
struct ForwardShared {
  RawPatch<Element> u[kWarps], delta[kWarps], z[kWarps], raw_coefficients[kWarps];
  Tile steps, drives, coefficients, y[kWarps];
};

template <class Element>
SSM_INLINE void walk_round(ResidentStates& states, Row& y, const ForwardShared<Element>& shared,
                           unsigned restarts) {
  const int first_row = warp_index() * kWarpStates;
#pragma unroll
  for (int q = 0; q < 4; ++q) {
    const Floats<4> step = shared.steps.quad(lane_index(), q), drive = shared.drives.quad(lane_index(), q);
#pragma unroll
    for (int i = 0; i < kWarpStates; ++i) {
      const Floats<4> B = shared.coefficients.quad(first_row + i, q);
      const Floats<4> C = shared.coefficients.quad(kRoundStates + first_row + i, q);
#pragma unroll
      for (int t = 0; t < 4; ++t) {
        if (restarts >> (4 * q + t) & 1) states.h[i] = 0.0f;
        advance(states.h[i], y[4 * q + t], decay(step[t], states.rate[i]), drive[t], B[t], C[t]);
      }
    }
  }
}

template <class Element, Form kForm>
static __global__ void __launch_bounds__(kThreads, 6) selective_forward(const ForwardCall call) {
  const Scan& scan = call.scan;
  const Plan& plan = call.plan;
  const Block<Element, kForm> block(scan, plan);
  auto& shared = *reinterpret_cast<ForwardShared<Element>*>(shared_memory());
  const bool gated = scan.z.data;
  const auto u = block.reader(scan.u, shared.u), delta = block.reader(scan.delta, shared.delta);
  const auto z = block.reader(scan.z, shared.z);
  const CoefficientStream coefficients(block, shared.raw_coefficients);
  Restarts restarts(block);
  const auto fetch = [&](int ordinal, int round) {
    coefficients.fetch(ordinal, round);
    if (round) return;
    const Chunk chunk = block.chunk(ordinal);
    u.fetch(chunk, block.warp_channels), delta.fetch(chunk, block.warp_channels), restarts.fetch(chunk);
    if (gated) z.fetch(chunk, block.warp_channels);
  };
  fetch(block.first_chunk, 0);

  ResidentStates states(block.cells(&shared + 1), plan.rounds);
  for (int round = plan.rounds - 1; round >= 0; --round) {
    states.rate = block.rates(round);
    states.h =
        enter_span<1>(block, round, block.load_states(scan.initial_state, block.batch, round), states.rate);
    states.store(round, true);
  }
  const float bias = block.of_strip(scan.delta_bias), D = block.of_strip(scan.D);
  const auto out = block.writer(call.out);

  for (int ordinal = block.first_chunk; ordinal < block.end_chunk; ++ordinal) {
    const Chunk chunk = block.chunk(ordinal);
    wait_for_copies();
    __syncwarp();
    const Strip inputs = u.read(), steps = block.step_sizes(delta.read(), bias, chunk).value;
    Strip drives, gates;
    for (int i = 0; i < kStripSteps; ++i) drives[i] = steps[i] * inputs[i];
    shared.steps.put_strip(steps), shared.drives.put_strip(drives);
    if (gated) gates = z.read();
    const unsigned restart_bits = restarts.read();

    Row y{};
#pragma unroll 1
    for (int round = 0; round < plan.rounds; ++round) {
      coefficients.stage(shared.coefficients, ordinal, round, 1, fetch);
      if (scan.checkpoints && ordinal) {
        float* const checkpoint = scan.checkpoints + block.checkpoint_at(ordinal, round);
        for (int i = 0; i < kWarpStates; ++i) {
          if (i < block.live_states(round)) checkpoint[i * block.channels] = states.h[i];
        }
      }
      walk_round(states, y, shared, restart_bits);
      states.finish(round);
    }
    shared.y[warp_index()].put_row(lane_index(), y);
    __syncthreads();

    Strip outputs = add_shares(shared.y);
    for (int i = 0; i < kStripSteps; ++i) outputs[i] += D * inputs[i];
    if (gated) {
      for (int i = 0; i < kStripSteps; ++i) outputs[i] *= silu(gates[i]).value;
    }
    out.write(outputs, chunk, shared.y[0]);
  }

  if (!call.last_state || block.end_chunk < plan.chunks) return;
  for (int round = 0; round < plan.rounds; ++round) {
    block.store_states(call.last_state, block.batch, round, states.h);
    states.finish(round);
  }
}

SSM_EXPORT void selective_scan_forward_needs(const Sizes* sizes, Needs* needs) {
  const Plan plan(*sizes, ResidentStates::kFloatsPerCell);
  *needs = with_element(sizes->dtype, [&](auto element) {
    using Element = decltype(element);
    const int shared_bytes = plan.shared_bytes(sizeof(ForwardShared<Element>));
    return Needs{plan.end, plan.blocks, plan.spans, shared_bytes, summary_shared_bytes<Element>(plan)};
  });
}

SSM_EXPORT const char* selective_scan_forward(const ForwardArguments* arguments) {
  const ForwardCall call{*arguments, Plan(arguments->scan.sizes, ResidentStates::kFloatsPerCell)};
  const Form form = choose_form(call.scan, call.out);
  return with_element(call.scan.sizes.dtype, [&](auto element) {
    using Element = decltype(element);
    if (const char* error = summarise_spans<1, Element>(call.queue, {call.scan, call.plan, {}}, form))
      return error;
    const auto kernel = form == Form::kAligned   ? selective_forward<Element, Form::kAligned>
                        : form == Form::kStrided ? selective_forward<Element, Form::kStrided>
                                                 : selective_forward<Element, Form::kPacked>;
    const int shared_bytes = call.plan.shared_bytes(sizeof(ForwardShared<Element>));
    return launch(call.queue, kernel, call.plan.blocks, kThreads, shared_bytes, call);
  });
}

// Why the device cannot run this library, or null if it can.
SSM_EXPORT const char* probe_device(const Queue* queue) {
  return probe(*queue, selective_forward<BFloat16, Form::kAligned>);
}

}  // namespace ssm::selective
