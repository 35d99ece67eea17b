// A transform that the blocks of a cluster share, which takes one more step than a block's.
//
// The step down the columns leaves lines as long as the cluster is wide, with a piece in each block. Threads
// of the same index then trade slots, so that each line lies in one block, its pieces in neighbouring slots.
// A thread writes to other blocks on the way in and reads the same places on the way out, so one barrier of
// the cluster serves each way.
#pragma once

#include "fft_tile.h"

namespace ssm::fft_conv {

// As in ssmkernels/ops/fft_conv/cuda_plan.py. A cluster's size divides the radix.
using ClusterRadices = Choice<16, 12, 10>;
using ClusterSizes = Choice<8, 6, 4, 3, 2>;

// The interface is that of `BlockTile`.
class ClusterTile : public Lines {
 public:
  struct Shared : Lines::Shared {
    Twiddles across[kThreads];
  };
  static constexpr bool kIsCompiled = kHasClusters;

  static SSM_INLINE Width width(const Call& call) { return call.width; }

  SSM_INLINE ClusterTile(Shared& shared, const Call& call, const Place& place)
      : Lines(shared, call, place, kRightAngle),
        shared_(shared),
        call_(call),
        rank_(place.column / kThreads) {
    shared.across[threadIdx.x] = Twiddles::of(threadIdx.x, blocks(), call.columns, 0.0f);
    release();  // No block may be written to before it has started.
  }

  SSM_INLINE void scatter(Column x) const {
    step<ClusterRadices, false, true>(x, call_.radix, shared_.outer[threadIdx.x]);
    ClusterSizes::with(blocks(), [&](auto blocks) {
      for_each_traded<blocks.kValue>([&](int slot, float2& point) { point = {x[slot].re, x[slot].im}; });
      sync_cluster();
      x = read_column();
      step<blocks.kValue, false, false>(x, shared_.across[threadIdx.x]);
    });
    write_column(x);
    __syncthreads();
  }

  SSM_INLINE Column gather() const {
    __syncthreads();
    Column x = read_column();
    ClusterSizes::with(blocks(), [&](auto blocks) {
      step<blocks.kValue, true, false>(x, shared_.across[threadIdx.x]);
      write_column(x);
      sync_cluster();
      for_each_traded<blocks.kValue>([&](int slot, float2 point) { x[slot] = {point.x, point.y}; });
    });
    step<ClusterRadices, true, true>(x, call_.radix, shared_.outer[threadIdx.x]);
    return x;
  }

  SSM_INLINE void release() const { sync_cluster(); }

 private:
  SSM_INLINE unsigned blocks() const { return call_.width.groups; }

  // Calls `use` with each slot and its place in the cluster.
  template <int kBlocks, class Use>
  SSM_INLINE void for_each_traded(Use use) const {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      float2* const piece = in_block(column() + rank_ * kSlotPitch, block);
#pragma unroll
      for (int first = 0; first + kBlocks <= kSlots; first += kBlocks)
        use(first + block, piece[first * kSlotPitch]);
    }
  }

  Shared& shared_;
  const Call& call_;
  unsigned rank_;
};

}  // namespace ssm::fft_conv
