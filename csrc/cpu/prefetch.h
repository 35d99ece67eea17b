// Asks for the memory that a kernel needs next, a little at each turn of its current loop. Kernels read short
// pieces of long rows, which hardware foresees badly, and requests made all at once would stall.
#pragma once

#include "matrix.h"
#include "runtime.h"

namespace ssm {

class PrefetchQueue {
 public:
  void clear() { next_ = count_ = each_turn_ = 0; }

  void add(Matrix m) {
    if (m.column_stride != 1) m = m.transposed();
    if (m.column_stride != 1 || m.columns == 0) return;
    const int64_t bytes = element_bytes(m.dtype), row_bytes = m.row_stride * bytes;
    const uintptr_t start = reinterpret_cast<uintptr_t>(m.data);
    const int64_t misalignment = row_bytes % kLine ? kLine - bytes : start % kLine;
    const int64_t lines = ceil_div(misalignment + m.columns * bytes, kLine);
    const int64_t rows = std::min(m.rows, (kCapacity - count_) / lines);
    uintptr_t* target = addresses_ + count_;
    if (lines == 1) {
      for (int64_t row = 0; row < rows; ++row) target[row] = start + row * row_bytes;
    } else {
      for (int64_t row = 0; row < rows; ++row)
        for (int64_t line = 0; line < lines; ++line) *target++ = start + row * row_bytes + line * kLine;
    }
    count_ += rows * lines;
  }

  void spread_over(int64_t turns) { each_turn_ = ceil_div(count_, std::max<int64_t>(turns, 1)); }

  SSM_INLINE void turn() {
    const int64_t end = std::min(next_ + each_turn_, count_);
    for (int64_t i = next_; i < end; ++i)
      __builtin_prefetch(reinterpret_cast<const void*>(addresses_[i]), 0, 2);
    next_ = end;
  }

 private:
  static constexpr int64_t kLine = 64, kCapacity = 2560;

  int64_t next_ = 0, count_ = 0, each_turn_ = 0;
  uintptr_t addresses_[kCapacity];  // Integers, since the last line of a row may lie outside the tensor.
};

}  // namespace ssm
