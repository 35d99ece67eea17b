// A tile's modes: their tables for one step size, and the gradients of their parameters.
#pragma once

#include "doubles.h"
#include "s4d_tasks.h"

#include "../math/s4d.h"

namespace ssm::s4d {

// A mode's powers for one chunk take half of the registers. A block's samples stay in L1 while each mode
// passes over them.
constexpr int kChunkDoublings = kVectorRegisters == 32 ? 3 : 2, kChunkSteps = 1 << kChunkDoublings;
constexpr int kBlockDoublings = 7, kBlockSteps = 1 << kBlockDoublings;

// A Vector in double precision.
struct Precise {
  Complex<Doubles> low, high;

  SSM_INLINE Vector rounded() const { return {to_floats(low.re, high.re), to_floats(low.im, high.im)}; }
  SSM_INLINE Precise squared(int times) const {
    return {s4d::squared(low, times), s4d::squared(high, times)};
  }
  SSM_INLINE Precise operator*(const Precise& other) const { return {low * other.low, high * other.high}; }
  SSM_INLINE Precise operator-(const Precise& other) const { return {low - other.low, high - other.high}; }

  static SSM_INLINE Precise of(Vector x) {
    return {{to_doubles(x.re, 0), to_doubles(x.im, 0)}, {to_doubles(x.re, 1), to_doubles(x.im, 1)}};
  }
};

struct Mode {
  Vector powers[kChunkSteps];  // a, a², ...
  Vector drift;                // what rounding took from the last of them, relative to it
  Vector gain, readout;        // b and C·a

  SSM_INLINE Vector power(int exponent) const {
    return exponent ? powers[exponent - 1] : Vector{splat(1), Floats{}};
  }
};

class Modes {
 public:
  const Scratch<Vector> A, C, gain_slopes;
  const Scratch<Precise> decays;
  Floats step;

  explicit Modes(const System& p)
      : A(p.modes), C(p.modes), gain_slopes(p.modes), decays(p.modes), p_(p), modes_(p.modes) {}

  const Mode& operator[](int64_t slot) const { return modes_[slot]; }

  // Makes the tables serve a row of the task, and says whether they changed. Rows must come in order.
  template <bool ForGradients>
  bool prepare(const Task& task, int64_t row) {
    const Tile& tile = task.tile;
    const Floats row_step = tile.fold(tile.read_values(p_.step + p_.step_offset(row)));
    if (row == task.first_row) {
      tile.read_pairs(p_.A, A), tile.read_pairs(p_.C, C);
    } else if (std::memcmp(&row_step, &step, sizeof step) == 0) {
      return false;
    }
    step = row_step;
    for (int64_t slot = 0; slot < tile.slots; ++slot) discretize<ForGradients>(slot);
    // A sequence shorter than a chunk goes step by step.
    if (p_.length >= kChunkSteps)
      for (int64_t slot = 0; slot < tile.slots; ++slot) raise(modes_[slot], decays[slot]);
    return true;
  }

 private:
  const System& p_;
  const Scratch<Mode> modes_;

  template <bool ForGradients>
  SSM_INLINE void discretize(int64_t slot) {
    const Precise wide = Precise::of(A[slot]);
    const Hold<Doubles> low = hold(wide.low, to_doubles(step, 0)),
                        high = hold(wide.high, to_doubles(step, 1));
    Mode& mode = modes_[slot];
    decays[slot] = {low.decay, high.decay};
    mode.powers[0] = decays[slot].rounded();
    mode.gain = Precise{low.gain, high.gain}.rounded();
    mode.readout = C[slot] * mode.powers[0];
    if (ForGradients) gain_slopes[slot] = Precise{low.gain_slope, high.gain_slope}.rounded();
  }

  static SSM_INLINE void raise(Mode& mode, const Precise& decay) {
    SSM_UNROLL for (int k = 2; k < kChunkSteps; ++k) mode.powers[k - 1] =
        mode.power(k / 2) * mode.power(k - k / 2);
    const Precise exact = decay.squared(kChunkDoublings);
    const Vector last = mode.powers[kChunkSteps - 1] = exact.rounded();
    // Only a mode that lasts has time to drift, and there the conjugate is the reciprocal.
    mode.drift =
        where(squared_norm(last) < 1.1f, conj_mul(last, (exact - Precise::of(last)).rounded()), Vector{});
  }
};

// Where a call's gradients of A, C and the step go.
class GradientTargets {
 public:
  const SliceSums A, C, shared_step;
  float* const step;

  GradientTargets(const System& p, int64_t slices, float* d_A, float* d_C, float* d_step)
      : A(d_A, p.state_floats(), slices),
        C(d_C, p.state_floats(), slices),
        shared_step(p.step_for_each_row ? nullptr : d_step, p.channels, slices),
        step(d_step) {}

  void finish() const { A.finish(), C.finish(), shared_step.finish(); }
};

// One task's part of them.
class ModeGradients {
 public:
  ModeGradients(const System& p, const GradientTargets& targets)
      : p_(p), targets_(targets), A_(p.modes), C_(p.modes) {}

  void start(const Task& task) {
    std::fill_n(&A_[0], task.tile.slots, Vector{}), std::fill_n(&C_[0], task.tile.slots, Vector{});
    step_ = Floats{};
  }

  // Adds what derivatives_of(slot) gives for `row`, or for all the task's rows if they share a step.
  template <class DerivativesOf>
  void add(const Task& task, int64_t row, const Modes& modes, const DerivativesOf& derivatives_of) {
    Floats d_step{};
    for (int64_t slot = 0; slot < task.tile.slots; ++slot) {
      const Hold<Floats> held{modes[slot].powers[0], modes[slot].gain, modes.gain_slopes[slot]};
      const Gradients<Floats> d = gradients(modes.A[slot], modes.step, held, derivatives_of(slot));
      A_[slot] = A_[slot] + d.A, C_[slot] = C_[slot] + d.C, d_step += d.step;
    }
    step_ = task.tile.fold(d_step);
    if (p_.step_for_each_row) task.tile.write_values(targets_.step + p_.step_offset(row), step_);
  }

  void write(const Task& task) const {
    task.tile.write_pairs(targets_.A.of(task.slice), A_),
        task.tile.write_pairs(targets_.C.of(task.slice), C_);
    if (!p_.step_for_each_row) task.tile.write_values(targets_.shared_step.of(task.slice), step_);
  }

 private:
  const System& p_;
  const GradientTargets& targets_;
  const Scratch<Vector> A_, C_;
  Floats step_;
};

}  // namespace ssm::s4d
