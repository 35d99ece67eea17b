// The long convolution's arguments, as ssmkernels/ops/fft_conv/cuda_launch.py packs them, and their division.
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

  template <class Function>
  auto map(Function f) const -> Operands<decltype(f(u))> {
    return {f(u), f(gate), f(out), f(filter), f(skip), f(d_out), f(d_u), f(d_gate), f(d_filter), f(d_skip)};
  }
};

// `first_item + items` and `radix * columns` are below 2^31.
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

// How many blocks lie side by side across the columns.
struct Width {
  // Multiplying by the inverse divides exactly up to 17 times the largest width, 2^18.
  static constexpr int kShift = 44;
  unsigned groups = 1;
  uint64_t inverse = uint64_t{1} << kShift;
};

// What the kernels count has 32 bits, which saves them registers. Addresses have 64.
struct Counts {
  unsigned taps, radix, columns, size, hop, lead, windows, last_hop;
  unsigned first_item, items, run_items;
  unsigned block_channels, channel_groups, last_group_channels;
  int64_t channels, blocks;
  Width width;

  explicit Counts(const Arguments& arguments) {
    const Sizes& sizes = arguments.sizes;
    taps = sizes.taps, radix = sizes.radix, columns = sizes.columns, size = radix * columns;
    width.groups = columns / kThreads, width.inverse = divide_up(width.inverse, width.groups);
    hop = sizes.hop, lead = sizes.lead;
    windows = divide_up(sizes.length, hop), last_hop = (sizes.length - 1) % hop + 1;
    first_item = sizes.first_item, items = sizes.items, run_items = sizes.run_items;
    channels = sizes.channels;
    block_channels = kSlots / radix;
    // Channels that lie too far apart for `Rows::slot_elements` get a block each.
    arguments.tensors.map([&](const Strided& tensor) {
      if ((block_channels - 1) * tensor.channel_stride + size > UINT32_MAX) block_channels = 1;
      return 0;
    });
    channel_groups = divide_up(channels, block_channels);
    last_group_channels = (channels - 1) % block_channels + 1;
    blocks = divide_up(sizes.items, run_items) * divide_up(channels, block_channels) * width.groups;
  }
};

// A tensor as the kernels walk it.
struct Rows {
  int64_t address, batch_bytes, group_bytes;
  unsigned slot_elements[kSlots];  // from a thread's first slot to each of them
  unsigned element_bytes;
  // A bit for each slot, or none if the tensor is absent. Masked with it, no two tensors share predicates,
  // which ptxas would otherwise pack and unpack for want of registers to keep them in.
  unsigned slots;
  bool is_float16;

  Rows(const Strided& tensor, const Counts& counts) {
    address = tensor.address, slots = address ? (1u << kSlots) - 1 : 0;
    element_bytes = ssm::element_bytes(tensor.dtype);
    is_float16 = tensor.dtype == DType::kFloat16;
    batch_bytes = tensor.batch_stride * element_bytes;
    group_bytes = tensor.channel_stride * element_bytes * counts.block_channels;
    for (unsigned slot = 0; slot < kSlots; ++slot) {
      slot_elements[slot] =
          slot / counts.radix * tensor.channel_stride + slot % counts.radix * counts.columns;
    }
  }
};

// The tables are read from constant memory, so that the code which moves samples is the same for every radix.
struct Call : Counts, Operands<Rows> {
  unsigned first_slots = 0;       // a bit for the first slot of each channel
  float scale;                    // which normalises a transform and its inverse
  Complex<float> twists[kSlots];  // exp(iπ j / 2·radix) for the j-th point of a column

  explicit Call(const Arguments& arguments)
      : Counts(arguments),
        Operands<Rows>(arguments.tensors.map([&](const Strided& tensor) { return Rows(tensor, *this); })) {
    scale = 1.0 / size;
    for (unsigned channel = 0; channel < block_channels; ++channel) first_slots |= 1u << channel * radix;
    for (unsigned slot = 0; slot < kSlots; ++slot) {
      const double angle = M_PI_2 * (slot % radix) / radix;
      twists[slot] = {static_cast<float>(std::cos(angle)), static_cast<float>(std::sin(angle))};
    }
  }
};

struct Item {
  unsigned batch, window;
};

// What falls to this thread.
struct Place {
  Width width;
  unsigned columns, column, group, run, used_slots, items;
  Item first_item;

  // `width` is the call's, and a constant where the kernel knows it.
  SSM_INLINE Place(const Call& call, Width width) : width(width), columns(width.groups * kThreads) {
    const unsigned rest = blockIdx.x / width.groups;
    column = blockIdx.x % width.groups * kThreads + threadIdx.x;
    group = rest % call.channel_groups, run = rest / call.channel_groups;
    used_slots =
        (group + 1 < call.channel_groups ? call.block_channels : call.last_group_channels) * call.radix;
    items = min(call.run_items, call.items - run * call.run_items);
    const unsigned index = call.first_item + run * call.run_items;
    first_item = {index / call.windows, index % call.windows};
  }

  // How many points of the column lie before `time`.
  SSM_INLINE unsigned points_before(unsigned time) const {
    return (time + columns - 1 - column) / kThreads * width.inverse >> Width::kShift;
  }
};

SSM_INLINE Item following(const Call& call, Item item) {
  return item.window + 1 < call.windows ? Item{item.batch, item.window + 1} : Item{item.batch + 1, 0};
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
