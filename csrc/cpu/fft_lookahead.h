// Asks for the rows that the convolution needs next, a few cache lines at each butterfly. Only the outer
// passes touch tensors, so memory would otherwise rest during the inner ones. Unlike PrefetchQueue, this
// lists runs of lines, and so takes rows of any length.
#pragma once

#include "matrix.h"
#include "runtime.h"

namespace ssm::fft {

class Lookahead {
 public:
  void clear() { next_ = count_ = current_.fours = 0; }

  void add(Matrix m) {
    if (m.column_stride != 1) m = m.transposed();
    if (m.column_stride != 1 || !m.data) return;
    const uintptr_t start = reinterpret_cast<uintptr_t>(m.data);
    const int64_t bytes = element_bytes(m.dtype), row_bytes = m.row_stride * bytes;
    const int64_t lines = ceil_div(start % kLine + m.columns * bytes, kLine);
    if (row_bytes < m.columns * bytes + kLine) {  // No whole line lies between two rows.
      list_dense(start, lines + (m.rows - 1) * row_bytes / kLine);
    } else if (m.rows <= lines) {
      for (int64_t row = 0; row < m.rows; ++row) list_dense(start + row * row_bytes, lines);
    } else {
      // Neighbouring lines go together, as an even stride alone keeps to a few of the cache's slices.
      for (int64_t line = 0, width; line < lines; line += width) {
        width = lines - line >= 4 ? 4 : lines - line >= 2 ? 2 : 1;
        list({start + line * kLine, width > 1 ? kLine : row_bytes,
              width > 2 ? 2 * kLine : 2 * row_bytes / width, 4 * row_bytes / width,
              ceil_div(m.rows * width, 4)});
      }
    }
  }

  template <int Lines>
  SSM_INLINE void turn() {
    constexpr int kFours = (Lines + 2) / 4 + (Lines < 2);
    if (current_.fours <= 0) {
      if (next_ == count_) return;
      current_ = runs_[next_++];
    }
    Run run = current_;
    SSM_UNROLL for (int i = 0; i < kFours; ++i, run.address += run.step) {
      fetch(run.address), fetch(run.address + run.near);
      fetch(run.address + run.far), fetch(run.address + run.far + run.near);
    }
    current_.address = run.address, current_.fours = run.fours - kFours;
  }

 private:
  static constexpr int64_t kLine = 64, kCapacity = 128;

  // Groups of four lines, which lie 0, near, far and near + far bytes on.
  struct Run {
    uintptr_t address;  // an integer, as the last turn may pass the tensor's end
    int64_t near, far, step, fours;
  };

  Run current_{}, runs_[kCapacity];
  int64_t next_ = 0, count_ = 0;

  static SSM_INLINE void fetch(uintptr_t address) {
    __builtin_prefetch(reinterpret_cast<void*>(address), 0, 2);
  }

  void list(Run run) {
    if (count_ < kCapacity) runs_[count_++] = run;
  }

  void list_dense(uintptr_t start, int64_t lines) {
    list({start, kLine, 2 * kLine, 4 * kLine, ceil_div(lines, 4)});
  }
};

}  // namespace ssm::fft
