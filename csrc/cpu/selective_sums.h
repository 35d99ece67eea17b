// The selective scan's gradients that several tasks contribute to. Each task leaves its own sums, and these
// are then added in a fixed order.
#pragma once

#include "selective_lanes.h"

namespace ssm::selective {

// A parameter's gradient, from one part for each range of batch rows. The first part is the gradient itself.
class ParameterSum {
 public:
  // `total` is null if there is no such parameter.
  ParameterSum(float* total, int64_t size, int64_t parts)
      : total_(total), size_(total ? size : 0), parts_(parts), others_((parts - 1) * size_) {}

  float* at(int64_t part, int64_t offset) const {
    return total_ ? (part ? others_ + (part - 1) * size_ : total_) + offset : nullptr;
  }

  void finish() const {
    for (int64_t part = 1; part < parts_; ++part)
      for (int64_t i = 0; i < size_; ++i) total_[i] += others_[(part - 1) * size_ + i];
  }

 private:
  float* total_;
  int64_t size_, parts_;
  Scratch<float> others_;
};

// The gradient of a varying B or C, from one part for each block of a group's channels.
template <class Lanes>
class CoefficientSum {
  using Coefficient = typename Lanes::Coefficient;

 public:
  CoefficientSum(const Problem& p, const Coefficients& total, int64_t blocks)
      : p_(p),
        total_(total),
        blocks_(blocks),
        chunks_(total.varies && blocks > 1 ? p.batch * p.groups * p.chunks() : 0),
        vectors_(Lanes::slots(p.state) * kChunkSteps * sizeof(Coefficient) / sizeof(Floats)),
        parts_(chunks_ * blocks * vectors_) {
    p.prepare_to_fill(total);
  }

  // Takes one block's sums for one chunk, laid out like staged coefficients.
  void put(const Patch& at, int64_t block, const Floats* sums) const {
    if (blocks_ == 1) return write(at, sums);
    const int64_t group = at.row * p_.groups + at.channel / p_.group_channels();
    std::copy_n(sums, vectors_, part(group * p_.chunks() + at.time / kChunkSteps, block));
  }

  void finish(int64_t threads) const {
    parallel_for(threads, chunks_, [&](int64_t chunk) {
      Floats* sums = part(chunk, 0);
      for (int64_t block = 1; block < blocks_; ++block)
        for (int64_t i = 0; i < vectors_; ++i) sums[i] += part(chunk, block)[i];
      const int64_t group = chunk / p_.chunks(), time = chunk % p_.chunks() * kChunkSteps;
      const int64_t channel = group % p_.groups * p_.group_channels();
      write({group / p_.groups, channel, 1, time, std::min(kChunkSteps, p_.length - time)}, sums);
    });
  }

 private:
  const Problem& p_;
  const Coefficients& total_;
  int64_t blocks_, chunks_, vectors_;
  Scratch<Floats> parts_;

  Floats* part(int64_t chunk, int64_t block) const { return parts_ + (block * chunks_ + chunk) * vectors_; }

  void write(const Patch& at, const Floats* sums) const {
    Staging<Lanes>{p_}.write_coefficients(total_, at, reinterpret_cast<const Coefficient*>(sums));
  }
};

}  // namespace ssm::selective
