// h ← exp(Δ·A)·h + Δ·x·B      out = (Σ C·h + D·x)·silu(z)
//
// A task owns a run of one head's channels in one batch row. What is done once for a channel has channels as
// lanes. The update has states as lanes, so that it streams through the state in the order of its memory.
#include "state_update.h"

#include "exp2.h"
#include "runtime.h"
// The formulas need the lane type's functions first.
#include "../math/selective.h"

namespace ssm {
namespace {

constexpr int64_t kChannels = 256, kStates = 128;
constexpr int64_t kChannelVectors = kChannels / kLanes, kStateVectors = kStates / kLanes;

// Lane i of the result is the sum of the lanes of vectors[i].
SSM_INLINE Floats sum_each(Floats (&vectors)[kLanes]) {
#pragma GCC unroll 4
  for (int left = kLanes / 2; left >= 1; left /= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < left; ++i) {
      const Floats low = vectors[2 * i], high = vectors[2 * i + 1];
      vectors[i] = every_other<0>(low, high) + every_other<1>(low, high);
    }
  }
  return vectors[0];
}

// Float32 rows with no gaps inside them: a tensor's own memory if it has that form, or else a copy.
class DenseRows {
  Floats copy_[kLanes * kStateVectors];

 public:
  float* data;
  int64_t stride;

  explicit DenseRows(const Matrix& matrix) {
    if (matrix.dtype == DType::kFloat32 && matrix.column_stride == 1) {
      data = reinterpret_cast<float*>(matrix.data), stride = matrix.row_stride;
    } else {
      data = reinterpret_cast<float*>(copy_), stride = ceil_div(matrix.columns, kLanes) * kLanes;
      matrix.read(copy_, stride / kLanes);
    }
  }

  void write_back(const Matrix& matrix) const {
    if (data == reinterpret_cast<const float*>(copy_)) matrix.write(copy_, stride / kLanes);
  }
};

// Up to kLanes channels by up to kStates states.
struct Tile {
  int64_t channels, states;
  const Floats *B, *C;
  const Floats &step, &drive;
};

// Returns each channel's Σ C·h. decay(channel, first state, count) gives exp(Δ·A).
template <class Decay>
SSM_INLINE Floats advance(const Tile tile, float* state, int64_t stride, const Decay& decay) {
  const int64_t whole = tile.states / kLanes, rest = tile.states % kLanes;
  Floats sums[kLanes] = {};
#pragma GCC unroll 16
  for (int channel = 0; channel < kLanes; ++channel, state += stride) {
    if (channel == tile.channels) break;
    const Floats drive = splat(tile.drive[channel]);
    const auto advance_vector = [&](int64_t i, int64_t count) __attribute__((always_inline)) {
      Floats h = widen(state + i * kLanes, count);
      selective::advance(h, sums[channel], decay(channel, i * kLanes, count), drive, tile.B[i], tile.C[i]);
      narrow(state + i * kLanes, h, count);
    };
    for (int64_t i = 0; i < whole; ++i) advance_vector(i, kLanes);
    if (rest) advance_vector(whole, rest);
  }
  return sum_each(sums);
}

Floats advance_tile(const Tile tile, const Matrix& state, Matrix A) {
  const DenseRows h(state);
  Floats sums;
  if (A.column_stride == 0) {  // Mamba-2 has one rate for all of a channel's states.
    Floats rates;
    A.columns = 1;
    A.transposed().read(&rates, 1);
    const Floats decays = selective::decay(tile.step, rates * kLog2E);
    sums = advance(tile, h.data, h.stride,
                   [&](int channel, int64_t, int64_t) { return splat(decays[channel]); });
  } else {
    const DenseRows rates(A);
    const Floats steps = tile.step * kLog2E;
    const auto decay = [&](int channel, int64_t first, int64_t count) __attribute__((always_inline)) {
      return selective::decay(splat(steps[channel]),
                              widen(rates.data + channel * rates.stride + first, count));
    };
    sums = advance(tile, h.data, h.stride, decay);
  }
  h.write_back(state);
  return sums;
}

void update_run(const StateUpdate& p, int64_t row, int64_t head, int64_t first) {
  const int64_t count = std::min(kChannels, p.width - first), vectors = ceil_div(count, kLanes);
  const Strided<3> out{p.out, p.x.dtype, {p.heads * p.width, p.width, 1}};
  Floats x[kChannelVectors], step[kChannelVectors], y[kChannelVectors], operand[kChannelVectors];
  std::fill_n(y, vectors, Floats{});
  const int64_t slot = slot_of(row, p.indices, p.slots), group = head / p.heads_per_group;
  if (slot < 0) return out.line(count, row, head, first).write(y, 0);

  p.x.line(count, row, head, first).read(x, 0);
  p.dt.line(count, row, head, first).read(step, 0);
  if (p.dt_bias.data) p.dt_bias.line(count, head, first).read(operand, 0);
  for (int64_t i = 0; i < vectors; ++i)
    step[i] = selective::step_size(step[i], p.dt_bias.data ? operand[i] : Floats{}, p.softplus).value;

  for (int64_t first_state = 0; first_state < p.size; first_state += kStates) {
    const int64_t states = std::min(kStates, p.size - first_state);
    Floats B[kStateVectors], C[kStateVectors];
    p.B.line(states, row, group, first_state).read(B, 0);
    p.C.line(states, row, group, first_state).read(C, 0);
    for (int64_t i = 0; i < vectors; ++i) {
      const int64_t channel = first + i * kLanes, channels = std::min<int64_t>(kLanes, count - i * kLanes);
      const Floats drive = step[i] * x[i];
      y[i] += advance_tile({channels, states, B, C, step[i], drive},
                           p.state.rectangle(channels, states, slot, head, channel, first_state),
                           p.A.rectangle(channels, states, head, channel, first_state));
    }
  }

  if (p.D.data) {
    p.D.line(count, head, first).read(operand, 0);
    for (int64_t i = 0; i < vectors; ++i) y[i] += operand[i] * x[i];
  }
  if (p.z.data) {
    p.z.line(count, row, head, first).read(operand, 0);
    for (int64_t i = 0; i < vectors; ++i) y[i] *= silu(operand[i]).value;
  }
  out.line(count, row, head, first).write(y, 0);
}

}  // namespace

SSM_EXPORT int selective_state_update(const StateUpdate* problem) {
  const StateUpdate& p = *problem;
  const int64_t runs = ceil_div(p.width, kChannels), channels = p.batch * p.heads * p.width;
  return status_of([&] {
    parallel_for(useful_threads(p.threads, channels * (1 + p.size / 8)), p.batch * p.heads * runs,
                 [&](int64_t task) {
                   update_run(p, task / runs / p.heads, task / runs % p.heads, task % runs * kChannels);
                 });
  });
}

}  // namespace ssm
