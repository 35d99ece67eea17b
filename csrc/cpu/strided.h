// A tensor of any dtype and strides, as ssmkernels/ops/strided_call.py packs it.
#pragma once

#include "matrix.h"
#include "runtime.h"

namespace ssm {

template <int Rank>
struct Strided {
  char* data;  // null for an absent argument
  DType dtype;
  int64_t strides[4];  // The first `Rank` are used. Strides count elements.

  template <class... Index>
  char* at(Index... indices) const {
    static_assert(sizeof...(Index) == Rank);
    int64_t offset = 0, axis = 0;
    ((offset += indices * strides[axis++]), ...);
    return data + offset * element_bytes(dtype);
  }

  // `count` elements along the last axis, from the given one on.
  template <class... Index>
  Matrix line(int64_t count, Index... indices) const {
    return {at(indices...), dtype, 1, count, 0, strides[Rank - 1]};
  }

  // A rectangle on the last two axes, from the given element on.
  template <class... Index>
  Matrix rectangle(int64_t rows, int64_t columns, Index... indices) const {
    return {at(indices...), dtype, rows, columns, strides[Rank - 2], strides[Rank - 1]};
  }
};

// Integers arrive as dense int64.
inline int64_t integer(const Strided<1>& integers, int64_t index) {
  return reinterpret_cast<const int64_t*>(integers.data)[index];
}

// The slot of a pool that a row uses, or -1. Python has refused indices past the pool, but another thread
// could have changed them since.
inline int64_t slot_of(int64_t row, const Strided<1>& indices, int64_t slots) {
  const int64_t slot = indices.data ? integer(indices, row) : row;
  return slot >= 0 && slot < slots ? slot : -1;
}

}  // namespace ssm
