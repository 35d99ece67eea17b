// Asks for the memory that a kernel needs next, a little at each turn of its current loop. Kernels read short
// pieces of long rows, which hardware foresees badly, and most requests made all at once would be dropped.
#pragma once

#include "matrix.h"
#include "runtime.h"

namespace ssm {

class PrefetchQueue {
 public:
  void clear() { next_ = count_ = 0; }

  // `leftward` says that the kernel moves toward lower columns. A cache line that `m` shares with the matrix
  // before it is already there.
  void add(Matrix m, bool leftward) {
    if (m.column_stride != 1) m = m.transposed(), leftward = false;
    const int64_t bytes = element_bytes(m.dtype), row_bytes = m.row_stride * bytes;
    const int64_t lines = ceil_div(m.columns * bytes, kLine);
    if (m.column_stride != 1 || count_ + m.rows * lines > kCapacity) return;
    const uintptr_t start =
        reinterpret_cast<uintptr_t>(m.data) + (leftward ? 0 : (m.columns * bytes - 1) % kLine);
    // The longer axis makes the inner loop, which the compiler vectorises.
    if (m.rows > lines)
      list(start, lines, kLine, m.rows, row_bytes);
    else
      list(start, m.rows, row_bytes, lines, kLine);
  }

  template <int Lines>
  SSM_INLINE void turn() {
    if (next_ + Lines > count_) return;
    const uintptr_t* addresses = addresses_ + next_;
    next_ += Lines;
    SSM_UNROLL for (int i = 0; i < Lines; ++i)
        __builtin_prefetch(reinterpret_cast<void*>(addresses[i]), 0, 2);
  }

 private:
  static constexpr int64_t kLine = 64, kCapacity = 2560;

  int64_t next_ = 0, count_ = 0;
  uintptr_t addresses_[kCapacity];

  void list(uintptr_t start, int64_t runs, int64_t run_bytes, int64_t length, int64_t step_bytes) {
    uintptr_t* target = addresses_ + count_;
    count_ += runs * length;
    for (; runs > 0; --runs, start += run_bytes, target += length)
      for (int64_t i = 0; i < length; ++i) target[i] = start + i * step_bytes;
  }
};

}  // namespace ssm
