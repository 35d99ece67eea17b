#include "fft_work.h"

namespace ssm::fft {
namespace {

bool is_channel_last(const Strided<3>& tensor) {
  return tensor.data && tensor.strides[1] < tensor.strides[2];
}

// By the vectors that each choice fills. Turning channel-last samples into rows is dear, so they keep their
// channels in the lanes until the spectra outgrow the last cache; time-last ones only while they fit L2.
Lanes choose_lanes(const Problem& p) {
  const bool channel_last = is_channel_last(p.u);
  const int64_t likely_size = std::min(p.length, 4 * p.used_taps());
  if (likely_size > (channel_last ? 16384 : 2048)) return Lanes::kTime;
  const double by_channels = ceil_div(p.channels, kLanes) * std::max<int64_t>(p.length, kLanes);
  const double by_time = p.channels * ceil_div(p.length, kLanes * kLanes) * kLanes;
  return by_channels * (channel_last ? 0.7 : 1.08) < by_time ? Lanes::kChannels : Lanes::kTime;
}

// Whole cache lines. The more often 2 divides a stride, the fewer of the last cache's slices one line of each
// step reaches: at 512 channels, eight lines together were 1.6 times as fast as one.
int64_t channels_to_read_together(const Strided<3>& tensor, const Problem& p, const Plan& plan) {
  const int64_t line = 64 / element_bytes(tensor.dtype), stride = tensor.strides[2];
  if (p.elements() < 1 << 20) return line;  // It is probably in a nearer cache.
  int64_t channels = std::clamp<int64_t>((stride & -stride) / 2, line, 128);
  while (channels > line && channels * plan.size() > 1 << 17) channels /= 2;  // Each has its spectra.
  return channels;
}

}  // namespace

Work::Work(const Problem& p, std::initializer_list<const Strided<3>*> others)
    : problem(p), plan(plan_for(choose_lanes(p), p.length, p.used_taps())), rows_(p.batch) {
  for (int64_t row = 0; row < p.batch; ++row) rows_[row] = {p.filter_of(row), row};
  if (p.filter_of_row) std::sort(rows_.begin(), rows_.end());

  // A panel is long enough to repay its bookkeeping.
  constexpr int64_t kPanelPoints = 128;
  panel_channels = ceil_div(kPanelPoints, plan->padded_points()) * unit_channels();
  const auto take_lines = [&](const Strided<3>* tensor) {
    if (!is_channel_last(*tensor)) return;
    const int64_t channels = channels_to_read_together(*tensor, p, *plan);
    panel_channels = ceil_div(panel_channels, channels) * channels;
  };
  take_lines(&p.u), take_lines(&p.gate);
  for (const Strided<3>* tensor : others) take_lines(tensor);

  threads = useful_threads(p.threads, p.elements());
  const int64_t shared_units = ceil_div(units_in(p.channels), ceil_div(threads, p.batch));
  panel_channels = std::min(panel_channels, shared_units * unit_channels());
  threads = std::min(threads, items());
}

void Work::map_pages(const Strided<3>& output, int64_t elements) const {
  constexpr int64_t kPage = 4096;
  const int64_t bytes = output.data ? elements * element_bytes(output.dtype) : 0;
  prefer_huge_pages(output.data, bytes);
  // Threads share every page of a channel-last tensor. Faulting on one together, each would clear a copy.
  if (is_channel_last(output) && threads > 1 && bytes >= 1 << 20)
    parallel_for(threads, bytes / kPage, [&](int64_t page) { output.data[page * kPage] = 0; });
}

}  // namespace ssm::fft
