// A block's transform, in three steps with two exchanges through shared memory.
//
// After the step down the columns, each slot is a line of 256 points. Half a warp takes it as a matrix of 16
// by 16, and needs no barrier of the block between its two steps. The frequencies stay in the order in which
// that leaves them, 16 to a thread.
#pragma once

#include "fft_columns.h"

namespace ssm::fft_conv {

constexpr int kSide = 16, kPitch = kSide + 2, kSlotPitch = kSide * kPitch;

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

// The last two steps, which touch only the half warp's own slot.
class Lines {
 public:
  struct Shared {
    float2 points[kSlots * kSlotPitch];
    // Here they take no registers, and the compiler cannot hoist all their powers out of the loop over items.
    Twiddles outer[kThreads], inner[kSide];
  };

  // Whether this warp has a slot in use. If not, it may leave out the spectra.
  SSM_INLINE bool is_busy() const { return is_busy_; }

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

 protected:
  SSM_INLINE Lines(Shared& shared, const Call& call, const Place& place, float twist) : shared_(shared) {
    // From a vote, the compiler knows that the warp stays together.
    is_busy_ = __ballot_sync(kWholeWarp, high() < place.used_slots);
    shared.outer[threadIdx.x] = Twiddles::of(place.column, call.radix, call.size, twist);
    if (threadIdx.x < kSide) shared.inner[threadIdx.x] = Twiddles::of(threadIdx.x, kSide, kThreads, 0.0f);
  }

  // The thread's point of the first slot.
  SSM_INLINE float2* column() const { return shared_.points + high() * kPitch + low(); }
  SSM_INLINE Column read_column() const { return read<kSlotPitch>(column()); }
  SSM_INLINE void write_column(const Column& x) const { write<kSlotPitch>(column(), x); }

 private:
  static SSM_INLINE unsigned high() { return threadIdx.x / kSide; }
  static SSM_INLINE unsigned low() { return threadIdx.x % kSide; }
  SSM_INLINE float2* inner_column() const { return shared_.points + high() * kSlotPitch + low(); }
  SSM_INLINE float4* inner_line() const {
    return reinterpret_cast<float4*>(shared_.points + threadIdx.x * kPitch);
  }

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

  Shared& shared_;
  bool is_busy_;
};

// A convolution is `scatter`, `spectrum`, `put_spectrum` and `gather`, and the next may follow at once. Any
// other order needs a `release` in between, and so does the kernel's end.
template <class Radices, bool kTwisted>
class BlockTile : public Lines {
 public:
  static constexpr bool kIsCompiled = true;

  static SSM_INLINE Width width(const Call&) { return {}; }

  SSM_INLINE BlockTile(Shared& shared, const Call& call, const Place& place)
      : Lines(shared, call, place, kTwisted ? kRightAngle : 0.0f), shared_(shared), call_(call) {}

  SSM_INLINE void scatter(Column x) const {
    step<Radices, false, kTwisted>(x, call_.radix, shared_.outer[threadIdx.x]);
    write_column(x);
    __syncthreads();
  }

  SSM_INLINE Column gather() const {
    __syncthreads();
    Column x = read_column();
    step<Radices, true, kTwisted>(x, call_.radix, shared_.outer[threadIdx.x]);
    return x;
  }

  SSM_INLINE void release() const { __syncthreads(); }

 private:
  Shared& shared_;
  const Call& call_;
};

}  // namespace ssm::fft_conv
