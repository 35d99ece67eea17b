// The selective scan, forward:
//
//   h ← exp(Δ·A)·h + Δ·u·B      out = (Σ C·h + D·u)·silu(z)
//
// In the walk a thread owns 8 states of one channel, in registers. B and C are the same for all lanes.
#include <array>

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
static __global__ void __launch_bounds__(kThreads, kForm == Form::kPacked ? 4 : 6)
    selective_forward(const ForwardCall call) {
  const Scan& scan = call.scan;
  const Plan& plan = call.plan;
  const Block<Element, kForm> block(scan, plan);
  auto& shared = *reinterpret_cast<ForwardShared<Element>*>(shared_memory());
  const bool gated = scan.z.data;
  const auto u = block.reader(scan.u, shared.u), delta = block.reader(scan.delta, shared.delta);
  const auto z = block.reader(scan.z, shared.z);
  const CoefficientStream coefficients(block, shared.raw_coefficients);
  Restarts restarts(block);
  const auto fetch_tokens = [&](int ordinal) {
    const Chunk chunk = block.chunk(ordinal);
    start_together(u.copy_of(chunk), delta.copy_of(chunk), z.copy_of(chunk));
    restarts.fetch(chunk);
  };
  fetch_tokens(block.first_chunk);
  coefficients.fetch(block.first_chunk, 0);

  ResidentStates states(block.cells(&shared + 1), plan.rounds);
  for (int round = plan.rounds - 1; round >= 0; --round) {
    states.rate = block.rates(round);
    states.h =
        enter_span<1>(block, round, block.load_states(scan.initial_state, block.batch, round), states.rate);
    states.store(round, true);
  }
  const float bias = block.of_strip(scan.delta_bias), D = block.of_strip(scan.D);
  const auto out = block.writer(call.out);
  const Checkpoints checkpoints(block);

  for (int ordinal = block.first_chunk; ordinal < block.end_chunk; ++ordinal) {
    const Chunk chunk = block.chunk(ordinal);
    wait_for_copies();
    __syncwarp();
    const Strip inputs = u.read(), steps = block.step_sizes(delta.read(), bias, chunk).value;
    Strip drives;
    for (int i = 0; i < kStripSteps; ++i) drives[i] = steps[i] * inputs[i];
    shared.steps.put_strip(steps);
    shared.drives.put_strip(drives);
    const Strip gates = z.read();
    const unsigned restart_bits = restarts.read();
    __syncwarp();
    if (ordinal + 1 < block.end_chunk) fetch_tokens(ordinal + 1);

    Row y{};
    const auto walk = [&](int round) {
      coefficients.stage(shared.coefficients, ordinal, round, 1);
      if (scan.checkpoints && ordinal) {
        checkpoints.for_each(ordinal, round,
                             [&](int i, int64_t at, bool exists) { store_if(exists, at, states.h[i]); });
      }
      // Most chunks hold no restart, and take a copy of the walk that tests for none.
      restart_bits ? walk_round(states, y, shared, restart_bits) : walk_round(states, y, shared, 0);
    };
    for_each_round(plan, walk, [&](int round) { states.swap_for_next(round); });
    shared.y[warp_index()].put_row(lane_index(), y);
    __syncthreads();

    Strip outputs = add_strips(shared.y[0], shared.y[1]);
    for (int i = 0; i < kStripSteps; ++i) outputs[i] += D * inputs[i];
    if (gated) {
      for (int i = 0; i < kStripSteps; ++i) outputs[i] *= silu(gates[i]).value;
    }
    out.write(outputs, chunk, shared.y[0]);
  }

  if (!call.last_state || block.end_chunk < plan.chunks) return;
  for (int round = 0; round < plan.rounds; ++round) {
    block.store_states(call.last_state, block.batch, round, states.h);
    states.swap_for_next(round);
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
    if (const char* error = summarise_spans<1, Element>(call.queue, {call.scan, call.plan, {}}, form)) {
      return error;
    }
    const std::array kernels = {
        selective_forward<Element, Form::kAligned>, selective_forward<Element, Form::kTimeLast>,
        selective_forward<Element, Form::kChannelLast>, selective_forward<Element, Form::kAny>,
        selective_forward<Element, Form::kPacked>};
    const int shared_bytes = call.plan.shared_bytes(sizeof(ForwardShared<Element>));
    return launch(call.queue, kernels[static_cast<int>(form)], call.plan.blocks, kThreads, shared_bytes,
                  call);
  });
}

// Why the device cannot run this library, or null if it can.
SSM_EXPORT const char* probe_device(const Queue* queue) {
  return probe(*queue, selective_forward<BFloat16, Form::kAligned>);
}

}  // namespace ssm::selective
