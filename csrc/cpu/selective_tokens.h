// The selective scan's work for each token, before and after the sums over the state, on one patch.
#pragma once

#include "selective_lanes.h"

namespace ssm::selective {

template <class Lanes>
class Tokens {
 public:
  // The sums over the state go into y.
  Floats step[kChunkSteps], drive[kChunkSteps], y[kChunkSteps];

  void begin(const Problem& p, const Patch& at) {
    read_inputs(p, at);
    for (int64_t i = 0; i < vectors_; ++i) {
      step[i] = step_size(delta_[i], bias_, p.softplus).value;
      drive[i] = step[i] * u_[i];
    }
  }

  void end(const ForwardCall& call, const Patch& at) {
    Lanes::finish_token_sums(y);
    const bool gated = call.problem.z.data;
    for (int64_t i = 0; i < vectors_; ++i) {
      const Floats ungated = y[i] + D_ * u_[i];
      y[i] = gated ? ungated * silu(z_[i]).value : ungated;
    }
    write(call.out, at, y);
  }

 protected:
  Floats u_[kChunkSteps], delta_[kChunkSteps], z_[kChunkSteps], D_, bias_;
  int64_t vectors_;

  static void read(const Sequence& source, const Patch& at, Floats* target) {
    if (source.data) Lanes::tokens(source[at]).read(target, 1);
  }

  static void write(const Sequence& target, const Patch& at, const Floats* source) {
    if (target.data) Lanes::tokens(target[at]).write(source, 1);
  }

  void read_inputs(const Problem& p, const Patch& at) {
    vectors_ = Lanes::token_vectors(at.steps);
    D_ = p.D ? Lanes::per_channel(p.D + at.channel, at.channels) : Floats{};
    bias_ = p.delta_bias ? Lanes::per_channel(p.delta_bias + at.channel, at.channels) : Floats{};
    read(p.u, at, u_), read(p.delta, at, delta_), read(p.z, at, z_);
    clear(y);
  }

  static SSM_INLINE void clear(Floats* sums) {
#pragma GCC unroll 64  // As a loop it becomes a call of memset.
    for (int64_t k = 0; k < kChunkSteps; ++k) sums[k] = Floats{};
  }
};

// The gradients of D and delta_bias for one tile, summed over the patches so far.
struct ChannelSums {
  Floats d_D, d_bias;

  void operator+=(const ChannelSums& other) { d_D += other.d_D, d_bias += other.d_bias; }

  // Either target may be null.
  template <class Lanes>
  void store(float* D_target, float* bias_target, int64_t channels) const {
    if (D_target) Lanes::store_per_channel(D_target, d_D, channels);
    if (bias_target) Lanes::store_per_channel(bias_target, d_bias, channels);
  }
};

template <class Lanes>
class TokensWithGradients : Tokens<Lanes> {
  using Base = Tokens<Lanes>;
  using Base::bias_, Base::D_, Base::delta_, Base::u_, Base::vectors_, Base::z_;

 public:
  using Base::drive, Base::step, Base::y;
  // The sums over the state go into y, d_drive and d_step_by_log2e.
  Floats d_y[kChunkSteps], d_drive[kChunkSteps], d_step_by_log2e[kChunkSteps];

  void begin(const BackwardCall& call, const Patch& at) {
    const Problem& p = call.problem;
    Base::read_inputs(p, at);
    Base::read(call.d_out, at, d_y);
    Base::clear(d_drive), Base::clear(d_step_by_log2e);
    for (int64_t i = 0; i < vectors_; ++i) {
      const Activation<Floats> size = step_size(delta_[i], bias_, p.softplus);
      step[i] = size.value, step_slope_[i] = size.slope, drive[i] = size.value * u_[i];
    }
    if (!p.z.data) return;
    for (int64_t i = 0; i < vectors_; ++i) {
      const Activation<Floats> gate = silu(z_[i]);
      d_z_[i] = d_y[i] * gate.slope;
      d_y[i] *= gate.value;
    }
  }

  void end(const BackwardCall& call, const Patch& at, ChannelSums& totals) {
    for (Floats* sums : {y, d_drive, d_step_by_log2e}) Lanes::finish_token_sums(sums);
    // Summed apart first, so that rounding errors do not grow with the length.
    ChannelSums patch = {};
    Floats *d_u = d_drive, *d_delta = d_step_by_log2e;
    for (int64_t i = 0; i < vectors_; ++i) {
      const auto gradients = token_gradients<Floats>({d_drive[i], d_step_by_log2e[i]}, u_[i],
                                                     {step[i], step_slope_[i]}, D_, d_y[i]);
      d_u[i] = gradients.u, d_delta[i] = gradients.delta;
      patch.d_D += d_y[i] * u_[i], patch.d_bias += gradients.delta;
      if (call.d_z.data) d_z_[i] *= y[i] + D_ * u_[i];
    }
    totals += patch;
    Base::write(call.d_u, at, d_u), Base::write(call.d_delta, at, d_delta), Base::write(call.d_z, at, d_z_);
  }

 private:
  Floats step_slope_[kChunkSteps], d_z_[kChunkSteps];
};

}  // namespace ssm::selective
