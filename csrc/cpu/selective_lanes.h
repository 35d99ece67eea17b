// The two ways to spread the selective scan over a vector's lanes. The kernels are written once for both.
//
// A tile is the channels that are scanned together, and a slot is one vector of a tile's state. Of a token's
// values (Δ, u) and the coefficients (B, C), one kind fills lanes and the other is a scalar that all lanes
// share. Staged coefficients lie slot by slot, each with a chunk's steps.
#pragma once

#include "prefetch.h"
#include "selective_problem.h"

namespace ssm::selective {

constexpr int64_t kChunkVectors = kChunkSteps / kLanes;
// Arrays of exactly a chunk would lie a multiple of 4 KB apart, and the processor would confuse their
// addresses.
constexpr int64_t kPaddedSteps = kChunkSteps + 1;

SSM_INLINE Floats spread(float value) { return splat(value); }
SSM_INLINE Floats spread(Floats value) { return value; }
SSM_INLINE Complex<Floats> spread(Complex<Floats> value) { return value; }

// A lane is a channel and a slot is a state. The fast way, for real A and varying B and C.
struct ChannelLanes {
  using Number = Floats;
  using Token = Floats;
  using Coefficient = float;
  static constexpr int64_t kTileChannels = kLanes, kVectorSteps = 1;

  static int64_t slots(int64_t state) { return state; }
  static Matrix tokens(const Matrix& channels_by_steps) { return channels_by_steps.transposed(); }
  static Floats per_channel(const float* values, int64_t count) { return widen(values, count); }
  static void store_per_channel(float* target, Floats sums, int64_t count) { narrow(target, sums, count); }

  static void finish_coefficient_sums(Number* sums, int64_t slots) {
    for (int64_t i = 0; i < slots * kChunkVectors; ++i) sums[i] = sum_lanes_of_each(sums + i * kLanes);
  }

  // These two call move(matrix, first vector, stride) for each piece of what they are given.
  template <class Move>
  static void state_pieces(float* states, int64_t channels, int64_t state, const Move& move) {
    move(Matrix{reinterpret_cast<char*>(states), DType::kFloat32, state, channels, 1, state}, 0, 1);
  }

  template <class Move>
  static void coefficient_pieces(const Matrix& states_by_steps, int64_t, const Move& move) {
    move(states_by_steps, 0, kChunkVectors);
  }
};

// A lane is a state and a tile is one channel; the work for each token has steps in the lanes. This serves
// narrow groups and the rare forms.
template <class RealOrComplex>
struct StateLanes {
  using Number = RealOrComplex;
  using Token = float;
  using Coefficient = Number;
  static constexpr int64_t kTileChannels = 1, kVectorSteps = kLanes, kParts = sizeof(Number) / sizeof(Floats);

  static int64_t slots(int64_t state) { return ceil_div(state, kLanes); }
  static Matrix tokens(const Matrix& channels_by_steps) { return channels_by_steps; }
  static Floats per_channel(const float* values, int64_t) { return splat(*values); }
  static void store_per_channel(float* target, Floats sums, int64_t) { *target = sum_lanes(sums); }
  static void finish_coefficient_sums(Number*, int64_t) {}

  template <class Move>
  static void state_pieces(float* states, int64_t, int64_t state, const Move& move) {
    pieces({reinterpret_cast<char*>(states), DType::kFloat32, state, 1, kParts, 0}, 1, 1, move);
  }

  template <class Move>
  static void coefficient_pieces(const Matrix& states_by_steps, int64_t part_stride, const Move& move) {
    pieces(states_by_steps, part_stride, kChunkSteps, move);
  }

 private:
  template <class Move>
  static void pieces(const Matrix& whole, int64_t part_stride, int64_t slot_numbers, const Move& move) {
    for (int64_t first = 0; first < whole.rows; first += kLanes) {
      for (int64_t part = 0; part < kParts; ++part) {
        Matrix piece = whole.transposed();
        piece.data += (first * whole.row_stride + part * part_stride) * element_bytes(whole.dtype);
        piece.columns = std::min<int64_t>(kLanes, whole.rows - first);
        move(piece, first / kLanes * slot_numbers * kParts + part, kParts);
      }
    }
  }
};

// Calls body with the way that needs fewer instructions.
template <class Body>
void with_lanes(const Problem& p, const Body& body) {
  if (p.is_complex) return body(StateLanes<Complex<Floats>>{});
  // A token's own work costs about four slots in channel lanes, and summing across state lanes costs one.
  const int64_t channels = p.group_channels();
  const bool channels_win =
      ceil_div(channels, kLanes) * (p.state + 4) <= channels * (ceil_div(p.state, kLanes) + 1);
  return p.B.varies && p.C.varies && channels_win ? body(ChannelLanes{}) : body(StateLanes<Floats>{});
}

// With complex rates y is twice the real part. Doubling C once for a chunk saves doing so at every step.
template <class Number>
void double_if_complex(Number*, int64_t, int64_t) {}

inline void double_if_complex(Complex<Floats>* values, int64_t slots, int64_t steps) {
  for (int64_t slot = 0; slot < slots; ++slot, values += kChunkSteps)
    for (int64_t k = 0; k < steps; ++k) values[k] = values[k] * splat(2.0f);
}

using Sequences = std::initializer_list<const Sequence*>;
using CoefficientTensors = std::initializer_list<const Coefficients*>;

inline void queue_patch(const Problem& p, const Patch& at, Sequences sequences,
                        CoefficientTensors coefficients, bool descending, PrefetchQueue& queue) {
  for (const Coefficients* tensor : coefficients)
    if (tensor->varies) queue.add(p.slice(*tensor, at), descending);
  for (const Sequence* tensor : sequences)
    if (tensor->data) queue.add((*tensor)[at], descending);
}

// Moving a tile's data between the tensors and the kernels' dense arrays.
template <class Lanes>
struct Staging {
  using Number = typename Lanes::Number;
  using Coefficient = typename Lanes::Coefficient;

  const Problem& p;

  // Null reads as zeros.
  void read_state(float* source, const Patch& at, Number* target) const {
    if (source)
      Lanes::state_pieces(source, at.channels, p.state, reader(target));
    else
      std::fill_n(target, Lanes::slots(p.state), Number{});
  }

  void write_state(float* target, const Patch& at, const Number* source) const {
    if (target) Lanes::state_pieces(target, at.channels, p.state, writer(source));
  }

  void read_rates(const Patch& at, Number* target) const {
    read_state(p.A + at.channel * p.channel_floats(), at, target);
    for (int64_t slot = 0; slot < Lanes::slots(p.state); ++slot) target[slot] = rate_of(target[slot]);
  }

  // Called for each tile. What varies is shared by a group, and so is read only for the first.
  void read_B_and_C(const Patch& at, bool first, Coefficient* B, Coefficient* C, PrefetchQueue& queue) const {
    const auto read = [&](const Coefficients& source, Coefficient* target) {
      Lanes::coefficient_pieces(p.slice(source, at), source.part_stride, [&](auto... piece) {
        // In narrow groups these copies are most of the work, so the next ones are fetched meanwhile.
        queue.turn<kLinesOfAPiece>();
        reader(target)(piece...);
      });
    };
    if (first || !p.B.varies) read(p.B, B);
    if (!first && p.C.varies) return;
    read(p.C, C);
    double_if_complex(C, Lanes::slots(p.state), at.steps);
  }

  void write_coefficients(const Coefficients& target, const Patch& at, const Coefficient* source) const {
    Lanes::coefficient_pieces(p.slice(target, at), target.part_stride, writer(source));
  }

 private:
  static constexpr int kLinesOfAPiece = kChunkSteps * sizeof(Floats) / 64;

  static auto reader(void* target) {
    return [target](const Matrix& piece, int64_t first, int64_t stride) {
      piece.read(static_cast<Floats*>(target) + first, stride);
    };
  }

  static auto writer(const void* source) {
    return [source](const Matrix& piece, int64_t first, int64_t stride) {
      piece.write(static_cast<const Floats*>(source) + first, stride);
    };
  }
};

}  // namespace ssm::selective
