// The selective scan's arguments, as ssmkernels/ops/selective_scan/cuda.py packs them, and how a call is
// divided.
//
// A block of two warps owns 32 channels of one group and batch row, and a span of time, which is the whole
// sequence unless that leaves the card underfilled. It walks the span in chunks of 16 steps, and each chunk
// in rounds of 16 states.
#pragma once

#include <initializer_list>

#include "patches.h"

namespace ssm::selective {

constexpr int kChunkSteps = kPatchSide;
constexpr int kWarps = 2, kThreads = kWarps * kLanes;
constexpr int kRoundStates = kPatchSide, kWarpStates = kRoundStates / kWarps;

// (batch, channels, length)
struct Tokens {
  char* data;
  int64_t batch_stride, channel_stride, time_stride;
};

// (batch, groups, state, length)
struct Coefficients {
  char* data;
  int64_t batch_stride, group_stride, state_stride, time_stride;
};

// No size is 0.
struct Sizes {
  int64_t batch, channels, length, state, groups;
  DType dtype;           // of every tensor with strides
  int64_t most_spans;    // into which time may be split
  int64_t shared_state;  // the largest state that is carried between chunks in shared memory
};

struct Scan {
  Sizes sizes;
  Tokens u, delta, z;
  Coefficients B, C;
  const float *A, *D, *delta_bias, *initial_state;
  const int64_t* seq_idx;
  float* checkpoints;  // (batch, chunks - 1, tiles, state, channels of the tile)
  float* workspace;
  int64_t softplus, reverse;
};

// What a pass takes, for Python to allocate and for bench/ to report.
struct Needs {
  int64_t workspace_floats, blocks, spans, shared_bytes, summary_shared_bytes;
};

struct Plan {
  int64_t group_channels, blocks;
  int group_tiles, chunks, last_chunk_steps, spans, span_chunks, rounds;
  // Cells are what a block keeps of each state between chunks. Its summary is what its span does to a state.
  int64_t cell_floats, summary_floats;
  bool cells_are_shared;
  // Places in the workspace, which starts with the summaries.
  int64_t cells_at, end;

  Plan(const Sizes& sizes, int floats_per_cell) {
    group_channels = sizes.channels / sizes.groups;
    group_tiles = divide_up(group_channels, kLanes);
    chunks = divide_up(sizes.length, kChunkSteps);
    last_chunk_steps = (sizes.length - 1) % kChunkSteps + 1;
    span_chunks = divide_up(chunks, sizes.most_spans);
    spans = divide_up(chunks, span_chunks);
    rounds = divide_up(sizes.state, kRoundStates);
    blocks = sizes.batch * spans * sizes.groups * group_tiles;
    cell_floats = int64_t{rounds} * kRoundStates * kLanes * floats_per_cell;
    summary_floats = (int64_t{rounds} * kRoundStates + 2) * kLanes;
    cells_are_shared = sizes.state <= sizes.shared_state;
    cells_at = spans > 1 ? blocks * summary_floats : 0;
    end = cells_at + (cells_are_shared ? 0 : blocks * cell_floats);
  }

  int shared_bytes(int fixed) const { return fixed + (cells_are_shared ? cell_floats * sizeof(float) : 0); }
};

// Each main kernel is compiled for each `Layout`, in its order, and once more, for any layout, with seq_idx.
enum class Form { kAligned, kTimeLast, kChannelLast, kAny, kPacked };

template <Form kForm>
constexpr Layout kLayoutOf = kForm == Form::kPacked ? Layout::kAny : static_cast<Layout>(kForm);

// What all of a call's tensors have in common.
struct Traits {
  DType dtype;
  bool time_last = true, channel_last = true;
  bool aligned = true;  // whether every line along the axis of stride 1 starts on a granule

  void include(const char* data, int64_t outer_strides, int64_t row_stride, int64_t time_stride) {
    if (!data) return;
    time_last &= time_stride == 1;
    channel_last &= time_stride != 1 && row_stride == 1;
    const int64_t strides = outer_strides | (time_stride == 1 ? row_stride : time_stride);
    aligned &= (reinterpret_cast<uintptr_t>(data) | strides * element_bytes(dtype)) % kGranuleBytes == 0;
  }
  void include(const Tokens& x) { include(x.data, x.batch_stride, x.channel_stride, x.time_stride); }
  void include(const Coefficients& x) {
    include(x.data, x.batch_stride | x.group_stride, x.state_stride, x.time_stride);
  }
};

// The fastest form that serves the scan's tensors and the pass's `others`.
template <class... Others>
Form choose_form(const Scan& scan, const Others&... others) {
  if (scan.seq_idx) return Form::kPacked;
  if (scan.reverse) return Form::kAny;
  const Sizes& sizes = scan.sizes;
  Traits traits{sizes.dtype};
  for (const Tokens& x : {scan.u, scan.delta, scan.z, others...}) traits.include(x);
  for (const Coefficients& x : {scan.B, scan.C}) traits.include(x);
  if (traits.time_last)
    return traits.aligned && sizes.length % kStripSteps == 0 ? Form::kAligned : Form::kTimeLast;
  const int64_t row_counts = sizes.channels / sizes.groups | sizes.state;
  const bool whole_granules = traits.aligned && row_counts * element_bytes(sizes.dtype) % kGranuleBytes == 0;
  return traits.channel_last && whole_granules ? Form::kChannelLast : Form::kAny;
}

}  // namespace ssm::selective
