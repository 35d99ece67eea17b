// What one thread of the long convolution holds, and the steps that forward and backward share.
#pragma once

#include "fft_inner.h"
#include "fft_outer.h"
#include "fft_work.h"

namespace ssm::fft {

// Hands out pieces of one allocation. Without one, it only counts.
struct Arena {
  Floats* start = nullptr;
  int64_t used = 0;

  template <class T>
  T* take(int64_t count) {
    T* piece = start ? reinterpret_cast<T*>(start + used) : nullptr;
    // The gap keeps equal pieces of a power-of-two size out of each other's cache sets.
    used += count * sizeof(T) / sizeof(Floats) + 640 / sizeof(Floats);
    return piece;
  }
};

// A panel of a tensor as the outer passes take it: in place if it is float32 and dense along the lanes, or
// else in a buffer, which is only touched then.
class View {
 public:
  View(const Work& work, Matrix matrix, Floats* buffer, bool may_be_in_place = true);

  // The distance between units in a buffer. It is odd, so that they fall in different cache sets.
  static int64_t pitch(const Plan& plan) { return plan.points() | 1; }

  Samples operator[](int64_t unit) const {
    const int64_t vector_floats = plan_.lanes == Lanes::kTime ? kLanes : stride_;
    return {data_ + unit * unit_floats_, stride_, vector_floats * int64_t{sizeof(float)}};
  }

  // Fills the buffer from the tensor.
  const View& read() const;

  // Completes a write to the steps from `first` on.
  void write(int64_t first) const;

 private:
  const Plan& plan_;
  const Matrix matrix_;
  Floats* buffer_;  // null if in place
  float* data_;
  int64_t stride_, unit_floats_;

  template <class Copy>
  void for_each_piece(int64_t first, const Copy& copy) const;
};

class Thread {
 protected:
  Thread(const Work& work, Arena& arena);

  const Work& work_;
  const Problem& p_;
  const Plan& plan_;
  const int64_t panel_units_;
  Point *const points_, *const filters_;
  Floats *const u_buffer_, *const gate_buffer_, *const taps_buffer_;
  Lookahead lookahead_;

  Floats* take_buffer(Arena& arena) const { return arena.take<Floats>(panel_units_ * View::pitch(plan_)); }
  Point* take_spectra(Arena& arena) const { return arena.take<Point>(panel_units_ * plan_.padded_points()); }

  // A panel that alone has its filter is done with each unit's spectra at once, so they share one place.
  Point* of_unit(Point* spectra, const Panel& panel, int64_t unit) const {
    return spectra + (panel.opens && panel.closes ? 0 : unit * plan_.padded_points());
  }

  Matrix taps_of(const Strided<3>& kernel, const Panel& panel) const {
    return kernel.rectangle(panel.channels, p_.used_taps(), panel.filter, panel.channel, 0);
  }

  // The part of a panel that one unit covers.
  Panel narrowed(Panel panel, int64_t unit) const {
    const int64_t before = unit * work_.unit_channels();
    panel.channel += before, panel.channels = std::min(work_.unit_channels(), panel.channels - before);
    return panel;
  }

  // Lists the memory that is needed soon. `later` are the tensors that a panel uses after u, in their order.
  void look_ahead(const Panel& panel, const Panel* next, std::initializer_list<const Strided<3>*> later,
                  const Strided<3>* d_kernel = nullptr);

  void begin_transform(Samples source, Steps steps, Point* points);
  void end_inverse(Point* points, Samples target, Steps steps);

  // The spectrum of a unit's filter, which the panel that opens it computes. The skip term is one more tap at
  // lag zero, and the inverse transform's 1/M is here too.
  const Point* filter_of(const Panel& panel, int64_t unit);
};

// Runs Worker(work, arena, call).run(thread) on each thread, and then finish(thread, worker) in order.
template <class Worker, class Call, class Finish>
void run_threads(const Work& work, const Call& call, const Finish& finish) {
  Arena sizes;
  Worker(work, sizes, call);
  const Scratch<Floats> memory(work.threads * sizes.used);
  const auto worker = [&](int64_t thread) {
    Arena arena{memory + thread * sizes.used};
    return Worker(work, arena, call);
  };
  parallel_for(work.threads, work.threads, [&](int64_t thread) { worker(thread).run(thread); });
  for (int64_t thread = 0; thread < work.threads; ++thread) finish(thread, worker(thread));
}

}  // namespace ssm::fft
