// The arguments of the selective scan's kernels, field by field as ops/selective_scan/native.py packs them.
#pragma once

#include "exp2.h"
// After exp2.h, which it builds on.
#include "../math/selective.h"
#include "matrix.h"
#include "runtime.h"

namespace ssm::selective {

// The steps between checkpoints; CHECKPOINT_STEPS in native.py.
constexpr int64_t kChunkSteps = 32;

// Some channels of one batch row, over at most one chunk of time.
struct Patch {
  int64_t row, channel, channels, time, steps;
};

// A (batch, channels, length) tensor. `data` is null if it was not given.
struct Sequence {
  char* data;
  DType dtype;
  int64_t batch_stride, channel_stride, time_stride;

  // Channels by steps.
  Matrix operator[](const Patch& at) const {
    const int64_t offset = at.row * batch_stride + at.channel * channel_stride + at.time * time_stride;
    return {data + offset * element_bytes(dtype), dtype, at.channels, at.steps, channel_stride, time_stride};
  }
};

// B, C or a gradient of theirs: (batch, groups, state, length, parts), or (channels, state, parts) if it does
// not vary. Then `group_stride` leads from one channel to the next, and the batch and time strides are 0.
struct Coefficients {
  char* data;
  DType dtype;
  int64_t varies, batch_stride, group_stride, state_stride, time_stride, part_stride;
};

struct Problem {
  int64_t threads, batch, channels, length, state, groups, is_complex, softplus, reverse, closed_form;
  Sequence u, delta, z;
  Coefficients B, C;
  float *A, *D, *delta_bias, *initial_state;
  const int64_t* seq_idx;

  int64_t group_channels() const { return channels / groups; }
  int64_t chunks() const { return ceil_div(length, kChunkSteps); }
  int64_t channel_floats() const { return state * (is_complex ? 2 : 1); }  // of A, or of a state

  // States by steps, of the real parts.
  Matrix slice(const Coefficients& of, const Patch& at) const {
    const int64_t group = of.varies ? at.channel / group_channels() : at.channel;
    const int64_t offset = at.row * of.batch_stride + group * of.group_stride + at.time * of.time_stride;
    return {of.data + offset * element_bytes(of.dtype),
            of.dtype,
            state,
            at.steps,
            of.state_stride,
            of.time_stride};
  }

  // The patch's part of a (batch, channels, state, parts) tensor, or null without one.
  float* state_in(float* states, const Patch& at) const {
    return states ? states + (at.row * channels + at.channel) * channel_floats() : nullptr;
  }

  // The state before the `order`-th chunk of the scan.
  float* state_before(int64_t order, float* checkpoints, Patch at) const {
    if (order == 0) return state_in(initial_state, at);
    at.row = at.row * (chunks() - 1) + order - 1;
    return state_in(checkpoints, at);
  }

  // Bit k is set if the state restarts before the patch's step k.
  uint64_t restarts(const Patch& at) const {
    uint64_t bits = 0;
    if (!seq_idx) return bits;
    const int64_t* ids = seq_idx + at.row * length;
    for (int64_t k = 0; k < at.steps; ++k) {
      const int64_t time = at.time + k, before = reverse ? time + 1 : time - 1;
      bits |= uint64_t{0 <= before && before < length && ids[before] != ids[time]} << k;
    }
    return bits;
  }

  // For a dense tensor that a kernel fills.
  void prepare_to_fill(const Sequence& target) const {
    if (target.data) prefer_huge_pages(target.data, batch * channels * length * element_bytes(target.dtype));
  }

  void prepare_to_fill(const Coefficients& target) const {
    const int64_t elements = batch * groups * channel_floats() * length;
    if (target.varies) prefer_huge_pages(target.data, elements * element_bytes(target.dtype));
  }
};

struct ForwardCall {
  Problem problem;
  Sequence out;
  float *last_state, *checkpoints;
};

struct BackwardCall {
  Problem problem;
  Sequence d_out, d_u, d_delta, d_z;
  Coefficients d_B, d_C;
  float *checkpoints, *d_last_state, *d_A, *d_D, *d_delta_bias, *d_initial_state;
};

// In selective_closed_form.cpp.
void closed_form_forward(const ForwardCall& call);
void closed_form_backward(const BackwardCall& call);

}  // namespace ssm::selective
