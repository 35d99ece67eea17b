#include "fft_thread.h"

namespace ssm::fft {

View::View(const Work& work, Matrix matrix, Floats* buffer, bool may_be_in_place)
    : plan_(*work.plan), matrix_(matrix), buffer_(buffer) {
  const bool by_time = plan_.lanes == Lanes::kTime;
  const bool dense =
      by_time ? matrix.column_stride == 1 : matrix.row_stride == 1 && matrix.rows % kLanes == 0;
  if (may_be_in_place && dense && matrix.dtype == DType::kFloat32) {
    buffer_ = nullptr, first_ = {reinterpret_cast<float*>(matrix.data), matrix.column_stride};
    unit_floats_ = work.unit_channels() * matrix.row_stride;
  } else {
    first_ = {reinterpret_cast<float*>(buffer), by_time ? 1 : kLanes};
    unit_floats_ = pitch(plan_) * kLanes;
  }
}

template <class Copy>
void View::for_each_piece(int64_t first, const Copy& copy) const {
  if (!buffer_ || !matrix_.data) return;
  const int64_t bytes = element_bytes(matrix_.dtype);
  Matrix rest = matrix_;
  rest.data += first * rest.column_stride * bytes, rest.columns -= first;
  Floats* dense = buffer_ + plan_.vectors_in(first);
  if (plan_.lanes == Lanes::kTime) return copy(rest, dense, pitch(plan_));
  for (int64_t channel = 0; channel < rest.rows; channel += kLanes, dense += pitch(plan_)) {
    Matrix unit = rest;
    unit.data += channel * rest.row_stride * bytes,
        unit.rows = std::min<int64_t>(kLanes, rest.rows - channel);
    copy(unit.transposed(), dense, 1);
  }
}

const View& View::read() const {
  for_each_piece(0, [](Matrix piece, Floats* dense, int64_t stride) { piece.read(dense, stride); });
  return *this;
}

void View::write(int64_t first) const {
  for_each_piece(first, [](Matrix piece, Floats* dense, int64_t stride) { piece.write(dense, stride); });
}

Thread::Thread(const Work& work, Arena& arena)
    : work_(work),
      p_(work.problem),
      plan_(*work.plan),
      panel_units_(work.units_in(work.panel_channels)),
      points_(arena.take<Point>(plan_.padded_points())),
      filters_(take_spectra(arena)),
      u_buffer_(take_buffer(arena)),
      gate_buffer_(take_buffer(arena)) {}

void Thread::begin_transform(Samples source, Steps steps, Point* points) {
  outer_pass<false, true>(plan_, points, steps, lookahead_,
                          [=](Place place, Floats) { return source.get(place); });
}

void Thread::end_inverse(Point* points, Samples target, Steps steps) {
  outer_pass<true, false>(plan_, points, steps, lookahead_,
                          [=](Place place, Floats x) { return target.set(place, x), x; });
}

void Thread::transform_filters(const Panel& panel) {
  const View taps = View(work_, taps_of(p_.kernel, panel), u_buffer_).read();
  for (int64_t unit = 0; unit < work_.units_in(panel.channels); ++unit) {
    const int64_t channel = panel.channel + unit * work_.unit_channels();
    Floats skip{};
    if (p_.skip && plan_.lanes == Lanes::kTime)
      skip = splat(p_.skip[channel]);
    else if (p_.skip)
      skip = widen(p_.skip + channel, std::min<int64_t>(kLanes, p_.channels - channel));
    begin_transform(taps[unit], {0, p_.used_taps()}, of_unit(filters_, unit));
    analyse(plan_, of_unit(filters_, unit), skip, 1.0f / plan_.size(), lookahead_);
  }
}

}  // namespace ssm::fft
