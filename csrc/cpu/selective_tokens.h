// The selective scan's work for each token, before and after the sums over the state, on one patch.
//
// A patch is opened, each of its vectors is begun and later ended, and the patch is closed.
#pragma once

#include "selective_lanes.h"

namespace ssm::selective {

// A patch of one tensor as float32 vectors: the tensor's own memory if it has that form, else a copy.
template <class Lanes>
class TokenVectors {
 public:
  SSM_INLINE Floats get(int64_t i) const { return load(data_ + i * stride_); }
  SSM_INLINE void set(int64_t i, Floats value) const { store(data_ + i * stride_, value); }

  SSM_INLINE void open_to_write(const Sequence& tensor, const Patch& at) {
    data_ = reinterpret_cast<float*>(copy_), stride_ = kLanes;
    if (!tensor.data) return;
    const Matrix m = Lanes::tokens(tensor[at]);
    if (m.dtype == DType::kFloat32 && m.column_stride == 1 && m.columns == kLanes)
      data_ = reinterpret_cast<float*>(m.data), stride_ = m.row_stride;
  }

  SSM_INLINE void open_to_read(const Sequence& tensor, const Patch& at) {
    open_to_write(tensor, at);
    if (tensor.data && is_copy()) Lanes::tokens(tensor[at]).read(copy_, 1);
  }

  SSM_INLINE void close(const Sequence& tensor, const Patch& at) const {
    if (tensor.data && is_copy()) Lanes::tokens(tensor[at]).write(copy_, 1);
  }

 private:
  Floats copy_[kChunkSteps];
  float* data_;
  int64_t stride_;

  bool is_copy() const { return data_ == reinterpret_cast<const float*>(copy_); }
};

template <class Lanes>
class TokenInputs {
 protected:
  TokenVectors<Lanes> u_, delta_, z_;
  Floats D_, bias_;
  bool softplus_, gated_;

  void open_inputs(const Problem& p, const Patch& at) {
    softplus_ = p.softplus, gated_ = p.z.data;
    D_ = p.D ? Lanes::per_channel(p.D + at.channel, at.channels) : Floats{};
    bias_ = p.delta_bias ? Lanes::per_channel(p.delta_bias + at.channel, at.channels) : Floats{};
    u_.open_to_read(p.u, at), delta_.open_to_read(p.delta, at), z_.open_to_read(p.z, at);
  }
};

// Sums over the state: a vector of partial sums for each step, while the walks add to them.
template <class Lanes>
struct StateSums {
  Floats of_step[kPaddedSteps];

  SSM_INLINE Floats& operator[](int64_t step) { return of_step[step]; }
  SSM_INLINE Floats total(int64_t i) const {
    return sum_lanes_of_each<Lanes::kVectorSteps>(of_step + i * Lanes::kVectorSteps);
  }

  SSM_INLINE void clear(int64_t i) {
    SSM_UNROLL for (int k = 0; k < Lanes::kVectorSteps; ++k) of_step[i * Lanes::kVectorSteps + k] = Floats{};
  }
};

template <class Lanes>
class Tokens : TokenInputs<Lanes> {
  using Base = TokenInputs<Lanes>;
  using Base::bias_, Base::D_, Base::delta_, Base::gated_, Base::softplus_, Base::u_, Base::z_;

 public:
  Floats step[kPaddedSteps], drive[kPaddedSteps];
  StateSums<Lanes> y;

  void open(const ForwardCall& call, const Patch& at) {
    Base::open_inputs(call.problem, at);
    out_.open_to_write(call.out, at);
  }

  SSM_INLINE void begin(int64_t i) {
    const Floats size = step_size(delta_.get(i), bias_, softplus_).value;
    step[i] = size, drive[i] = size * u_.get(i);
    y.clear(i);
  }

  SSM_INLINE void end(int64_t i) {
    const Floats ungated = y.total(i) + D_ * u_.get(i);
    out_.set(i, gated_ ? ungated * silu(z_.get(i)).value : ungated);
  }

  void close(const ForwardCall& call, const Patch& at) { out_.close(call.out, at); }

 private:
  TokenVectors<Lanes> out_;
};

// The gradients of D and delta_bias for one tile.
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
class TokensWithGradients : TokenInputs<Lanes> {
  using Base = TokenInputs<Lanes>;
  using Base::bias_, Base::D_, Base::delta_, Base::gated_, Base::softplus_, Base::u_, Base::z_;

 public:
  Floats step[kPaddedSteps], drive[kPaddedSteps], d_y[kPaddedSteps];
  StateSums<Lanes> y, d_drive, d_step_by_log2e;

  void open(const BackwardCall& call, const Patch& at) {
    Base::open_inputs(call.problem, at);
    d_out_.open_to_read(call.d_out, at);
    d_u_.open_to_write(call.d_u, at), d_delta_.open_to_write(call.d_delta, at),
        d_z_.open_to_write(call.d_z, at);
    sums_ = ChannelSums{};
  }

  SSM_INLINE void begin(int64_t i) {
    const Activation<Floats> size = step_size(delta_.get(i), bias_, softplus_);
    step[i] = size.value, step_slope_[i] = size.slope, drive[i] = size.value * u_.get(i);
    const Floats d_out = d_out_.get(i);
    const Activation<Floats> gate = gated_ ? silu(z_.get(i)) : Activation<Floats>{splat(1.0f), Floats{}};
    d_y[i] = d_out * gate.value, d_z_by_ungated_[i] = d_out * gate.slope;
    y.clear(i), d_drive.clear(i), d_step_by_log2e.clear(i);
  }

  SSM_INLINE void end(int64_t i) {
    const Floats u = u_.get(i);
    const TokenGradients<Floats> gradients = token_gradients<Floats>(
        {d_drive.total(i), d_step_by_log2e.total(i)}, u, {step[i], step_slope_[i]}, D_, d_y[i]);
    sums_ += {d_y[i] * u, gradients.delta};
    d_u_.set(i, gradients.u), d_delta_.set(i, gradients.delta);
    d_z_.set(i, d_z_by_ungated_[i] * (y.total(i) + D_ * u));
  }

  // The patch's sums are formed apart from `totals`, so that rounding errors do not grow with the length.
  void close(const BackwardCall& call, const Patch& at, ChannelSums& totals) {
    totals += sums_;
    d_u_.close(call.d_u, at), d_delta_.close(call.d_delta, at), d_z_.close(call.d_z, at);
  }

 private:
  TokenVectors<Lanes> d_out_, d_u_, d_delta_, d_z_;
  Floats step_slope_[kPaddedSteps], d_z_by_ungated_[kPaddedSteps];
  ChannelSums sums_;
};

// One walk through a patch's steps, for a run of slots.
//
// The work for a token is one long chain of dependent operations, which alone would leave the processor idle.
// So it rides along: the first run begins each vector a little before it needs it, and the last ends each
// vector as soon as it is complete.
template <class Lanes>
struct Walk {
  int64_t steps, direction;
  uint64_t restarts;

  // Calls body(k) for each step k.
  template <class AnyTokens, class Body>
  SSM_INLINE void run(AnyTokens& tokens, bool begins, bool ends, const Body& body) const {
    constexpr bool kRides = Lanes::kVectorSteps == 1;  // Otherwise there are too few vectors to matter.
    constexpr int64_t kLead = kRides ? 3 : kChunkVectors;
    const int64_t count = steps, onward = direction, vectors = ceil_div(count, Lanes::kVectorSteps);
    for (int64_t i = 0; begins && i < std::min(kLead, vectors); ++i)
      tokens.begin(onward > 0 ? i : vectors - 1 - i);
    for (int64_t k = onward > 0 ? 0 : count - 1, left = count; left; k += onward, --left) {
      if (kRides && begins && left > kLead) tokens.begin(k + kLead * onward);
      body(k);
      if (kRides && ends) tokens.end(k);
    }
    for (int64_t i = 0; !kRides && ends && i < vectors; ++i) tokens.end(i);
  }
};

// A token's value, for all lanes of a slot.
template <class Lanes>
SSM_INLINE Floats at_step(const Floats* values, int64_t k) {
  return spread(reinterpret_cast<const typename Lanes::Token*>(values)[k]);
}

}  // namespace ssm::selective
