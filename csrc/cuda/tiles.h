// How a block's threads share 32 rows by 16 steps of float32.
//
// A warp's half is a patch of 16 rows (channels or states). Each of its lanes owns a strip: 8 consecutive
// steps of one row, in the order of the scan. A tile in shared memory turns strips into whole rows and back.
#pragma once

#include "lanes.h"

namespace ssm {

constexpr int kPatchSide = 16;
constexpr int kStripSteps = 8;

template <int kSize>
struct Floats {
  float values[kSize];

  SSM_INLINE float& operator[](int i) { return values[i]; }
  SSM_INLINE float operator[](int i) const { return values[i]; }
  SSM_INLINE float4 quad(int q) const {
    return {values[4 * q], values[4 * q + 1], values[4 * q + 2], values[4 * q + 3]};
  }
  SSM_INLINE void set_quad(int q, float4 quad) {
    float* const first = values + 4 * q;
    first[0] = quad.x, first[1] = quad.y, first[2] = quad.z, first[3] = quad.w;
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

SSM_INLINE Strip add_strips(const Tile& first, const Tile& second) {
  Strip sum = first.strip();
  const Strip other = second.strip();
  for (int i = 0; i < kStripSteps; ++i) sum[i] += other[i];
  return sum;
}

}  // namespace ssm
