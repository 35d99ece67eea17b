// Moving blocks of complex numbers between a tensor of any dtype and strides and the dense float32 rows that
// kernels compute on. A tensor that is already in that form is used in place.
#pragma once

#include <algorithm>

#include "half.h"
#include "lanes.h"

namespace ssm {

enum class DType : int64_t { kFloat32, kBFloat16, kFloat16 };

template <class Body>
SSM_INLINE void with_element_type(DType dtype, const Body& body) {
  if (dtype == DType::kFloat32) return body(float{});
  if (dtype == DType::kBFloat16) return body(BFloat16{});
  return body(Float16{});
}

constexpr int64_t element_bytes(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

// Dense float32 rows of alternating real and imaginary parts, each a whole number of vectors long.
struct Rows {
  float* data;
  int64_t stride;

  float* operator[](int64_t row) const { return data + row * stride; }
};

// `rows` × `columns` complex numbers inside a tensor. Strides count real elements.
struct Block {
  char* data;
  DType dtype;
  int64_t rows, columns, row_stride, column_stride, part_stride;

  bool has_dense_rows() const { return column_stride == 2 && part_stride == 1; }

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
      for (int64_t row = 0; row < rows; ++row, source += row_stride) {
        float* __restrict target = buffer[row];
        if (columns % kLanes) std::fill_n(target + columns / kLanes * 2 * kLanes, 2 * kLanes, 0.0f);
        if (has_dense_rows()) {
          for (int64_t i = 0; i < 2 * columns; ++i) target[i] = float(source[i]);
        } else {
          for (int64_t column = 0; column < columns; ++column) {
            target[2 * column] = float(source[column * column_stride]);
            target[2 * column + 1] = float(source[column * column_stride + part_stride]);
          }
        }
      }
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
};

}  // namespace ssm
