// out[t] = (Σ kernel[k] · u[t - k] + skip · u[t]) · silu(gate[t])
//
// A thread owns whole rows of a few channels. A lane owns a channel, or a share of one channel's frequencies.
#include "exp2.h"
#include "fft_thread.h"
// After exp2.h, whose functions it calls.
#include "../math/activations.h"

namespace ssm::fft {

struct ForwardCall {
  Problem problem;
  Strided<3> out;
};

namespace {

class Forward : Thread {
 public:
  Forward(const Work& work, Arena& arena, const ForwardCall& call) : Thread(work, arena), call_(call) {}

  void run(int64_t thread) {
    work_.for_each_panel(thread, [&](const Panel& panel, const Panel* next) {
      look_ahead(panel, next, {&p_.gate, &call_.out});
      convolve_panel(panel);
    });
  }

 private:
  const ForwardCall& call_;

  void convolve_panel(const Panel& panel) {
    const View u = View(work_, panel.of(p_.u), u_buffer_).read();
    const View gate(work_, panel.of(p_.gate), gate_buffer_), out(work_, panel.of(call_.out), u_buffer_);
    const Steps owned{panel.first_owned, panel.length};
    for (int64_t unit = 0, units = work_.units_in(panel.channels); unit < units; ++unit) {
      const Point* filter = filter_of(panel, unit);
      begin_transform(u[unit], {0, panel.length}, points_);
      convolve(plan_, points_, filter, nullptr, lookahead_);
      if (!p_.gate.data) {
        end_inverse(points_, out[unit], owned);
        continue;
      }
      if (unit == 0) gate.read();
      outer_pass<true, false>(plan_, points_, owned, lookahead_,
                              [gate = gate[unit], out = out[unit]](Place place, Floats y) {
                                return out.set(place, y * silu(gate.get(place)).value), y;
                              });
    }
    out.write(panel.first_owned);
  }
};

}  // namespace

SSM_EXPORT int fft_conv_forward(const ForwardCall* call) {
  return status_of([&] {
    const Problem& p = call->problem;
    const Work work(p, {&call->out});
    work.map_pages(call->out, p.elements());
    run_threads<Forward>(work, *call, [](int64_t, const Forward&) {});
  });
}

}  // namespace ssm::fft
