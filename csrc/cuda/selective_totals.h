// The gradients that several blocks contribute to. Each block writes its share, and a last kernel adds the
// shares in a fixed order, so that the result has the same bits every time.
#pragma once

#include "selective_call.h"

namespace ssm::selective {

struct Gradients {
  Tokens u, delta, z;
  Coefficients B, C;
  float *A, *D, *delta_bias, *initial_state;
};

// The shares follow the plan's part of the workspace.
struct Shares {
  int64_t tile_floats, coefficients_at;  // (batch, groups, tiles, chunks, state, B or C, 16 steps)
  int64_t span_floats, parameters_at;    // (batch, spans, [A, D and the bias end to end])
  int64_t end;

  Shares(const Sizes& sizes, const Plan& plan)
      : tile_floats(plan.chunks * sizes.state * 2 * kChunkSteps),
        coefficients_at(plan.end),
        span_floats(sizes.channels * (sizes.state + 2)),
        parameters_at(coefficients_at + sizes.batch * sizes.groups * plan.group_tiles * tile_floats),
        end(parameters_at + sizes.batch * plan.spans * span_floats) {}
};

struct BackwardArguments {
  Queue queue;
  Scan scan;
  Tokens d_out;
  const float* d_last_state;
  Gradients d;
};

struct BackwardCall : BackwardArguments {
  Plan plan;
  Shares shares;
};

constexpr int kTotalThreads = 256;

SSM_INLINE float add_up(const float* first, int64_t count, int64_t stride) {
  float sum = 0.0f;
#pragma unroll 16
  for (int64_t i = 0; i < count; ++i) sum += first[i * stride];
  return sum;
}

SSM_INLINE void total_parameter(const BackwardCall& call, int64_t index) {
  const Sizes& sizes = call.scan.sizes;
  const float* first = call.scan.workspace + call.shares.parameters_at + index;
  const float sum = add_up(first, sizes.batch * call.plan.spans, call.shares.span_floats);
  const int64_t past_A = index - sizes.channels * sizes.state;
  if (past_A < 0) {
    call.d.A[index] = sum;
  } else if (past_A < sizes.channels) {
    if (call.d.D) call.d.D[past_A] = sum;
  } else if (call.d.delta_bias) {
    call.d.delta_bias[past_A - sizes.channels] = sum;
  }
}

template <class Element>
SSM_INLINE void total_coefficient(const BackwardCall& call, int64_t index) {
  const Sizes& sizes = call.scan.sizes;
  const int64_t tile_floats = call.shares.tile_floats, sequence = index / tile_floats,
                own = index % tile_floats;
  const int64_t row = own / (2 * kChunkSteps), step = own % kChunkSteps;
  const int64_t time = row / sizes.state * kChunkSteps + (call.scan.reverse ? kChunkSteps - 1 - step : step);
  if (sequence >= sizes.batch * sizes.groups || time >= sizes.length) return;
  const float* shares = call.scan.workspace + call.shares.coefficients_at;
  const float sum = add_up(shares + sequence * call.plan.group_tiles * tile_floats + own,
                           call.plan.group_tiles, tile_floats);
  const Coefficients d = own / kChunkSteps % 2 ? call.d.C : call.d.B;
  const int64_t offset = sequence / sizes.groups * d.batch_stride + sequence % sizes.groups * d.group_stride +
                         row % sizes.state * d.state_stride + time * d.time_stride;
  store_narrowed_if<Element>(true, address_of(d.data) + offset * sizeof(Element), sum);
}

// A thread owns one element of a gradient.
template <class Element>
static __global__ void __launch_bounds__(kTotalThreads) selective_totals(const BackwardCall call) {
  const int64_t index = int64_t{blockIdx.x} * kTotalThreads + threadIdx.x;
  // Rounded up, so that the warps of the coefficients read whole cache lines.
  const int64_t parameter_threads = (call.shares.span_floats + kLanes - 1) / kLanes * kLanes;
  if (index < call.shares.span_floats) total_parameter(call, index);
  if (index >= parameter_threads) total_coefficient<Element>(call, index - parameter_threads);
}

// Why the launch failed, or null.
template <class Element>
const char* add_totals(const BackwardCall& call) {
  const Sizes& sizes = call.scan.sizes;
  const int64_t threads =
      call.shares.span_floats + kLanes + sizes.batch * sizes.groups * call.shares.tile_floats;
  return launch(call.queue, selective_totals<Element>, divide_up(threads, kTotalThreads), kTotalThreads, 0,
                call);
}

}  // namespace ssm::selective
