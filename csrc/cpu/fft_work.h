// The arguments of the long convolution, and how its rows are shared among threads.
#pragma once

#include "fft_plan.h"
#include "strided.h"

namespace ssm::fft {

// As ssmkernels/ops/fft_conv/native.py packs it. Every size is at least 1.
struct Problem {
  int64_t threads, batch, channels, length, filters, taps;
  Strided<3> u, kernel, gate;  // The kernel is (filters, channels, taps).
  const float* skip;
  const int64_t* filter_of_row;

  int64_t elements() const { return batch * channels * length; }
  int64_t used_taps() const { return std::min(taps, length); }

  int64_t filter_of(int64_t row) const {
    return filter_of_row ? std::clamp<int64_t>(filter_of_row[row], 0, filters - 1) : 0;
  }
};

// A few neighbouring channels of one row, in one window.
struct Panel {
  int64_t row, filter, channel, channels, start, length;
  int64_t first_owned;  // The steps before it are the halo.
  bool opens, closes;   // whether it is its thread's first, and last, with these taps

  Matrix of(const Strided<3>& tensor) const {
    return tensor.data ? tensor.rectangle(channels, length, row, channel, start) : Matrix{};
  }
};

// Panels are ordered by channel, filter, row and falling window, and each thread takes a stretch of whole
// rows. A thread thus transforms each filter once, and only its first can be another's too.
class Work {
 public:
  // `others` are the tensors like u, beside the problem's own.
  Work(const Problem& p, std::initializer_list<const Strided<3>*> others);

  const Problem& problem;
  const std::shared_ptr<const Plan> plan;
  int64_t panel_channels, threads;

  int64_t unit_channels() const { return plan->lanes == Lanes::kTime ? 1 : kLanes; }
  int64_t units_in(int64_t channels) const { return ceil_div(channels, unit_channels()); }

  Panel first_panel(int64_t thread) const {
    const int64_t item = first_item(thread);
    return panel(item / problem.batch, item % problem.batch, plan->windows - 1);
  }

  // Whether the thread before has some rows of this one's first filter and channels.
  bool continues(int64_t thread) const {
    const int64_t position = first_item(thread) % problem.batch;
    return position > 0 && rows_[position].first == rows_[position - 1].first;
  }

  // Calls body(panel, next) for each of a thread's panels. `next` is null at the end.
  template <class Body>
  void for_each_panel(int64_t thread, const Body& body) const {
    int64_t left = (first_item(thread + 1) - first_item(thread)) * plan->windows;
    int64_t group = first_item(thread) / problem.batch, position = first_item(thread) % problem.batch;
    int64_t window = plan->windows - 1;
    Panel next = first_panel(thread);
    while (left-- > 0) {
      Panel current = next;
      if (--window < 0) window = plan->windows - 1, ++position;
      if (position == problem.batch) position = 0, ++group;
      next = panel(group, position, window);
      current.closes |= !left, next.opens = current.closes;
      body(current, left ? &next : nullptr);
    }
  }

  bool uses(int64_t filter) const {
    const auto found = std::lower_bound(rows_.begin(), rows_.end(), std::pair{filter, int64_t{0}});
    return found != rows_.end() && found->first == filter;
  }

  // Readies the pages of a dense output, if it is present.
  void map_pages(const Strided<3>& output, int64_t elements) const;

 private:
  std::vector<std::pair<int64_t, int64_t>> rows_;  // each filter and row, in order

  int64_t items() const { return ceil_div(problem.channels, panel_channels) * problem.batch; }
  int64_t first_item(int64_t thread) const { return items() * thread / threads; }

  Panel panel(int64_t group, int64_t position, int64_t window) const {
    const int64_t channel = group * panel_channels, start = window * plan->hop();
    const auto [filter, row] = rows_[position];
    const bool closes = !window && (position + 1 == problem.batch || rows_[position + 1].first != filter);
    return {row,
            filter,
            channel,
            std::min(panel_channels, problem.channels - channel),
            start,
            std::min(plan->size(), problem.length - start),
            window ? plan->halo : 0,
            true,
            closes};
  }
};

}  // namespace ssm::fft
