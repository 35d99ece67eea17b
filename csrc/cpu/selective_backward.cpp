// The selective scan's gradients, as math/selective.h derives them.
//
// A thread owns a block of one group's channels in some batch rows, and visits the chunks from last to first.
// For a few slots of one tile at a time, it reruns the chunk from its checkpoint and then walks it back. The
// gradients of B and C stay spread over the lanes until all of the block's tiles have added to them.
#include <array>

#include "selective_sums.h"
#include "selective_tasks.h"

namespace ssm::selective {
namespace {

// Each block keeps 8 bytes of sums for each state and step, which over this many channels is little.
constexpr int64_t kFewestBlockChannels = 32;

template <class Lanes>
struct Sums {
  ParameterSum d_A, d_D, d_bias, d_constant_B, d_constant_C;
  CoefficientSum<Lanes> d_B, d_C;

  Sums(const BackwardCall& call, const Problem& p, const Division<Lanes>& division)
      : d_A(call.d_A, p.channels * p.channel_floats(), division.row_parts),
        d_D(call.d_D, p.channels, division.row_parts),
        d_bias(call.d_delta_bias, p.channels, division.row_parts),
        d_constant_B(if_constant(call.d_B), p.channels * p.channel_floats(), division.row_parts),
        d_constant_C(if_constant(call.d_C), p.channels * p.channel_floats(), division.row_parts),
        d_B(p, call.d_B, division.blocks),
        d_C(p, call.d_C, division.blocks) {}

  void finish(int64_t threads) const {
    for (const ParameterSum* sum : {&d_A, &d_D, &d_bias, &d_constant_B, &d_constant_C}) sum->finish();
    d_B.finish(threads), d_C.finish(threads);
  }

  static float* if_constant(const Coefficients& of) {
    return of.varies ? nullptr : reinterpret_cast<float*>(of.data);
  }
};

// What a worker gathers for the gradient of B or of C.
template <class Lanes>
class CoefficientGradient {
  using Number = typename Lanes::Number;

 public:
  Scratch<Number> chunk;     // for each slot and step
  Scratch<Number> constant;  // for each tile and slot, if the coefficient does not vary

  CoefficientGradient(bool varies, bool is_C, int64_t tiles, int64_t slots)
      : chunk(slots * kChunkSteps),
        constant(varies ? 0 : tiles * slots),
        varies_(varies),
        is_C_(is_C),
        slots_(slots) {}

  void begin_task(int64_t tiles) {
    clear_chunk();
    if (!varies_) std::fill_n(+constant, tiles * slots_, Number{});
  }

  void end_patch(const Task& task, int64_t tile, const Patch& at, const CoefficientSum<Lanes>& sum) {
    if (varies_ && tile + 1 < task.tiles) return;
    if (is_C_) double_if_complex(+chunk, slots_, at.steps);
    if (varies_) {
      Lanes::finish_coefficient_sums(chunk, slots_);
      sum.put(at, task.block, reinterpret_cast<Floats*>(+chunk));
    } else {
      for (int64_t slot = 0; slot < slots_; ++slot) {
        Number over_time = {};
        for (int64_t k = 0; k < at.steps; ++k) over_time = over_time + chunk[slot * kChunkSteps + k];
        constant[tile * slots_ + slot] = constant[tile * slots_ + slot] + over_time;
      }
    }
    clear_chunk();
  }

 private:
  const bool varies_, is_C_;
  const int64_t slots_;

  void clear_chunk() { std::fill_n(+chunk, slots_ * kChunkSteps, Number{}); }
};

template <class Lanes>
class BackwardWorker {
  using Number = typename Lanes::Number;
  using Coefficient = typename Lanes::Coefficient;
  static constexpr int kRun = slots_in_a_run<Number>(4);

 public:
  BackwardWorker(const BackwardCall& call, int64_t tiles)
      : call_(call),
        slots_(Lanes::slots(call.problem.state)),
        rates_(tiles * slots_),
        carry_(tiles * slots_),
        d_A_(tiles * slots_),
        h_(slots_),
        B_(slots_ * kChunkSteps),
        C_(slots_ * kChunkSteps),
        channel_sums_(tiles),
        d_B_(call.d_B.varies, false, tiles, slots_),
        d_C_(call.d_C.varies, true, tiles, slots_) {}

  void run(const Task& task, const Sums<Lanes>& sums) {
    const Problem& p = call_.problem;
    const Staging<Lanes> staging{p};
    const Route<Lanes> route{p, task, !p.reverse};
    for (int64_t tile = 0; tile < task.tiles; ++tile)
      staging.read_rates(route.tile(0, tile), rates_ + tile * slots_);
    std::fill_n(+d_A_, task.tiles * slots_, Number{});
    std::fill_n(+channel_sums_, task.tiles, ChannelSums{});
    d_B_.begin_task(task.tiles), d_C_.begin_task(task.tiles);

    for (int64_t row = task.first_row; row < task.end_row; ++row) run_row(route, row, sums);

    for (int64_t tile = 0; tile < task.tiles; ++tile) {
      const Patch at = route.tile(0, tile);
      const int64_t part = task.row_part, offset = at.channel * p.channel_floats();
      staging.write_state(sums.d_A.at(part, offset), at, d_A_ + tile * slots_);
      if (!p.B.varies)
        staging.write_state(sums.d_constant_B.at(part, offset), at, d_B_.constant + tile * slots_);
      if (!p.C.varies)
        staging.write_state(sums.d_constant_C.at(part, offset), at, d_C_.constant + tile * slots_);
      channel_sums_[tile].template store<Lanes>(sums.d_D.at(part, at.channel),
                                                sums.d_bias.at(part, at.channel), at.channels);
    }
  }

 private:
  const BackwardCall& call_;
  const int64_t slots_;
  Scratch<Number> rates_, carry_, d_A_, h_;
  Scratch<Coefficient> B_, C_;
  Scratch<ChannelSums> channel_sums_;
  CoefficientGradient<Lanes> d_B_, d_C_;
  TokensWithGradients<Lanes> tokens_;
  struct {
    Number a, kept;
  } history_[kChunkSteps][kRun];
  PrefetchQueue queue_;

  void run_row(const Route<Lanes>& route, int64_t row, const Sums<Lanes>& sums) {
    const Problem& p = call_.problem;
    const Task& task = route.task;
    const int64_t onward = p.reverse ? -1 : 1;
    const Staging<Lanes> staging{p};
    for (int64_t tile = 0; tile < task.tiles; ++tile) {
      const Patch at = route.tile(row, tile);
      staging.read_state(p.state_in(call_.d_last_state, at), at, carry_ + tile * slots_);
    }
    for (int64_t visit = 0; visit < p.chunks(); ++visit) {
      const uint64_t restarts = p.restarts(route.patch(row, visit, 0));
      for (int64_t tile = 0; tile < task.tiles; ++tile) {
        const Patch at = route.patch(row, visit, tile);
        staging.read_state(p.state_before(p.chunks() - 1 - visit, call_.checkpoints, at), at, h_);
        route.look_ahead(row, visit, tile,
                         {&p.u, &p.delta, &p.z, &call_.d_out, &call_.d_u, &call_.d_delta, &call_.d_z},
                         {&p.B, &p.C, &call_.d_B, &call_.d_C}, queue_, call_.checkpoints);
        staging.read_B_and_C(at, tile == 0, B_, C_, queue_);
        tokens_.open(call_, at);
        in_runs<kRun>(slots_, [&](auto count, int64_t slot) {
          rerun<count>(tile, slot, {at.steps, onward, restarts});
          walk_back<count>(tile, slot, {at.steps, -onward, restarts});
        });
        tokens_.close(call_, at, channel_sums_[tile]);
        d_B_.end_patch(task, tile, at, sums.d_B), d_C_.end_patch(task, tile, at, sums.d_C);
      }
    }
    for (int64_t tile = 0; tile < task.tiles; ++tile) {
      const Patch at = route.tile(row, tile);
      staging.write_state(p.state_in(call_.d_initial_state, at), at, carry_ + tile * slots_);
    }
  }

  template <int Count>
  __attribute__((noinline)) void rerun(int64_t tile, int64_t slot, const Walk<Lanes> walk) {
    const Coefficient *B = B_ + slot * kChunkSteps, *C = C_ + slot * kChunkSteps;
    Number* d_C = d_C_.chunk + slot * kChunkSteps;
    std::array<Number, Count> rate, h;
    SSM_UNROLL for (int i = 0; i < Count; ++i) rate[i] = rates_[tile * slots_ + slot + i],
                                               h[i] = h_[slot + i];
    walk.run(tokens_, slot == 0, false, [&](int64_t k) __attribute__((always_inline)) {
      queue_.turn<1>();
      if (SSM_RARELY(walk.restarts >> k & 1)) SSM_UNROLL for (int i = 0; i < Count; ++i) h[i] = Number{};
      const Floats step = at_step<Lanes>(tokens_.step, k), drive = at_step<Lanes>(tokens_.drive, k),
                   d_y = at_step<Lanes>(tokens_.d_y, k);
      Floats y = tokens_.y[k];
      SSM_UNROLL for (int i = 0; i < Count; ++i) {
        const int64_t at = i * kChunkSteps + k;
        const Number a = decay(step, rate[i]);
        history_[k][i] = {a, advance(h[i], y, a, drive, spread(B[at]), spread(C[at]))};
        d_C[at] = gradient_of_C(h[i], d_y) + d_C[at];
      }
      tokens_.y[k] = y;
    });
  }

  template <int Count>
  __attribute__((noinline)) void walk_back(int64_t tile, int64_t slot, const Walk<Lanes> walk) {
    const Coefficient *B = B_ + slot * kChunkSteps, *C = C_ + slot * kChunkSteps;
    Number* d_B = d_B_.chunk + slot * kChunkSteps;
    const int64_t first = tile * slots_ + slot;
    // d_A starts anew in each chunk, so that rounding errors do not grow with the length.
    std::array<Number, Count> rate, carry, d_A = {};
    SSM_UNROLL for (int i = 0; i < Count; ++i) rate[i] = rates_[first + i], carry[i] = carry_[first + i];
    walk.run(tokens_, false, slot + Count == slots_, [&](int64_t k) __attribute__((always_inline)) {
      queue_.turn<1>();
      const Floats step = at_step<Lanes>(tokens_.step, k), drive = at_step<Lanes>(tokens_.drive, k),
                   d_y = at_step<Lanes>(tokens_.d_y, k);
      TokenSums<Floats> sums = {tokens_.d_drive[k], tokens_.d_step_by_log2e[k]};
      SSM_UNROLL for (int i = 0; i < Count; ++i) {
        const int64_t at = i * kChunkSteps + k;
        const auto [a, kept] = history_[k][i];
        const Number g =
            retreat(carry[i], sums, d_A[i], a, kept, rate[i], step, d_y, spread(B[at]), spread(C[at]));
        d_B[at] = g * drive + d_B[at];
      }
      tokens_.d_drive[k] = sums.d_drive, tokens_.d_step_by_log2e[k] = sums.d_step_by_log2e;
      if (SSM_RARELY(walk.restarts >> k & 1)) SSM_UNROLL for (int i = 0; i < Count; ++i) carry[i] = Number{};
    });
    SSM_UNROLL for (int i = 0; i < Count; ++i) carry_[first + i] = carry[i],
                                                              d_A_[first + i] = d_A_[first + i] + d_A[i];
  }
};

}  // namespace

SSM_EXPORT int selective_scan_backward(const BackwardCall* call) {
  return status_of([&] {
    const Problem& p = call->problem;
    for (const Sequence& gradient : {call->d_u, call->d_delta, call->d_z}) p.prepare_to_fill(gradient);
    if (p.closed_form) return closed_form_backward(*call);
    with_lanes(p, [&](auto lanes) {
      using Lanes = decltype(lanes);
      const Division<Lanes> division(p, kFewestBlockChannels);
      const Sums<Lanes> sums(*call, p, division);
      const auto workers =
          one_for_each_thread<BackwardWorker<Lanes>>(division.threads, *call, division.block_tiles());
      division.run([&](int64_t thread, const Task& task) { workers[thread]->run(task, sums); });
      sums.finish(division.threads);
    });
  });
}

}  // namespace ssm::selective
