// One call of the short convolution, and its division into tiles and between threads.
#pragma once

#include <memory>

#include "matrix.h"
#include "runtime.h"

namespace ssm::convolution {

// (batch, channels, time), or absent if `data` is null. Strides count elements.
struct Sequences {
  char* data;
  DType dtype;
  int64_t batch_stride, channel_stride, time_stride;

  char* at(int64_t sequence, int64_t channel, int64_t time) const {
    return data +
           (sequence * batch_stride + channel * channel_stride + time * time_stride) * element_bytes(dtype);
  }
};

// A contiguous weight and an optional bias, or their gradients.
struct Filter {
  char* weight;
  DType weight_dtype;
  char* bias;
  DType bias_dtype;
};

// The layout of the fields that native.py packs.
struct Problem {
  int64_t threads, batch, channels, length, width, silu;
  Sequences x, initial_states;
  Filter filter;
  const int64_t* seq_idx;

  int64_t history() const { return width - 1; }
  int64_t elements() const { return batch * channels * length; }

  // A filter as kernels hold it: a row of float32 for each tap, and then one for the bias.
  int64_t filter_row_vectors() const { return ceil_div(channels, kLanes); }
  int64_t filter_vectors() const { return (width + 1) * filter_row_vectors(); }
  Matrix taps_of(const Filter& f) const { return {f.weight, f.weight_dtype, width, channels, 1, width}; }
  Matrix bias_of(const Filter& f) const { return {f.bias, f.bias_dtype, 1, channels, 0, 1}; }
};

using Memory = std::unique_ptr<Floats[]>;

inline Memory allocate(int64_t vectors) { return Memory(new Floats[vectors]); }

inline Memory read_filter(const Problem& p) {
  Memory rows = allocate(p.filter_vectors());
  Floats* bias = &rows[p.width * p.filter_row_vectors()];
  p.taps_of(p.filter).read(rows.get(), p.filter_row_vectors());
  if (p.filter.bias)
    p.bias_of(p.filter).read(bias, 0);
  else
    std::fill_n(bias, p.filter_row_vectors(), Floats{});
  return rows;
}

// The outputs that one tile gives.
struct Box {
  int64_t first_sequence, sequences, first_channel, channels, start, end;
};

// Channels are cut into blocks, and batch × time into chunks: a stretch of one sequence, or several short
// ones. A span is a run of chunks whose gradients of the filter are summed apart. Nothing here depends on the
// number of threads, and so no result does.
struct Tiling {
  static constexpr int64_t kRowsOfChannels = 48, kChannelsInRow = 64;
  static constexpr int64_t kStepsInRow = 1024, kTileFloats = 4096;
  static constexpr int64_t kChunksInSpan = 16, kMostSpans = 64;

  const Problem& p;
  bool time_in_lanes;                  // Otherwise a lane is a channel.
  int64_t sequences, channels, steps;  // of a full tile
  int64_t margin;                      // Steps that a buffer holds before and after those.
  int64_t blocks, chunks_in_sequence, chunks, spans;

  explicit Tiling(const Problem& problem) : p(problem) {
    time_in_lanes = p.x.time_stride == 1 && p.x.channel_stride != 1 && p.length >= kLanes;
    time_in_lanes |= p.channels < kLanes / 2 && p.length >= kLanes;
    const int64_t grain = time_in_lanes ? kLanes : 1;
    margin = ceil_div(p.history(), grain) * grain;
    const int64_t most_steps = std::max(time_in_lanes ? kStepsInRow : kRowsOfChannels, 4 * margin);
    chunks_in_sequence = std::max<int64_t>(1, ceil_div(p.length, most_steps));
    steps = std::max<int64_t>(1, ceil_div(p.length, chunks_in_sequence * grain)) * grain;
    chunks_in_sequence = std::max<int64_t>(1, ceil_div(p.length, steps));
    if (time_in_lanes) {
      sequences = 1;
      channels = std::max<int64_t>(1, std::min(p.channels, kTileFloats / steps));
    } else {
      sequences = std::max<int64_t>(1, std::min(p.batch, most_steps / (steps + margin)));
      channels = kChannelsInRow;
    }
    blocks = ceil_div(p.channels, channels);
    chunks = ceil_div(p.batch, sequences) * chunks_in_sequence;
    spans = std::min(ceil_div(chunks, kChunksInSpan), kMostSpans);
  }

  int64_t threads() const {
    return std::clamp<int64_t>(spans * blocks, 1, useful_threads(p.threads, p.elements() / 8));
  }

  Box box(int64_t chunk, int64_t block) const {
    const int64_t sequence = chunk / chunks_in_sequence * sequences, channel = block * channels;
    const int64_t start = chunk % chunks_in_sequence * steps;
    return {sequence, std::min(sequences, p.batch - sequence),
            channel,  std::min(channels, p.channels - channel),
            start,    std::min(start + steps, p.length)};
  }

  // Calls body(span, opens_span, box, next_box) for each tile of a thread, in about the order of memory. A
  // tile opens its span if it is the first there with its channels.
  template <class Body>
  void for_each_tile(int64_t thread, const Body& body) const {
    const int64_t first = spans * blocks * thread / threads(),
                  last = spans * blocks * (thread + 1) / threads();
    const bool time_inside = time_in_lanes && chunks_in_sequence > 1;
    for (int64_t unit = first; unit < last;) {
      const int64_t span = unit / blocks, first_block = unit % blocks, first_chunk = chunks * span / spans;
      const int64_t own_blocks = std::min(blocks - first_block, last - unit);
      const int64_t own_chunks = chunks * (span + 1) / spans - first_chunk, tiles = own_blocks * own_chunks;
      int64_t chunk = 0, block = 0;
      Box next = box(first_chunk, first_block);
      for (int64_t tile = 1; tile <= tiles; ++tile) {
        const Box current = next;
        const bool opens_span = chunk == 0;
        if (tile < tiles) {
          chunk = time_inside ? tile % own_chunks : tile / own_blocks;
          block = time_inside ? tile / own_chunks : tile % own_blocks;
          next = box(first_chunk + chunk, first_block + block);
        }
        body(span, opens_span, current, next);
      }
      unit += own_blocks;
    }
  }
};

}  // namespace ssm::convolution
