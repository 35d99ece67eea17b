// A copy between layouts, for the long convolution's tensors whose time stride is not 1.
//
// A block of the convolution holds as little as one channel, so in such a tensor it would use 2 bytes of each
// sector of 32. Here a block moves 64 by 64 elements, reading along lines and writing across them.
#include "lanes.h"

namespace ssm::fft_conv {

constexpr int kPatch = 64, kPatchLines = 4, kPatchThreads = kPatch * kPatchLines;
// An odd pitch spreads a column over all banks, as a line is.
using Patch = uint32_t[kPatch][kPatch + 1];

// (batch, lines, width), in bytes.
struct Matrices {
  int64_t address, batch_bytes, line_bytes, element_bytes;
};

struct TransposeCall {
  Queue queue;
  DType dtype;
  int64_t batch, lines, width;
  Matrices source, target;
};

SSM_INLINE int64_t address_in(const Matrices& x, int64_t batch, int64_t line, int64_t element) {
  return x.address + batch * x.batch_bytes + line * x.line_bytes + element * x.element_bytes;
}

template <class Word>
static __global__ void __launch_bounds__(kPatchThreads) fft_transpose(const TransposeCall call) {
  constexpr int kEach = kPatch / kPatchLines;
  Patch& patch = *reinterpret_cast<Patch*>(shared_memory());
  const unsigned across = (call.width + kPatch - 1) / kPatch, down = (call.lines + kPatch - 1) / kPatch;
  const int64_t batch = blockIdx.x / across / down;
  const int64_t top = int64_t{blockIdx.x / across % down} * kPatch,
                left = int64_t{blockIdx.x % across} * kPatch;
  const int lines = min(call.lines - top, int64_t{kPatch}), width = min(call.width - left, int64_t{kPatch});
  const int near = threadIdx.x % kPatch, far = threadIdx.x / kPatch;

  uint32_t words[kEach];
  int64_t address = address_in(call.source, batch, top + far, left + near);
#pragma unroll
  for (int i = 0; i < kEach; ++i, address += kPatchLines * call.source.line_bytes) {
    words[i] = load_or_zero<Word>(near < width && far + i * kPatchLines < lines, address);
  }
#pragma unroll
  for (int i = 0; i < kEach; ++i) patch[far + i * kPatchLines][near] = words[i];
  __syncthreads();
  address = address_in(call.target, batch, top + near, left + far);
#pragma unroll
  for (int i = 0; i < kEach; ++i, address += kPatchLines * call.target.element_bytes) {
    const auto word = static_cast<Word>(patch[near][far + i * kPatchLines]);
    store_if(near < lines && far + i * kPatchLines < width, address, word);
  }
}

SSM_EXPORT const char* fft_conv_transpose(const TransposeCall* call) {
  const auto kernel = element_bytes(call->dtype) == 2 ? fft_transpose<uint16_t> : fft_transpose<uint32_t>;
  const int64_t blocks = call->batch * divide_up(call->lines, kPatch) * divide_up(call->width, kPatch);
  return launch(call->queue, kernel, blocks, kPatchThreads, sizeof(Patch), *call);
}

}  // namespace ssm::fft_conv
