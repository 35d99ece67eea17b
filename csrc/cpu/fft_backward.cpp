// With y the output before the gate, and d_y = d_out · silu(gate):
//
//   d_u[t] = Σ kernel[k] · d_y[t + k] + skip · d_y[t]      d_gate = d_out · y · silu'(gate)
//   d_kernel[k] = Σ u[t] · d_y[t + k]                      d_skip = d_kernel[0]
//
// Threads and lanes are as in the forward pass. A filter's gradient is summed over its rows as a spectrum.
#include "exp2.h"
#include "fft_thread.h"
// After exp2.h, whose functions it calls.
#include "../math/activations.h"

namespace ssm::fft {

struct BackwardCall {
  Problem problem;
  Strided<3> d_out, d_u, d_kernel, d_gate;
  float* d_skip;

  float* d_taps(int64_t filter, int64_t channel) const {
    return reinterpret_cast<float*>(d_kernel.at(filter, channel, 0));
  }
};

namespace {

class Backward : Thread {
 public:
  Backward(const Work& work, Arena& arena, const BackwardCall& call)
      : Thread(work, arena),
        call_(call),
        u_spectrum_(arena.take<Point>(plan_.padded_points())),
        sums_(take_spectra(arena)),
        d_out_buffer_(take_buffer(arena)),
        carries_(arena.take<Floats>(panel_units_ * plan_.vectors_in(plan_.halo))),
        shared_d_taps_(arena.take<float>(work.panel_channels * p_.used_taps())) {}

  void run(int64_t thread) {
    bool shares_filter = work_.continues(thread);
    work_.for_each_panel(thread, [&](const Panel& panel, const Panel* next) {
      look_ahead(panel, next, {&p_.gate, &call_.d_out, &call_.d_gate, &call_.d_u}, &call_.d_kernel);
      differentiate_panel(panel, shares_filter);
      shares_filter &= !panel.closes;
    });
  }

  // Once all threads are done, and in their order.
  void add_shared_d_taps(int64_t thread) const {
    if (!work_.continues(thread)) return;
    const Panel panel = work_.first_panel(thread);
    const int64_t taps = p_.used_taps();
    for (int64_t i = 0; i < panel.channels; ++i) {
      float* total = call_.d_taps(panel.filter, panel.channel + i);
      for (int64_t tap = 0; tap < taps; ++tap) total[tap] += shared_d_taps_[i * taps + tap];
    }
  }

 private:
  const BackwardCall& call_;
  Point *const u_spectrum_, *const sums_;
  Floats *const d_out_buffer_, *const carries_;
  float* const shared_d_taps_;

  void differentiate_panel(const Panel& panel, bool shares_filter) {
    const View u = View(work_, panel.of(p_.u), u_buffer_).read();
    const View gate(work_, panel.of(p_.gate), gate_buffer_);
    const View d_out(work_, panel.of(call_.d_out), d_out_buffer_);
    // A gradient overwrites its tensor's buffer.
    const View d_gate(work_, panel.of(call_.d_gate), gate_buffer_);
    const View d_u(work_, panel.of(call_.d_u), u_buffer_, plan_.windows == 1);
    const Steps all{0, panel.length}, owned{panel.first_owned, panel.length};
    for (int64_t unit = 0, units = work_.units_in(panel.channels); unit < units; ++unit) {
      const Point* filter = filter_of(panel, unit);
      if (p_.gate.data) {
        begin_transform(u[unit], all, points_);
        convolve(plan_, points_, filter, u_spectrum_, lookahead_);
        if (unit == 0) gate.read(), d_out.read();
        pass_gate(gate[unit], d_out[unit], d_gate[unit], owned);
      } else {
        begin_transform(u[unit], all, u_spectrum_);
        analyse(plan_, u_spectrum_, Floats{}, 1, lookahead_);
        if (unit == 0) d_out.read();
        begin_transform(d_out[unit], owned, points_);
      }
      Point* sums = of_unit(sums_, panel, unit);
      if (panel.opens) std::memset(sums, 0, plan_.padded_points() * sizeof(Point));
      correlate(plan_, points_, filter, u_spectrum_, sums, lookahead_);
      end_inverse(points_, d_u[unit], all);
      if (plan_.windows > 1) pass_on_halo(panel, unit);
      if (panel.closes) write_d_taps(sums, panel, unit, shares_filter);
    }
    d_gate.write(panel.first_owned), d_u.write(panel.first_owned);
  }

  // Ends the inverse transform of y and begins the transform of d_y.
  void pass_gate(Samples gate, Samples d_out, Samples d_gate, Steps steps) {
    outer_pass<true, true>(plan_, points_, steps, lookahead_, [=](Place place, Floats y) {
      const Activation<Floats> factor = silu(gate.get(place));
      const Floats incoming = d_out.get(place);
      d_gate.set(place, incoming * factor.slope * y);
      return incoming * factor.value;
    });
  }

  // The gradient of a halo belongs to the end of the window before, which comes next.
  void pass_on_halo(const Panel& panel, int64_t unit) const {
    const int64_t vectors = plan_.vectors_in(plan_.halo);
    Floats *d_u = u_buffer_ + unit * View::pitch(plan_), *carry = carries_ + unit * vectors;
    if (panel.start + panel.length < p_.length)
      for (int64_t i = 0; i < vectors; ++i) d_u[plan_.points() - vectors + i] += carry[i];
    std::copy_n(d_u, vectors, carry);
  }

  void write_d_taps(Point* sums, const Panel& panel, int64_t unit, bool shares_filter) {
    Matrix target = taps_of(call_.d_kernel, narrowed(panel, unit));
    if (shares_filter) {
      target.data = reinterpret_cast<char*>(shared_d_taps_ + unit * work_.unit_channels() * target.columns);
      target.row_stride = target.columns;
    }
    const View d_taps(work_, target, taps_buffer_);
    synthesise(plan_, sums, 1.0f / plan_.size(), lookahead_);
    end_inverse(sums, d_taps[0], {0, p_.used_taps()});
    d_taps.write(0);
  }
};

// Zeroes the gradients of taps and filters that reach no output, and sums those of the first taps.
void finish_filters(const BackwardCall& call, const Work& work) {
  const Problem& p = call.problem;
  if (call.d_skip) std::fill_n(call.d_skip, p.channels, 0.0f);
  for (int64_t filter = 0; filter < p.filters; ++filter) {
    const int64_t written = work.uses(filter) ? p.used_taps() : 0;
    for (int64_t channel = 0; channel < p.channels; ++channel) {
      float* d_taps = call.d_taps(filter, channel);
      std::fill(d_taps + written, d_taps + p.taps, 0.0f);
      if (call.d_skip) call.d_skip[channel] += d_taps[0];
    }
  }
}

}  // namespace

SSM_EXPORT int fft_conv_backward(const BackwardCall* call) {
  return status_of([&] {
    const Problem& p = call->problem;
    const Work work(p, {&call->d_out, &call->d_u, &call->d_gate});
    work.map_pages(call->d_u, p.elements()), work.map_pages(call->d_gate, p.elements());
    work.map_pages(call->d_kernel, p.filters * p.channels * p.taps);
    run_threads<Backward>(work, *call,
                          [](int64_t thread, const Backward& done) { done.add_shared_d_taps(thread); });
    finish_filters(*call, work);
  });
}

}  // namespace ssm::fft
