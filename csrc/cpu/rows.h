// Moving blocks of complex numbers between a tensor of any dtype and strides and the dense float32 rows that
// kernels compute on. A tensor that is already in that form is used in place.
#pragma once

#include <algorithm>

#include "elements.h"

#include "../math/complex.h"

namespace ssm {

// Dense float32 rows of alternating real and imaginary parts, each a whole number of vectors long.
struct Rows {
  float* data;
  int64_t stride;

  float* operator[](int64_t row) const { return data + row * stride; }
};

SSM_INLINE Complex<Floats> load_pairs(const float* row, int64_t vector) {
  const Floats low = load(row + 2 * kLanes * vector), high = load(row + 2 * kLanes * vector + kLanes);
  return {every_other<0>(low, high), every_other<1>(low, high)};
}

SSM_INLINE void store_pairs(float* row, int64_t vector, Complex<Floats> value) {
  store(row + 2 * kLanes * vector, alternate<0>(value.re, value.im));
  store(row + 2 * kLanes * vector + kLanes, alternate<1>(value.re, value.im));
}

// Asks for a block that a kernel will soon need, a little at each of its rows and vectors. A kernel reads
// short pieces of long rows, which hardware foresees badly. Addresses are integers, as they may lie outside.
struct Prefetcher {
  uintptr_t start;
  int64_t row_bytes, vector_bytes, second_line;

  SSM_INLINE void operator()(int64_t row, int64_t vector) const {
    const uintptr_t address = start + row * row_bytes + vector * vector_bytes;
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
    __builtin_prefetch(reinterpret_cast<const void*>(address + second_line), 0, 2);
  }
};

// `rows` × `columns` complex numbers inside a tensor. Strides count real elements.
struct Block {
  char* data;
  DType dtype;
  int64_t rows, columns, row_stride, column_stride, part_stride;

  bool has_dense_rows() const { return column_stride == 2 && part_stride == 1; }

  // For the block that lies `rows_ahead` rows on.
  Prefetcher prefetcher(int64_t rows_ahead) const {
    const int64_t bytes = element_bytes(dtype);
    const uintptr_t start = reinterpret_cast<uintptr_t>(data) + rows_ahead * row_stride * bytes;
    // Where memory runs along the rows' axis, each row of the kernel's loop asks for one column instead.
    const int64_t step = row_stride < column_stride ? column_stride : row_stride;
    return {start, step * bytes, kLanes * column_stride * bytes, part_stride == 1 ? 64 : part_stride * bytes};
  }

  // Where a kernel finds or leaves the block: the tensor itself if possible, else `buffer`.
  Rows place(Rows buffer) const {
    const bool in_place = dtype == DType::kFloat32 && has_dense_rows() && columns % kLanes == 0;
    return in_place ? Rows{reinterpret_cast<float*>(data), row_stride} : buffer;
  }

  // The block as dense rows, padded with zeros.
  Rows read(Rows buffer) const {
    const Rows dense = place(buffer);
    if (dense.data != buffer.data) return dense;
    with_element_type(dtype, [&](auto element) {
      const auto* source = reinterpret_cast<const decltype(element)*>(data);
      has_dense_rows() ? convert_rows(source, buffer) : transpose_columns(source, buffer);
    });
    return buffer;
  }

  // Completes a write to the rows that `place` or `read` gave. The tensor's rows must be dense.
  void write(Rows dense) const {
    if (dense.data == reinterpret_cast<float*>(data)) return;
    with_element_type(dtype, [&](auto element) {
      using Element = decltype(element);
      for (int64_t row = 0; row < rows; ++row) {
        Element* __restrict target = reinterpret_cast<Element*>(data) + row * row_stride;
        const float* source = dense[row];
        for (int64_t i = 0; i < 2 * columns; ++i) target[i] = Element(source[i]);
      }
    });
  }

 private:
  int64_t padded_floats() const { return (columns + kLanes - 1) / kLanes * 2 * kLanes; }

  template <class Element>
  void convert_rows(const Element* source, Rows buffer) const {
    for (int64_t row = 0; row < rows; ++row, source += row_stride) {
      float* __restrict target = buffer[row];
      for (int64_t i = 1; i <= 2; ++i) store(target + padded_floats() - i * kLanes, Floats{});
      for (int64_t i = 0; i < 2 * columns; ++i) target[i] = float(source[i]);
    }
  }

  // Reads along the rows' axis, where time-last tensors are dense, and turns square tiles in registers.
  template <class Element>
  void transpose_columns(const Element* source, Rows buffer) const {
    for (int64_t first = 0; first < padded_floats(); first += kLanes) {
      for (int64_t row = 0; row < rows; row += kLanes) {
        const int64_t count = std::min<int64_t>(kLanes, rows - row);
        Floats tile[kLanes];
        for (int i = 0; i < kLanes; i += 2) {
          const int64_t column = (first + i) / 2;
          tile[i] = tile[i + 1] = Floats{};
          if (column < columns)
            read_column(source + row * row_stride + column * column_stride, count, tile + i);
        }
        transpose(tile);
        for (int64_t i = 0; i < count; ++i) store(buffer[row + i] + first, tile[i]);
      }
    }
  }

  template <class Element>
  SSM_INLINE void read_column(const Element* source, int64_t count, Floats* parts) const {
    if (count == kLanes && row_stride == 1) {
      parts[0] = widen(source), parts[1] = widen(source + part_stride);
    } else if (count == kLanes && row_stride == 2 && part_stride == 1) {
      const Floats low = widen(source), high = widen(source + kLanes);
      parts[0] = every_other<0>(low, high), parts[1] = every_other<1>(low, high);
    } else {
      for (int64_t i = 0; i < count; ++i) {
        parts[0][i] = float(source[i * row_stride]),
        parts[1][i] = float(source[i * row_stride + part_stride]);
      }
    }
  }
};

}  // namespace ssm
