// Asks for the rows that the convolution needs next, a few cache lines at each butterfly. Only the outer
// passes touch tensors, so memory would otherwise rest during the inner ones. Unlike PrefetchQueue, this
// lists runs of lines, and so takes rows of any length.
#pragma once

#include "matrix.h"
#include "runtime.h"

namespace ssm::fft {

class Lookahead {
 public:
  void clear() { next_ = count_ = current_.lines = 0; }

  void add(Matrix m) {
    if (m.column_stride != 1) m = m.transposed();
    if (m.column_stride != 1 || !m.data) return;
    const uintptr_t start = reinterpret_cast<uintptr_t>(m.data);
    const int64_t bytes = element_bytes(m.dtype), row_bytes = m.row_stride * bytes;
    const int64_t lines = ceil_div(start % kLine + m.columns * bytes, kLine);
    if (row_bytes < m.columns * bytes + kLine)  // No whole line lies between two rows.
      list(start, 1, 0, lines + (m.rows - 1) * row_bytes / kLine, kLine);
    else if (m.rows > lines)
      list(start, lines, kLine, m.rows, row_bytes);
    else
      list(start, m.rows, row_bytes, lines, kLine);
  }

  template <int Lines>
  SSM_INLINE void turn() {
    if (current_.lines <= 0) {
      if (next_ == count_) return;
      current_ = runs_[next_++];
    }
    uintptr_t address = current_.address;
    SSM_UNROLL for (int i = 0; i < Lines; ++i, address += current_.step)
        __builtin_prefetch(reinterpret_cast<void*>(address), 0, 2);
    current_.address = address, current_.lines -= Lines;
  }

 private:
  static constexpr int64_t kLine = 64, kCapacity = 128;

  struct Run {
    uintptr_t address;  // an integer, as the last turn may pass the tensor's end
    int64_t step, lines;
  };

  Run current_{}, runs_[kCapacity];
  int64_t next_ = 0, count_ = 0;

  void list(uintptr_t start, int64_t runs, int64_t run_bytes, int64_t lines, int64_t step) {
    for (; runs > 0 && count_ < kCapacity; --runs, start += run_bytes) runs_[count_++] = {start, step, lines};
  }
};

}  // namespace ssm::fft
