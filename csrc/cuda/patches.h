// Moving tensors between global memory and registers, in any layout.
//
// A warp moves a patch of 16 rows (channels or states) by 16 steps. Each lane owns a strip: 8 consecutive
// steps of one row, in the order of the scan. Strips meet the threads that walk through time in tiles of
// shared memory.
#pragma once

#include "lanes.h"

namespace ssm {

constexpr int kPatchSide = 16;
constexpr int kStripSteps = 8;
constexpr int kGranuleBytes = 16;

template <int kSize>
struct Floats {
  float values[kSize];

  SSM_INLINE float& operator[](int i) { return values[i]; }
  SSM_INLINE float operator[](int i) const { return values[i]; }
  SSM_INLINE float4 quad(int q) const {
    return {values[4 * q], values[4 * q + 1], values[4 * q + 2], values[4 * q + 3]};
  }
  SSM_INLINE void set_quad(int q, float4 quad) {
    values[4 * q] = quad.x, values[4 * q + 1] = quad.y, values[4 * q + 2] = quad.z,
               values[4 * q + 3] = quad.w;
  }
};

using Strip = Floats<kStripSteps>;
using Row = Floats<kPatchSide>;

// The patches of a block's two warps, in float32.
struct Tile {
  // The padding keeps strips, rows and columns all free of bank conflicts.
  float4 quads[kPatchSide / 4][2 * kPatchSide + 2];

  SSM_INLINE void put_strip(const Strip& strip) {
    for (int q = 0; q < 2; ++q) quads[threadIdx.x % 2 * 2 + q][threadIdx.x / 2] = strip.quad(q);
  }
  SSM_INLINE Strip strip() const {
    Strip strip;
    for (int q = 0; q < 2; ++q) strip.set_quad(q, quads[threadIdx.x % 2 * 2 + q][threadIdx.x / 2]);
    return strip;
  }
  SSM_INLINE void put_row(int index, const Row& row) {
    for (int q = 0; q < 4; ++q) quads[q][index] = row.quad(q);
  }
  SSM_INLINE Row row(int index) const {
    Row row;
    for (int q = 0; q < 4; ++q) row.set_quad(q, quads[q][index]);
    return row;
  }
  SSM_INLINE Floats<4> quad(int index, int q) const {
    Floats<4> quad;
    quad.set_quad(0, quads[q][index]);
    return quad;
  }
  SSM_INLINE float at(int index, int step) const {
    return reinterpret_cast<const float*>(&quads[step / 4][index])[step % 4];
  }
};

// The rows of a tensor from the one at `offset`. Offsets and strides count elements.
struct Rows {
  char* data;
  int64_t offset, row_stride, time_stride;
};

// The 16 steps from 16 × `index`, of which the first `steps` exist.
struct Chunk {
  int index, steps;
};

// Bit i is set if step i of this lane's strip exists.
SSM_INLINE unsigned live_steps(Chunk chunk, bool reverse) {
  const unsigned in_chunk = reverse ? 0xffff0000u >> chunk.steps : ~(~0u << chunk.steps);
  return in_chunk >> (threadIdx.x % 2 * kStripSteps) & 0xff;
}

// A patch as it lies in global memory: 16 lines along the axis of stride 1, each with room to be misaligned.
template <class Element>
struct alignas(kGranuleBytes) RawPatch {
  char bytes[kPatchSide * (kPatchSide * sizeof(Element) + 2 * kGranuleBytes)];
};

// Fetches patches without waiting for them. One of the two strides must be 1. What lies outside the tensor
// reads as zero. With kAligned, time runs forward with stride 1, and strips are whole and on granules.
//
// Lines are copied as the aligned granules that hold them. Their pitch in shared memory is congruent to their
// stride modulo a granule, so that an element's place is linear in its row and step however they are aligned.
template <class Element, bool kAligned>
class PatchReader {
 public:
  SSM_INLINE PatchReader(Rows rows, RawPatch<Element>& buffer, bool reverse)
      : buffer_(buffer.bytes), along_time_(kAligned || rows.time_stride == 1) {
    const int line = lane_index() / 2, half = lane_index() % 2;
    const int64_t line_stride = (along_time_ ? rows.row_stride : rows.time_stride) * kSize;
    const uintptr_t origin = reinterpret_cast<uintptr_t>(rows.data) + rows.offset * kSize;
    const int pitch = kPatchSide * kSize + kGranuleBytes + misalignment(line_stride);
    const int start = misalignment(origin) + line * pitch;
    shift_ = misalignment(start);
    source_ = origin + line * line_stride - shift_ + half * kGranuleBytes;
    target_ = start - shift_ + half * kGranuleBytes;
    chunk_stride_ = (kAligned ? 1 : rows.time_stride) * (kPatchSide * kSize);
    patch_stride_ = rows.row_stride * (kPatchSide * kSize);

    const int time_pitch = along_time_ ? kSize : pitch, row_pitch = along_time_ ? pitch : kSize;
    const int first_time = reverse ? kPatchSide - 1 - half * kStripSteps : half * kStripSteps;
    strip_ = misalignment(origin) + line * row_pitch + first_time * time_pitch;
    strip_pitch_ = reverse ? -time_pitch : time_pitch;
  }

  // Starts on the 16 rows from 16 × `patch`, of which the first `rows` exist. The warp must have finished
  // `read`.
  SSM_INLINE void fetch(Chunk chunk, int rows, int patch = 0) const {
    const int line = lane_index() / 2, half = lane_index() % 2;
    const auto source =
        reinterpret_cast<const char*>(source_ + chunk.index * chunk_stride_ + patch * patch_stride_);
    const int lines = along_time_ ? rows : chunk.steps, elements = along_time_ ? chunk.steps : rows;
    const int bytes = line < lines ? shift_ + elements * kSize - half * kGranuleBytes : 0;
    for (int at = 0; at < kPatchSide * kSize; at += 2 * kGranuleBytes) {
      copy_granule(buffer_ + target_ + at, source + at, bytes_of_granule(bytes - at));
    }
    if (constexpr int at = kPatchSide * kSize; shift_ && !half) {
      copy_granule(buffer_ + target_ + at, source + at, max(bytes - at, 0));
    }
  }

  // The warp must have waited for its copies.
  SSM_INLINE Strip read() const {
    Strip strip;
    if constexpr (!kAligned) {
      for (int i = 0; i < kStripSteps; ++i) {
        strip[i] = widen(*reinterpret_cast<const Element*>(buffer_ + strip_ + i * strip_pitch_));
      }
    } else if constexpr (kSize == 4) {
      for (int q = 0; q < 2; ++q) strip.set_quad(q, reinterpret_cast<const float4*>(buffer_ + strip_)[q]);
    } else {
      const uint4 granule = *reinterpret_cast<const uint4*>(buffer_ + strip_);
      const uint32_t pairs[] = {granule.x, granule.y, granule.z, granule.w};
      for (int i = 0; i < 4; ++i) {
        strip[2 * i] = widen(Element{static_cast<uint16_t>(pairs[i])});
        strip[2 * i + 1] = widen_upper(Element{}, pairs[i]);
      }
    }
    return strip;
  }

 private:
  static constexpr int kSize = sizeof(Element);

  static SSM_INLINE int misalignment(uint64_t bytes) { return kAligned ? 0 : bytes % kGranuleBytes; }
  static SSM_INLINE int bytes_of_granule(int left) {
    return kAligned ? (left > 0 ? kGranuleBytes : 0) : min(max(left, 0), kGranuleBytes);
  }

  char* buffer_;
  bool along_time_;
  uintptr_t source_;
  int64_t chunk_stride_, patch_stride_;
  int shift_, target_, strip_, strip_pitch_;
};

// Stores patches with any strides. The first `rows` rows exist.
template <class Element, bool kAligned>
class PatchWriter {
 public:
  SSM_INLINE PatchWriter(Rows tensor, int rows, bool reverse)
      : transposes_(!kAligned && tensor.time_stride == 1), reverse_(reverse) {
    const int64_t time_stride = kAligned ? 1 : tensor.time_stride;
    const int lane = lane_index(), row = transposes_ ? lane / kPatchSide : lane / 2;
    const int step = transposes_ ? lane % kPatchSide : lane % 2 * kStripSteps;
    time_ = reverse ? kPatchSide - 1 - step : step;
    first_ = tensor.data + (tensor.offset + row * tensor.row_stride + time_ * time_stride) * kSize;
    stride_ = (transposes_ ? 2 * tensor.row_stride : reverse ? -time_stride : time_stride) * kSize;
    chunk_stride_ = time_stride * (kPatchSide * kSize);
    live_rows_ = transposes_ ? ~(~0u << (rows - row + 1) / 2) : row < rows ? 0xff : 0;
  }

  // The warp's part of `scratch` is overwritten.
  SSM_INLINE void write(Strip strip, Chunk chunk, Tile& scratch) const {
    char* const first = first_ + chunk.index * chunk_stride_;
    if constexpr (kAligned) {
      if (live_rows_ && time_ < chunk.steps) write_granules(strip, first);
    } else {
      unsigned live = live_steps(chunk, reverse_);
      // Strips of a time-last tensor would touch 16 sectors with each store. Lanes become steps, and touch 2.
      if (transposes_) {
        scratch.put_strip(strip);
        __syncwarp();
        const int row = warp_index() * kPatchSide + lane_index() / kPatchSide;
        for (int i = 0; i < kStripSteps; ++i) strip[i] = scratch.at(row + 2 * i, lane_index() % kPatchSide);
        live = time_ < chunk.steps ? 0xff : 0;
      }
      live &= live_rows_;
      for (int i = 0; i < kStripSteps; ++i) {
        if (live >> i & 1) *reinterpret_cast<Element*>(first + i * stride_) = narrow<Element>(strip[i]);
      }
    }
  }

 private:
  static constexpr int kSize = sizeof(Element);

  static SSM_INLINE void write_granules(const Strip& strip, char* address) {
    if constexpr (kSize == 4) {
      for (int q = 0; q < 2; ++q) reinterpret_cast<float4*>(address)[q] = strip.quad(q);
    } else {
      uint32_t pairs[4];
      for (int i = 0; i < 4; ++i) pairs[i] = narrow_pair(Element{}, strip[2 * i], strip[2 * i + 1]);
      *reinterpret_cast<uint4*>(address) = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
  }

  bool transposes_, reverse_;
  char* first_;
  int64_t stride_, chunk_stride_;
  int time_;
  unsigned live_rows_;
};

}  // namespace ssm
