// A rectangle of real numbers inside a tensor of any dtype and strides. Kernels compute on dense float32
// copies of small ones, so that each is compiled once.
#pragma once

#include "elements.h"

namespace ssm {

struct Matrix {
  char* data;
  DType dtype;
  int64_t rows, columns, row_stride, column_stride;  // Strides count elements.

  Matrix transposed() const { return {data, dtype, columns, rows, column_stride, row_stride}; }

  // Row r goes to target[r·stride] and on, padded with zeros to whole vectors. It is fast if either of the
  // matrix's strides is 1.
  void read(Floats* target, int64_t stride) const;

  // The reverse of `read`. The padding is ignored.
  void write(const Floats* source, int64_t stride) const;
};

}  // namespace ssm
