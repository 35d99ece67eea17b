// h ← exp(Δ·A)·h + Δ·x·B      out = (Σ C·h + D·x)·silu(z)
//
// A task owns a run of one head's channels in one batch row. What is done once for a channel has channels as
// lanes. The update has states as lanes, so that it streams through the state in the order of its memory.
#include "state_update.h"

#include "exp2.h"
// The formulas need the lane type's functions first.
#include "../math/selective.h"

namespace ssm {
namespace {

constexpr int64_t kChannels = 256, kStates = 128, kChannelsAhead = 64;
constexpr int64_t kChannelVectors = kChannels / kLanes, kStateVectors = kStates / kLanes;

// Whole vectors of channels by whole vectors of states.
struct Block {
  int64_t channel_vectors, state_vectors;
  const Floats *B, *C, *step_by_ln2, *drive;
  Floats* y;
};

// Through memory, from where a broadcast costs no shuffle.
SSM_INLINE Floats spread(const Floats* vectors, int64_t index) {
  return splat(reinterpret_cast<const float*>(vectors)[index]);
}

// Adds Σ C·h to y. decay(channel, vector of states) gives exp(Δ·A).
template <class Element, class Decay>
void advance(const Block block, Element* state, int64_t stride, const Decay decay) {
  const auto walk = [&](int64_t vectors) __attribute__((always_inline)) {
    for (int64_t tile = 0, channel = 0; tile < block.channel_vectors; ++tile) {
      Floats sums[kLanes];
#pragma GCC unroll 1  // Unrolled, it would spill an address for each channel.
      for (int lane = 0; lane < kLanes; ++lane, ++channel, state += stride) {
        const Floats drive = spread(block.drive, channel);
        Floats sum = {};
        for (int64_t i = 0; i < vectors; ++i) {
          __builtin_prefetch(state + i * kLanes + kChannelsAhead * stride, 1);
          Floats h = widen(state + i * kLanes);
          selective::advance(h, sum, decay(channel, i), drive, block.B[i], block.C[i]);
          narrow(state + i * kLanes, h);
        }
        sums[lane] = sum;
      }
      block.y[tile] += sum_lanes_of_each(sums);
    }
  };
  // Mamba's 16 states are too few to repay a loop.
  block.state_vectors* kLanes == 16 ? walk(16 / kLanes) : walk(block.state_vectors);
}

// Mamba-2 has one rate for all of a channel's states.
bool has_one_rate(const Matrix& A) { return A.column_stride == 0; }

bool is_whole(const Matrix& m) {
  return m.column_stride == 1 && m.rows % kLanes == 0 && m.columns % kLanes == 0;
}

// A matrix that is not whole has at most kLanes rows, and the kernel works on a padded float32 copy of it.
Matrix padded(const Matrix& m, Floats (&copy)[kLanes * kStateVectors]) {
  const int64_t vectors = ceil_div(m.columns, kLanes);
  m.read(copy, vectors);
  std::fill(copy + m.rows * vectors, copy + kLanes * vectors, Floats{});
  return {reinterpret_cast<char*>(copy), DType::kFloat32, kLanes, vectors * kLanes, vectors * kLanes, 1};
}

void advance_block(const Block& block, const Matrix& state, Matrix A) {
  Floats state_copy[kLanes * kStateVectors], A_copy[kLanes * kStateVectors];
  const Matrix h = is_whole(state) ? state : padded(state, state_copy);
  const auto advance_with = [&](const auto& decay) {
    with_element_type(h.dtype, [&](auto element) {
      advance(block, reinterpret_cast<decltype(element)*>(h.data), h.row_stride, decay);
    });
  };
  if (has_one_rate(A)) {
    Floats decays[kChannelVectors];
    A.columns = 1;
    A.transposed().read(decays, 0);
    for (int64_t i = 0; i < block.channel_vectors; ++i)
      decays[i] = selective::decay(block.step_by_ln2[i], decays[i]);
    advance_with([&](int64_t channel, int64_t) { return spread(decays, channel); });
  } else {
    if (A.dtype != DType::kFloat32 || !is_whole(A)) A = padded(A, A_copy);
    const float* rates = reinterpret_cast<float*>(A.data);
    advance_with([rates, stride = A.row_stride, steps = block.step_by_ln2](int64_t channel, int64_t i) {
      return selective::decay(spread(steps, channel), load(rates + channel * stride + i * kLanes));
    });
  }
  if (!is_whole(state)) state.write(state_copy, block.state_vectors);
}

void update_run(const StateUpdate& p, int64_t row, int64_t head, int64_t first) {
  const int64_t count = std::min(kChannels, p.width - first), vectors = ceil_div(count, kLanes);
  Floats x[kChannelVectors], step[kChannelVectors], drive[kChannelVectors];
  Floats y[kChannelVectors], operand[kChannelVectors];
  std::fill_n(y, vectors, Floats{});
  const int64_t slot = slot_of(row, p.indices, p.slots), group = head / p.heads_per_group;
  if (slot < 0) return p.out.line(count, row, head, first).write(y, 0);

  p.x.line(count, row, head, first).read(x, 0);
  p.dt.line(count, row, head, first).read(step, 0);
  if (p.dt_bias.data) p.dt_bias.line(count, head, first).read(operand, 0);
  for (int64_t i = 0; i < vectors; ++i) {
    const Floats size =
        selective::step_size(step[i], p.dt_bias.data ? operand[i] : Floats{}, p.softplus).value;
    step[i] = size * kLog2E, drive[i] = size * x[i];
  }

  for (int64_t first_state = 0; first_state < p.size; first_state += kStates) {
    const int64_t states = std::min(kStates, p.size - first_state);
    Floats B[kStateVectors], C[kStateVectors];
    p.B.line(states, row, group, first_state).read(B, 0);
    p.C.line(states, row, group, first_state).read(C, 0);
    for (int64_t i = 0; i < vectors;) {
      const int64_t channel = first + i * kLanes, left = count - i * kLanes;
      Matrix state = p.state.rectangle(left / kLanes * kLanes, states, slot, head, channel, first_state);
      Matrix A = p.A.rectangle(state.rows, states, head, channel, first_state);
      const bool needs_no_copy =
          is_whole(state) && (has_one_rate(A) || (A.dtype == DType::kFloat32 && is_whole(A)));
      if (left < kLanes || !needs_no_copy) state.rows = A.rows = std::min<int64_t>(kLanes, left);
      const Block block{
          ceil_div(state.rows, kLanes), ceil_div(states, kLanes), B, C, step + i, drive + i, y + i};
      advance_block(block, state, A);
      i += block.channel_vectors;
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
  p.out.line(count, row, head, first).write(y, 0);
}

}  // namespace

void update(const StateUpdate& p) {
  const int64_t runs = ceil_div(p.width, kChannels), tasks = p.batch * p.heads * runs;
  const int64_t threads = useful_threads(p.threads, p.batch * p.heads * p.width * (1 + p.size / 8));
  parallel_for(threads, tasks, [&](int64_t task) {
    update_run(p, task / runs / p.heads, task / runs % p.heads, task % runs * kChannels);
  });
}

SSM_EXPORT int selective_state_update(const StateUpdate* problem) {
  return status_of([&] { update(*problem); });
}

}  // namespace ssm
