#include "fft_thread.h"

namespace ssm::fft {

View::View(const Work& work, Matrix matrix, Floats* buffer, bool may_be_in_place)
    : plan_(*work.plan), matrix_(matrix), buffer_(buffer) {
  const bool by_time = plan_.lanes == Lanes::kTime;
  const bool dense =
      by_time ? matrix.column_stride == 1 : matrix.row_stride == 1 && matrix.rows % kLanes == 0;
  if (may_be_in_place && dense && matrix.dtype == DType::kFloat32) {
    buffer_ = nullptr, data_ = reinterpret_cast<float*>(matrix.data), stride_ = matrix.column_stride;
    unit_floats_ = work.unit_channels() * matrix.row_stride;
  } else {
    data_ = reinterpret_cast<float*>(buffer), stride_ = by_time ? 1 : kLanes;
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
      gate_buffer_(take_buffer(arena)),
      taps_buffer_(arena.take<Floats>(plan_.points())) {}

void Thread::look_ahead(const Panel& panel, const Panel* next, std::initializer_list<const Strided<3>*> later,
                        const Strided<3>* d_kernel) {
  const auto add_later = [&](const Panel& which) {
    for (const Strided<3>* tensor : later) lookahead_.add(which.of(*tensor));
    if (d_kernel && which.closes) lookahead_.add(taps_of(*d_kernel, which));
  };
  // A short panel ends before its own requests would arrive. Two long ones would crowd the cache.
  const bool is_short = panel_units_ * plan_.points() <= 256;
  lookahead_.clear();
  if (!is_short) add_later(panel);
  if (!next) return;
  if (next->opens) lookahead_.add(taps_of(p_.kernel, *next));
  lookahead_.add(next->of(p_.u));
  if (is_short) add_later(*next);
}

void Thread::begin_transform(Samples source, Steps steps, Point* points) {
  outer_pass<false, true>(plan_, points, steps, lookahead_,
                          [=](Place place, Floats) { return source.get(place); });
}

void Thread::end_inverse(Point* points, Samples target, Steps steps) {
  outer_pass<true, false>(plan_, points, steps, lookahead_,
                          [=](Place place, Floats x) { return target.set(place, x), x; });
}

const Point* Thread::filter_of(const Panel& panel, int64_t unit) {
  Point* filter = of_unit(filters_, panel, unit);
  if (!panel.opens) return filter;
  const Panel own = narrowed(panel, unit);
  Floats skip{};
  if (p_.skip)
    skip = plan_.lanes == Lanes::kTime ? splat(p_.skip[own.channel])
                                       : widen(p_.skip + own.channel, own.channels);
  begin_transform(View(work_, taps_of(p_.kernel, own), taps_buffer_).read()[0], {0, p_.used_taps()}, filter);
  analyse(plan_, filter, skip, 1.0f / plan_.size(), lookahead_);
  return filter;
}

}  // namespace ssm::fft
