// The two ends of a convolution on a workspace, where the first steps of a long transform have left it.
//
// A workspace is a contiguous (items, channels, radix, columns) of complex points. Each result replaces its
// source: y lies in `u`, and the gradient of u in `d_out`.
#pragma once

#include "fft_call.h"

namespace ssm::fft_conv {

class Points {
 public:
  SSM_INLINE Points(const Call& call, const Place& place) : call_(call), place_(place) {}

  SSM_INLINE Column load(int64_t workspace, int64_t item) const {
    const int64_t first = first_address(workspace, item);
    Column x;
#pragma unroll
    for (unsigned i = 0; i < kSlots; ++i) {
      const float2 point = load_point_or_zero(i < place_.used_slots, first + i * line_bytes());
      x[i] = {point.x, point.y};
    }
    return x;
  }

  SSM_INLINE void store(int64_t workspace, int64_t item, const Column& x) const {
    const int64_t first = first_address(workspace, item);
#pragma unroll
    for (unsigned i = 0; i < kSlots; ++i) {
      store_if(i < place_.used_slots, first + i * line_bytes(), float2{x[i].re, x[i].im});
    }
  }

  // What follows is the interface of `Samples`.
  struct Gate {};

  SSM_INLINE Column filter() const { return load(call_.filter.address, 0); }
  SSM_INLINE void put_d_filter(unsigned run, const Column& x) const { store(call_.d_filter.address, run, x); }
  SSM_INLINE Column input(Item item) const { return load(call_.u.address, item.batch); }
  SSM_INLINE Gate fetch_gate(Item) const { return {}; }
  SSM_INLINE void put_output(Item item, const Column& x, Gate) const {
    store(call_.u.address, item.batch, x);
  }
  SSM_INLINE Column d_y(Item item) const { return load(call_.d_out.address, item.batch); }
  SSM_INLINE Column d_y(Item item, const Column& x) const { return put_output(item, x, {}), d_y(item); }
  SSM_INLINE void put_d_input(Item item, const Column& x) const { store(call_.d_out.address, item.batch, x); }

  SSM_INLINE void prefetch(Item item, bool backward) const {
    const unsigned slot = threadIdx.x % kSlots;
    const auto ask = [&](int64_t workspace) {
      prefetch_if(workspace && slot < place_.used_slots,
                  first_address(workspace, item.batch) + slot * line_bytes());
    };
    ask(call_.u.address);
    if (backward) ask(call_.d_out.address);
  }

 private:
  SSM_INLINE int64_t line_bytes() const { return int64_t{place_.columns} * sizeof(float2); }

  SSM_INLINE int64_t first_address(int64_t workspace, int64_t item) const {
    const int64_t lines =
        (item * call_.channels + int64_t{place_.group} * call_.block_channels) * call_.radix;
    return workspace + lines * line_bytes() + place_.column * sizeof(float2);
  }

  const Call& call_;
  const Place& place_;
};

}  // namespace ssm::fft_conv
