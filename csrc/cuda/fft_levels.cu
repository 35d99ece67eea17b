// The outer steps of a transform that is too long for a block.
//
// A split takes one step down the columns and leaves, in a workspace, `radix` convolutions that are `columns`
// long. They may be split again. A join is the inverse. A thread owns one column of one item.
#include "fft_columns.h"
#include "fft_points.h"
#include "fft_samples.h"

namespace ssm::fft_conv {

// What is split or joined: one of the caller's tensors, or the workspace itself. `Role` in cuda_long.py.
enum class Role : int64_t { kWorkspace, kInput, kFilter, kDOut, kOut, kDGate, kDInput, kDFilter };

struct LevelArguments : Arguments {
  Role role;
  int64_t workspace;
};

struct LevelCall : Call {
  Role role;
  int64_t workspace;
};

SSM_INLINE Twiddles twiddles_of(const LevelCall& call, const Place& place) {
  const float twist = call.role == Role::kWorkspace ? 0.0f : kRightAngle;
  return Twiddles::of(place.column, call.radix, call.radix * call.columns, twist);
}

static __global__ void __launch_bounds__(kThreads, 3) fft_split(const __grid_constant__ LevelCall call) {
  const Place place(call, call.width);
  const Samples samples(call, place);
  const Points points(call, place);
  Column x = call.role == Role::kInput    ? samples.input(place.first_item)
             : call.role == Role::kDOut   ? samples.d_y(place.first_item)
             : call.role == Role::kFilter ? samples.filter()
                                          : points.load(call.workspace, place.run);
  step<AllRadices, false, true>(x, call.radix, twiddles_of(call, place));
  points.store(call.workspace, place.run, x);
}

static __global__ void __launch_bounds__(kThreads, 3) fft_join(const __grid_constant__ LevelCall call) {
  const Place place(call, call.width);
  const Samples samples(call, place);
  const Points points(call, place);
  const Item item = place.first_item;
  Column x = points.load(call.workspace, place.run);
  step<AllRadices, true, true>(x, call.radix, twiddles_of(call, place));
  if (call.role == Role::kOut) return samples.put_output(item, x, samples.fetch_gate(item));
  if (call.role == Role::kDGate) return static_cast<void>(samples.d_y(item, x));
  if (call.role == Role::kDInput) return samples.put_d_input(item, x);
  if (call.role == Role::kDFilter) return samples.put_d_filter(place.run, x);
  points.store(call.workspace, place.run, x);
}

inline const char* start(void (*kernel)(LevelCall), const LevelArguments& arguments) {
  const LevelCall call{Call(arguments), arguments.role, arguments.workspace};
  return launch(arguments.queue, kernel, call.blocks, kThreads, 0, call);
}

SSM_EXPORT const char* fft_conv_split(const LevelArguments* arguments) {
  return start(fft_split, *arguments);
}

SSM_EXPORT const char* fft_conv_join(const LevelArguments* arguments) { return start(fft_join, *arguments); }

}  // namespace ssm::fft_conv
