#include "fft_work.h"

namespace ssm::fft {
namespace {

bool is_channel_last(const Strided<3>& tensor) {
  return tensor.data && tensor.strides[1] < tensor.strides[2];
}

// By the vectors that each choice fills, and what one of them costs.
Lanes choose_lanes(const Problem& p) {
  constexpr int64_t kLongestInCache = 3072 * 16 / kLanes;
  if (std::min(p.length, 4 * p.used_taps()) > kLongestInCache) return Lanes::kTime;
  const bool channel_last = is_channel_last(p.u);
  const double by_channels = ceil_div(p.channels, kLanes) * std::max<int64_t>(p.length, kLanes);
  const double by_time = p.channels * ceil_div(p.length, kLanes * kLanes) * kLanes;
  return by_channels * (channel_last ? 0.7 : 1.2) < by_time ? Lanes::kChannels : Lanes::kTime;
}

}  // namespace

Work::Work(const Problem& p, std::initializer_list<const Strided<3>*> others)
    : problem(p), plan(plan_for(choose_lanes(p), p.length, p.used_taps())), rows_(p.batch) {
  for (int64_t row = 0; row < p.batch; ++row) rows_[row] = {p.filter_of(row), row};
  if (p.filter_of_row) std::sort(rows_.begin(), rows_.end());

  // A panel is long enough to repay its bookkeeping, and takes whole cache lines of channel-last tensors.
  constexpr int64_t kPanelVectors = 128;
  panel_channels = ceil_div(kPanelVectors, plan->padded_points()) * unit_channels();
  const auto take_lines = [&](const Strided<3>* tensor) {
    const int64_t line = 64 / element_bytes(tensor->dtype);
    if (is_channel_last(*tensor)) panel_channels = ceil_div(panel_channels, line) * line;
  };
  take_lines(&p.u), take_lines(&p.gate);
  for (const Strided<3>* tensor : others) take_lines(tensor);

  threads = useful_threads(p.threads, p.elements());
  const int64_t shared_units = ceil_div(units_in(p.channels), ceil_div(threads, p.batch));
  panel_channels = std::min(panel_channels, shared_units * unit_channels());
  threads = std::min(threads, items());
}

}  // namespace ssm::fft
