// A block's transform, in three steps with two exchanges through shared memory.
//
// After the step down the columns, each slot is a line of 256 points. Half a warp takes it as a matrix of 16
// by 16, and needs no barrier of the block between its two steps. The frequencies stay in the order in which
// that leaves them, 16 to a thread.
#pragma once

#include "fft_columns.h"

namespace ssm::fft_conv {

constexpr int kSide = 16, kPitch = kSide + 2;

struct TileShared {
  float2 points[kSlots][kSide][kPitch];
  // Here they take no registers, and the compiler cannot hoist all their powers out of the loop over items.
  Twiddles outer[kThreads], inner[kSide];
};

// Shared memory serves 128 bytes at once: 16 lanes' points, which are always neighbours here, or 8 lanes'
// pairs, which lie a pitch apart. This counts how many of those pairs meet in the fullest bank.
constexpr int pairs_in_a_bank() {
  int pairs[8] = {}, most = 0;
  for (int lane = 0; lane < 8; ++lane) {
    const int count = ++pairs[lane * kPitch / 2 % 8];
    most = count > most ? count : most;
  }
  return most;
}
static_assert(kPitch % 2 == 0 && pairs_in_a_bank() == 1, "the pitch causes bank conflicts");

SSM_INLINE void put_pair(float4& pair, const Column& x, int index) {
  pair = {x[2 * index].re, x[2 * index].im, x[2 * index + 1].re, x[2 * index + 1].im};
}

SSM_INLINE void take_pair(float4 pair, Column& x, int index) {
  x[2 * index] = {pair.x, pair.y}, x[2 * index + 1] = {pair.z, pair.w};
}

// `scatter` and `gather` touch only the thread's own column, and the spectra only its half warp's slot. A
// barrier must lie between the two kinds.
template <class Radices>
class Tile {
 public:
  // A barrier must follow before the first spectrum.
  SSM_INLINE Tile(TileShared& shared, int radix, int used_slots, float twist)
      : shared_(shared), radix_(radix), is_busy_(warp_index() * (kLanes / kSide) < used_slots) {
    shared.outer[threadIdx.x] = Twiddles::of(threadIdx.x, radix, radix * kThreads, twist);
    if (threadIdx.x < kSide) shared.inner[threadIdx.x] = Twiddles::of(threadIdx.x, kSide, kThreads, 0.0f);
  }

  // Whether this warp has a slot in use. If not, it may leave out the spectra.
  SSM_INLINE bool is_busy() const { return is_busy_; }

  SSM_INLINE void scatter(Column x) const {
    Radices::template step<false>(x, radix_, shared_.outer[threadIdx.x]);
    write<kSide * kPitch>(column(), x);
  }

  SSM_INLINE Column gather() const {
    Column x = read<kSide * kPitch>(column());
    Radices::template step<true>(x, radix_, shared_.outer[threadIdx.x]);
    return x;
  }

  SSM_INLINE Column spectrum() const {
    Column x = read<kPitch>(inner_column());
    step<kSide, false, false>(x, shared_.inner[low()]);
    write<kPitch>(inner_column(), x);
    __syncwarp();
#pragma unroll
    for (int pair = 0; pair < kSide / 2; ++pair) take_pair(inner_line()[pair], x, pair);
    transform_channels<kSide, false>(x);
    return x;
  }

  SSM_INLINE void put_spectrum(Column x) const {
    transform_channels<kSide, true>(x);
#pragma unroll
    for (int pair = 0; pair < kSide / 2; ++pair) put_pair(inner_line()[pair], x, pair);
    __syncwarp();
    x = read<kPitch>(inner_column());
    step<kSide, true, false>(x, shared_.inner[low()]);
    write<kPitch>(inner_column(), x);
  }

 private:
  static SSM_INLINE unsigned high() { return threadIdx.x / kSide; }
  static SSM_INLINE unsigned low() { return threadIdx.x % kSide; }
  SSM_INLINE float2* origin() const { return reinterpret_cast<float2*>(shared_.points); }
  SSM_INLINE float2* column() const { return origin() + high() * kPitch + low(); }
  SSM_INLINE float2* inner_column() const { return origin() + high() * kSide * kPitch + low(); }
  SSM_INLINE float4* inner_line() const { return reinterpret_cast<float4*>(origin() + threadIdx.x * kPitch); }

  template <int kStride>
  static SSM_INLINE Column read(const float2* first) {
    Column x;
#pragma unroll
    for (int i = 0; i < kSlots; ++i) {
      const float2 point = first[i * kStride];
      x[i] = {point.x, point.y};
    }
    return x;
  }

  template <int kStride>
  static SSM_INLINE void write(float2* first, const Column& x) {
#pragma unroll
    for (int i = 0; i < kSlots; ++i) first[i * kStride] = {x[i].re, x[i].im};
  }

  TileShared& shared_;
  int radix_;
  bool is_busy_;
};

}  // namespace ssm::fft_conv
