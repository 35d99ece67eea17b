#include "fft_plan.h"

#include <cmath>
#include <tuple>

#include "runtime.h"

namespace ssm::fft {
namespace {

template <int... Radix, class Body>
void for_each_radix(std::integer_sequence<int, Radix...>, const Body& body) {
  (body(Radix), ...);
}

// Tries every product of a leaf and middle radices. Costs are for one point, in about the time of one
// doubling of the size.
class Search {
 public:
  Search(Lanes lanes, int64_t length, int64_t taps)
      : lanes_(lanes), length_(length), halo_(ceil_div(taps - 1, kLanes) * kLanes) {
    for_each_radix(LeafRadices{}, [&](int leaf) { visit(leaf_ = leaf, arithmetic(leaf)); });
  }

  Plan best;  // without its twiddles

 private:
  static constexpr double kOuterPass = 7, kMiddlePass = 1, kTwiddle = 1.4, kWindowOverhead = 150;
  static constexpr int64_t kPointsInCache = 1024;

  const Lanes lanes_;
  const int64_t length_, halo_;
  int leaf_ = 0;
  std::vector<int> radices_;  // never increasing
  double least_cost_ = INFINITY;

  static double arithmetic(int radix) {
    const int odd = radix / (radix & -radix);
    const bool spills = 2 * radix >= kVectorRegisters;
    return std::log2(radix) + 0.15 * std::log2(odd) + (spills ? 0.08 * radix * 16 / kVectorRegisters : 0);
  }

  void visit(int64_t inner_size, double cost) {
    consider(inner_size, cost);
    if (inner_size * outer_radix(lanes_) >= length_) return;
    for_each_radix(MiddleRadices{}, [&](int radix) {
      if (!radices_.empty() && radix > radices_.back()) return;
      radices_.push_back(radix);
      visit(inner_size * radix, cost + kMiddlePass + kTwiddle * (radix - 1) / radix + arithmetic(radix));
      radices_.pop_back();
    });
  }

  void consider(int64_t inner_size, double inner_cost) {
    Plan plan{lanes_, inner_size, leaf_, {}, {}, {}, 1, 0};
    if (plan.size() < length_) {
      // A halo must end between two vectors.
      if (plan.size() < 2 * halo_ || (lanes_ == Lanes::kTime && inner_size % kLanes)) return;
      plan.halo = halo_, plan.windows = ceil_div(length_ - halo_, plan.hop());
    }
    const double misses = 2 * std::log2(std::max(1.0, double(plan.points()) / kPointsInCache));
    const double window = plan.points() * (inner_cost + misses) + plan.padded_points() * kOuterPass;
    const double cost = (plan.windows + 0.25) * (window + kWindowOverhead);  // The filter counts too.
    if (cost >= least_cost_) return;
    for (const int radix : radices_) plan.levels.push_back({radix, inner_size, {}}), inner_size /= radix;
    best = std::move(plan), least_cost_ = cost;
  }
};

// Calls put(k, e^(-2πi · turns · (k + first))) for each k below `count`.
template <class Put>
void for_each_power(double turns, double first, int count, const Put& put) {
  const auto root = [&](double k) {
    const double angle = -6.283185307179586 * turns * k;
    return Complex<double>{std::cos(angle), std::sin(angle)};
  };
  const Complex<double> ratio = root(1);
  Complex<double> power = root(first);
  for (int k = 0; k < count; ++k, power = power * ratio)
    put(k, Complex<float>{float(power.re), float(power.im)});
}

void add_twiddles(Plan& plan) {
  const int radix = outer_radix(plan.lanes);
  if (plan.lanes == Lanes::kTime) plan.time_twiddles.resize(plan.padded_points());
  for (int64_t j = 0; j < plan.inner_size; ++j) {
    // The quarter is the factor e^(iπj/2M).
    for_each_power(double(j) / plan.size(), -0.25, radix, [&](int k, Complex<float> twiddle) {
      if (plan.lanes == Lanes::kChannels) return plan.channel_twiddles.push_back(twiddle);
      Point& point = plan.time_twiddles[j / kLanes * kLanes + k];
      point.re[j % kLanes] = twiddle.re, point.im[j % kLanes] = twiddle.im;
    });
  }
  for (Plan::Level& level : plan.levels) {
    for (int64_t j = 0; j < level.span / level.radix; ++j)
      for_each_power(double(j) / level.span, 1, level.radix - 1,
                     [&](int, Complex<float> twiddle) { level.twiddles.push_back(twiddle); });
  }
}

}  // namespace

std::shared_ptr<const Plan> plan_for(Lanes lanes, int64_t length, int64_t taps) {
  // A plan holds under 16 bytes for each sample of its size.
  constexpr int64_t kMostPlans = 32, kMostSamples = 1 << 21;
  using Entry = std::pair<std::tuple<Lanes, int64_t, int64_t>, std::shared_ptr<const Plan>>;
  thread_local std::vector<Entry> recent;  // the latest first
  const std::tuple key{lanes, length, taps};
  const auto found = std::find_if(recent.begin(), recent.end(), [&](auto& one) { return one.first == key; });
  if (found != recent.end()) {
    std::rotate(recent.begin(), found, found + 1);
    return recent.front().second;
  }
  const auto plan = std::make_shared<Plan>(Search(lanes, length, taps).best);
  add_twiddles(*plan);
  recent.emplace(recent.begin(), key, plan);
  int64_t kept = 0, samples = 0;
  for (const Entry& one : recent) kept += (samples += one.second->size()) <= kMostSamples;
  recent.resize(std::min(kept, kMostPlans));
  return plan;
}

}  // namespace ssm::fft
