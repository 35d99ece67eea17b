// The long convolution's arguments, as ssmkernels/ops/fft_conv/cuda.py packs them, and how a call is divided.
//
// A row is cut into windows, and an item is one window of one batch row. A window's `radix × columns` points
// form a matrix, point t in column t % columns. A block takes 256 columns, one for each thread, and a run of
// items. A thread has 16 slots, which hold its column for as many neighbouring channels as fit.
#pragma once

#include <cmath>

#include "lanes.h"
// After the lane type.
#include "../math/fft.h"

namespace ssm::fft_conv {

constexpr int kThreads = 256, kSlots = 16;

// (batch, channels, time), with a time stride of 1. The address is 0 for a tensor that is absent.
struct Strided {
  int64_t address;
  DType dtype;
  int64_t batch_stride, channel_stride;
};

// What a kernel may read or write. The filter's and the skip's gradients have a batch row for each run.
template <class Tensor>
struct Operands {
  Tensor u, gate, out, filter, skip, d_out, d_u, d_gate, d_filter, d_skip;
};

struct Sizes {
  int64_t channels, length, taps, radix, columns;
  // A window answers for `hop` samples, and starts `lead` samples before them.
  int64_t hop, lead;
  int64_t first_item, items, run_items;
};

struct Arguments {
  Queue queue;
  Sizes sizes;
  Operands<Strided> tensors;
};

// A tensor in bytes, with the way from a thread's first slot to each of the others.
struct Rows {
  int64_t address, batch_bytes, channel_bytes, slot_bytes[kSlots];
  int element_bytes;
  bool is_float16;

  Rows(const Strided& tensor, const Sizes& sizes) {
    address = tensor.address;
    element_bytes = ssm::element_bytes(tensor.dtype);
    is_float16 = tensor.dtype == DType::kFloat16;
    batch_bytes = tensor.batch_stride * element_bytes, channel_bytes = tensor.channel_stride * element_bytes;
    const int radix = sizes.radix;
    for (int slot = 0; slot < kSlots; ++slot) {
      slot_bytes[slot] = slot / radix * channel_bytes + slot % radix * sizes.columns * element_bytes;
    }
  }
};

// The tables are read from constant memory, so that the code which moves samples is the same for every radix.
struct Call : Sizes, Operands<Rows> {
  int64_t windows, blocks;
  unsigned block_channels, channel_groups, column_groups, first_slots = 0;
  float scale;                    // which normalises a transform and its inverse
  Complex<float> twists[kSlots];  // exp(iπ j / 2·radix) for the j-th point of a column

  explicit Call(const Arguments& arguments)
      : Sizes(arguments.sizes), Operands<Rows>(in_rows(arguments.tensors, arguments.sizes)) {
    windows = divide_up(length, hop);
    block_channels = kSlots / radix;
    column_groups = columns / kThreads;
    channel_groups = divide_up(channels, block_channels);
    blocks = divide_up(items, run_items) * divide_up(channels, block_channels) * column_groups;
    scale = 1.0 / (radix * columns);
    for (unsigned channel = 0; channel < block_channels; ++channel) first_slots |= 1u << channel * radix;
    for (int slot = 0; slot < kSlots; ++slot) {
      const double angle = M_PI_2 * (slot % radix) / radix;
      twists[slot] = {static_cast<float>(std::cos(angle)), static_cast<float>(std::sin(angle))};
    }
  }

  static Operands<Rows> in_rows(const Operands<Strided>& tensors, const Sizes& sizes) {
    const auto rows = [&](const Strided& tensor) { return Rows(tensor, sizes); };
    const auto& [u, gate, out, filter, skip, d_out, d_u, d_gate, d_filter, d_skip] = tensors;
    return {rows(u),     rows(gate), rows(out),    rows(filter),   rows(skip),
            rows(d_out), rows(d_u),  rows(d_gate), rows(d_filter), rows(d_skip)};
  }
};

struct Item {
  int64_t batch, start;  // of the samples that the window answers for
};

// What falls to this thread.
struct Place {
  int columns, column, used_slots, items;
  unsigned run;
  int64_t first_channel;
  Item first_item;

  // `columns` is the call's, and a constant where the kernel knows it.
  SSM_INLINE Place(const Call& call, int columns) : columns(columns) {
    const unsigned column_groups = columns / kThreads, group = blockIdx.x / column_groups;
    column = blockIdx.x % column_groups * kThreads + threadIdx.x;
    run = group / call.channel_groups;
    first_channel = int64_t{group % call.channel_groups} * call.block_channels;
    used_slots = min(call.channels - first_channel, int64_t{call.block_channels}) * call.radix;
    items = min(call.run_items, call.items - run * call.run_items);
    const int64_t index = call.first_item + run * call.run_items;
    first_item = {index, 0};
    if (call.windows > 1) first_item = {index / call.windows, index % call.windows * call.hop};
  }
};

SSM_INLINE Item following(const Call& call, Item item) {
  return item.start + call.hop < call.length ? Item{item.batch, item.start + call.hop}
                                             : Item{item.batch + 1, 0};
}

// A value for each slot.
template <class Value>
struct Slots {
  Value values[kSlots];

  SSM_INLINE Value& operator[](int slot) { return values[slot]; }
  SSM_INLINE const Value& operator[](int slot) const { return values[slot]; }
};

using Column = Slots<Complex<float>>;

}  // namespace ssm::fft_conv
