// Moving a warp's patches between global memory, in any layout, and its lanes' strips.
#pragma once

#include "tiles.h"

namespace ssm {

constexpr int kGranuleBytes = 16;  // what one asynchronous copy moves

// What a kernel may assume of all its tensors, which saves registers and instructions. Time runs forward in
// all but the last.
enum class Layout {
  kAligned,      // as the next, and strips are whole and start on granules
  kTimeLast,     // time has a stride of 1
  kChannelLast,  // rows have a stride of 1, and fill whole granules
  kAny,
};

// The rows of a tensor from the one at `offset`. Offsets and strides count elements.
struct Rows {
  char* data;
  int64_t offset, row_stride, time_stride;
  int last_rows, last_steps;  // how many exist in the last patch along each axis
  bool reverse;
};

// The 16 steps from 16 × `index`.
struct Chunk {
  unsigned index;
  bool is_last;
};

// Bit i is set if step i of this lane's strip exists, in a chunk of `steps`.
SSM_INLINE int live_steps(int steps, bool reverse) {
  const unsigned in_chunk = reverse ? 0xffff0000u >> steps : ~(~0u << steps);
  return in_chunk >> (threadIdx.x % 2 * kStripSteps) & 0xff;
}

// A patch as it lies in global memory: 16 lines along the axis of stride 1, each with room to be misaligned.
template <class Element>
struct alignas(kGranuleBytes) RawPatch {
  char bytes[kPatchSide * (kPatchSide * sizeof(Element) + 2 * kGranuleBytes)];
  // What each lane copies, which waits here because the walk needs the registers: its first granule in the
  // first patch, and the bytes from there to the line's end in a whole or last patch and a whole or last
  // chunk.
  int64_t sources[kLanes];
  uint8_t extents[kLanes][2][2];
};

// Fetches patches without waiting for them. One of the two strides must be 1. What lies outside the tensor
// reads as zero.
//
// Lines are copied as the aligned granules that hold them. Their pitch in shared memory is congruent to their
// stride modulo a granule, so that the elements of a strip are evenly spaced however they are aligned.
template <class Element, Layout kLayout>
class PatchReader {
 public:
  SSM_INLINE PatchReader(const Rows& rows, RawPatch<Element>& buffer) : buffer_(buffer) {
    const bool along_time = kTimeLast || (kAny && rows.time_stride == 1);
    const int line = lane_index() / 2, half = lane_index() % 2;
    const int64_t line_stride = (along_time ? rows.row_stride : rows.time_stride) * kSize;
    const int64_t origin = address_of(rows.data) + rows.offset * kSize;
    const int pitch = kPitch + misalignment(line_stride);
    // A row's two strips would lie in one bank if they were 8 aligned lines apart.
    const int gap = along_time || misalignment(line_stride) ? 0 : kLineBytes;
    const int start = misalignment(origin) + line * pitch + line / kStripSteps * gap;
    const int shift = misalignment(start);
    buffer.sources[lane_index()] = origin + line * line_stride - shift + half * kGranuleBytes;
    target_ = start - shift + half * kGranuleBytes;
    overhangs_ = shift && !half;
    chunk_stride_ = (kTimeLast ? 1 : rows.time_stride) * kLineBytes;
    patch_stride_ = (kTimeLast || kAny ? rows.row_stride : 1) * kLineBytes;
    for (int last_patch = 0; last_patch < 2; ++last_patch) {
      for (int last_chunk = 0; last_chunk < 2; ++last_chunk) {
        const int height = last_patch ? rows.last_rows : kPatchSide;
        const int steps = last_chunk ? rows.last_steps : kPatchSide;
        const int lines = along_time ? height : steps, elements = along_time ? steps : height;
        buffer.extents[lane_index()][last_patch][last_chunk] =
            line < lines && elements ? max(shift + elements * kSize - half * kGranuleBytes, 0) : 0;
      }
    }

    const int time_pitch = along_time ? kSize : pitch, row_pitch = along_time ? pitch : kSize;
    const int first_time = rows.reverse ? kPatchSide - 1 - half * kStripSteps : half * kStripSteps;
    strip_ =
        misalignment(origin) + line * row_pitch + first_time * time_pitch + first_time / kStripSteps * gap;
    strip_pitch_ = rows.reverse ? -time_pitch : time_pitch;
    if (kAny) strip_ = pinned(strip_), target_ = pinned(target_);
  }

  // A lane's share of a patch.
  struct Copy {
    char* target;
    int64_t source;
    int bytes;
    bool overhangs;

    // The whole warp must have finished `read`.
    SSM_INLINE void start() const {
      for (int at = 0; at < kLineBytes; at += 2 * kGranuleBytes) {
        copy_granule(target + at, source + at, bytes_of_granule(bytes - at));
      }
      if (!kWholeGranules)
        copy_granule(target + kLineBytes, source + kLineBytes, max(bytes - kLineBytes, 0), overhangs);
    }
  };

  // Of the 16 rows from 16 × `patch`.
  SSM_INLINE Copy copy_of(Chunk chunk, unsigned patch = 0, bool is_last_patch = true) const {
    const int64_t source =
        buffer_.sources[lane_index()] + chunk.index * chunk_stride_ + patch * patch_stride_;
    return {buffer_.bytes + target_, source, buffer_.extents[lane_index()][is_last_patch][chunk.is_last],
            overhangs_};
  }

  // The warp must have waited for its copies.
  SSM_INLINE Strip read() const {
    Strip strip;
    if constexpr (kLayout != Layout::kAligned) {
      const int pitch = kAny ? pinned(strip_pitch_) : kTimeLast ? kSize : kPitch;
      for (int i = 0; i < kStripSteps; ++i) {
        strip[i] = widen(*reinterpret_cast<const Element*>(buffer_.bytes + strip_ + i * pitch));
      }
    } else if constexpr (kSize == 4) {
      for (int q = 0; q < 2; ++q) {
        strip.set_quad(q, reinterpret_cast<const float4*>(buffer_.bytes + strip_)[q]);
      }
    } else {
      const uint4 granule = *reinterpret_cast<const uint4*>(buffer_.bytes + strip_);
      const uint32_t pairs[] = {granule.x, granule.y, granule.z, granule.w};
      for (int i = 0; i < 4; ++i) {
        strip[2 * i] = widen(Element{static_cast<uint16_t>(pairs[i])});
        strip[2 * i + 1] = widen_upper(Element{}, pairs[i]);
      }
    }
    return strip;
  }

 private:
  static constexpr int kSize = sizeof(Element), kLineBytes = kPatchSide * kSize;
  static constexpr bool kAny = kLayout == Layout::kAny;
  static constexpr bool kTimeLast = kLayout == Layout::kAligned || kLayout == Layout::kTimeLast;
  static constexpr bool kWholeGranules = kLayout == Layout::kAligned || kLayout == Layout::kChannelLast;
  // Aligned strips of 16 bytes are read without bank conflicts only if nothing lies between them.
  static constexpr int kPitch = kLineBytes + (kWholeGranules && kSize == 2 ? 0 : kGranuleBytes);

  static SSM_INLINE int misalignment(uint64_t bytes) { return kWholeGranules ? 0 : bytes % kGranuleBytes; }
  static SSM_INLINE int bytes_of_granule(int left) {
    return kWholeGranules ? (left > 0 ? kGranuleBytes : 0) : min(max(left, 0), kGranuleBytes);
  }

  RawPatch<Element>& buffer_;
  int64_t chunk_stride_, patch_stride_;
  int target_;      // of the lane's first granule; it copies every other granule of one line
  bool overhangs_;  // whether it has one more granule, because the line is misaligned
  int strip_, strip_pitch_;
};

// Starts the copies after all are known, so that their look-ups in shared memory overlap.
template <class... Copies>
SSM_INLINE void start_together(const Copies&... copies) {
  (copies.start(), ...);
}

// Stores the last patch of rows, with any strides.
template <class Element, Layout kLayout>
class PatchWriter {
 public:
  SSM_INLINE explicit PatchWriter(const Rows& rows)
      : transposes_(kLayout == Layout::kTimeLast || (kLayout == Layout::kAny && rows.time_stride == 1)) {
    const int64_t time_stride = kAligned || kLayout == Layout::kTimeLast ? 1 : rows.time_stride;
    const int lane = lane_index(), row = transposes_ ? lane / kPatchSide : lane / 2;
    const int step = transposes_ ? lane % kPatchSide : lane % 2 * kStripSteps;
    const int time = rows.reverse ? kPatchSide - 1 - step : step;
    first_ =
        pinned(address_of(rows.data) + (rows.offset + row * rows.row_stride + time * time_stride) * kSize);
    stride_ = (transposes_ ? 2 * rows.row_stride : rows.reverse ? -time_stride : time_stride) * kSize;
    chunk_stride_ = time_stride * (kPatchSide * kSize);
    const int stores = transposes_ ? (rows.last_rows - row + 1) / 2 : (row < rows.last_rows) * kStripSteps;
    const int live_rows = (1 << stores) - 1;
    const int live_at_end =
        transposes_ ? -(time < rows.last_steps) : live_steps(rows.last_steps, rows.reverse);
    live_ = pinned(live_rows | (live_rows & live_at_end) << kStripSteps);
  }

  // The warp's part of `scratch` is overwritten.
  SSM_INLINE void write(Strip strip, Chunk chunk, Tile& scratch) const {
    int64_t address = first_ + chunk.index * chunk_stride_;
    const int live = chunk.is_last ? live_ >> kStripSteps : live_;
    if constexpr (kAligned) {
      if (live & 1) write_granules(strip, address);
    } else {
      // Strips of a time-last tensor would touch 16 rows with each store. Lanes become steps, and touch 2.
      if (transposes_) {
        scratch.put_strip(strip);
        __syncwarp();
        const int row = warp_index() * kPatchSide + lane_index() / kPatchSide;
        for (int i = 0; i < kStripSteps; ++i) strip[i] = scratch.at(row + 2 * i, lane_index() % kPatchSide);
      }
      for (int i = 0; i < kStripSteps; ++i, address = pinned(address + stride_)) {
        store_narrowed_if<Element>(live & 1 << i, address, strip[i]);
      }
    }
  }

 private:
  static constexpr int kSize = sizeof(Element);
  static constexpr bool kAligned = kLayout == Layout::kAligned;

  static SSM_INLINE void write_granules(const Strip& strip, int64_t address) {
    if constexpr (kSize == 4) {
      for (int q = 0; q < 2; ++q) reinterpret_cast<float4*>(address)[q] = strip.quad(q);
    } else {
      uint32_t pairs[4];
      for (int i = 0; i < 4; ++i) pairs[i] = narrow_pair(Element{}, strip[2 * i], strip[2 * i + 1]);
      *reinterpret_cast<uint4*>(address) = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
  }

  bool transposes_;
  int64_t first_, stride_, chunk_stride_;
  int live_;  // which of the lane's 8 stores exist: a byte for a whole chunk, and one for the last
};

}  // namespace ssm
