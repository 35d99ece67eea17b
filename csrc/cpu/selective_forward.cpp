// h[t] = exp(Δ[t]·A)·h[t-1] + Δ[t]·u[t]·B[t],   out[t] = (Σ C[t]·h[t] + D·u[t])·silu(z[t])
//
// A thread owns a block of one group's channels in some batch rows. It takes a few slots of one tile at a
// time, and keeps them in registers through a chunk of steps.
#include <array>

#include "selective_tasks.h"

namespace ssm::selective {
namespace {

template <class Lanes>
class ForwardWorker {
  using Number = typename Lanes::Number;
  using Coefficient = typename Lanes::Coefficient;
  static constexpr int kRun = slots_in_a_run<Number>(2);

 public:
  ForwardWorker(const ForwardCall& call, int64_t tiles)
      : call_(call),
        slots_(Lanes::slots(call.problem.state)),
        rates_(tiles * slots_),
        h_(tiles * slots_),
        B_(slots_ * kChunkSteps),
        C_(slots_ * kChunkSteps) {}

  void run(const Task& task) {
    const Problem& p = call_.problem;
    const Staging<Lanes> staging{p};
    const Route<Lanes> route{p, task, bool(p.reverse)};
    for (int64_t tile = 0; tile < task.tiles; ++tile)
      staging.read_rates(route.tile(0, tile), rates_ + tile * slots_);
    for (int64_t row = task.first_row; row < task.end_row; ++row) {
      for (int64_t tile = 0; tile < task.tiles; ++tile) {
        const Patch at = route.tile(row, tile);
        staging.read_state(p.state_in(p.initial_state, at), at, h_ + tile * slots_);
      }
      for (int64_t order = 0; order < p.chunks(); ++order) {
        const uint64_t restarts = p.restarts(route.patch(row, order, 0));
        for (int64_t tile = 0; tile < task.tiles; ++tile) {
          const Patch at = route.patch(row, order, tile);
          if (order)
            staging.write_state(p.state_before(order, call_.checkpoints, at), at, h_ + tile * slots_);
          route.look_ahead(row, order, tile, {&p.u, &p.delta, &p.z, &call_.out}, {&p.B, &p.C}, queue_,
                           call_.checkpoints);
          staging.read_B_and_C(at, tile == 0, B_, C_, queue_);
          tokens_.open(call_, at);
          in_runs<kRun>(slots_, [&](auto count, int64_t slot) {
            scan<count>(tile, slot, {at.steps, p.reverse ? -1 : 1, restarts});
          });
          tokens_.close(call_, at);
        }
      }
      for (int64_t tile = 0; tile < task.tiles; ++tile) {
        const Patch at = route.tile(row, tile);
        staging.write_state(p.state_in(call_.last_state, at), at, h_ + tile * slots_);
      }
    }
  }

 private:
  const ForwardCall& call_;
  const int64_t slots_;
  Scratch<Number> rates_, h_;
  Scratch<Coefficient> B_, C_;
  Tokens<Lanes> tokens_;
  PrefetchQueue queue_;

  template <int Count>
  __attribute__((noinline)) void scan(int64_t tile, int64_t slot, const Walk<Lanes> walk) {
    const Coefficient *B = B_ + slot * kChunkSteps, *C = C_ + slot * kChunkSteps;
    const int64_t first = tile * slots_ + slot;
    std::array<Number, Count> rate, h;
    SSM_UNROLL for (int i = 0; i < Count; ++i) rate[i] = rates_[first + i], h[i] = h_[first + i];
    walk.run(tokens_, slot == 0, slot + Count == slots_, [&](int64_t k) __attribute__((always_inline)) {
      queue_.turn<3>();  // At 16 states, this is through the queue just in time.
      if (SSM_RARELY(walk.restarts >> k & 1)) SSM_UNROLL for (int i = 0; i < Count; ++i) h[i] = Number{};
      const Floats step = at_step<Lanes>(tokens_.step, k), drive = at_step<Lanes>(tokens_.drive, k);
      Floats y = tokens_.y[k];
      SSM_UNROLL for (int i = 0; i < Count; ++i) {
        const int64_t at = i * kChunkSteps + k;
        advance(h[i], y, decay(step, rate[i]), drive, spread(B[at]), spread(C[at]));
      }
      tokens_.y[k] = y;
    });
    SSM_UNROLL for (int i = 0; i < Count; ++i) h_[first + i] = h[i];
  }
};

}  // namespace

SSM_EXPORT int selective_scan_forward(const ForwardCall* call) {
  return status_of([&] {
    const Problem& p = call->problem;
    p.prepare_to_fill(call->out);
    if (p.closed_form) return closed_form_forward(*call);
    if (call->checkpoints)
      prefer_huge_pages(call->checkpoints, 4 * p.batch * (p.chunks() - 1) * p.channels * p.channel_floats());
    with_lanes(p, [&](auto lanes) {
      using Lanes = decltype(lanes);
      const Division<Lanes> division(p, 1);
      const auto workers =
          one_for_each_thread<ForwardWorker<Lanes>>(division.threads, *call, division.block_tiles());
      division.run([&](int64_t thread, const Task& task) { workers[thread]->run(task); });
    });
  });
}

}  // namespace ssm::selective
