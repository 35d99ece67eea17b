#include "matrix.h"

#include <algorithm>

#include "interleaved.h"

namespace ssm {
namespace {

// Each way to copy is written once, for both directions. A direction moves a vector or a lane between
// registers and the tensor.
struct Reading {
  static constexpr bool kFromTensor = true;

  template <class Element>
  static SSM_INLINE void move(const Element* elements, Floats& vector, int64_t count) {
    vector = widen(elements, count);
  }

  template <class Element>
  static SSM_INLINE void move(const Element* elements, int64_t stride, Floats& vector, int64_t count) {
    float values[kLanes] = {};
    for (int64_t i = 0; i < count; ++i) values[i] = float(elements[i * stride]);
    vector = load(values);
  }
};

struct Writing {
  static constexpr bool kFromTensor = false;

  template <class Element>
  static SSM_INLINE void move(Element* elements, Floats vector, int64_t count) {
    narrow(elements, vector, count);
  }

  template <class Element>
  static SSM_INLINE void move(Element* elements, int64_t stride, Floats vector, int64_t count) {
    for (int64_t i = 0; i < count; ++i) elements[i * stride] = Element(vector[i]);
  }
};

// A square of `rows` × `columns` whose memory runs down the columns, turned in registers.
template <class Direction, class Element, class Vector>
SSM_INLINE void turn_square(Element* elements, int64_t column_stride, Vector* dense, int64_t stride,
                            int64_t rows, int64_t columns) {
  Floats square[kLanes];
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    square[i] = Floats{};
    if constexpr (Direction::kFromTensor) {
      if (i < columns) Direction::move(elements + i * column_stride, square[i], rows);
    } else {
      if (i < rows) square[i] = dense[i * stride];
    }
  }
  transpose(square);
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    if constexpr (Direction::kFromTensor) {
      if (i < rows) dense[i * stride] = square[i];
    } else {
      if (i < columns) Direction::move(elements + i * column_stride, square[i], rows);
    }
  }
}

// Apart from its caller, whose loops would crowd the square's addresses out of the registers.
template <class Direction, class Element, class Vector>
__attribute__((noinline)) void turn_whole_square(Element* elements, int64_t column_stride, Vector* dense,
                                                 int64_t stride) {
  turn_square<Direction>(elements, column_stride, dense, stride, kLanes, kLanes);
}

// `vectors` whole vectors of each of a few rows, whose memory runs down the columns with no gaps.
template <int Rows, class Direction, class Element, class Vector>
void copy_interleaved(Element* elements, int64_t vectors, Vector* dense, int64_t stride) {
  for (; vectors > 0; --vectors, elements += Rows * kLanes, ++dense) {
    Floats rows[Rows];
    if constexpr (!Direction::kFromTensor) {
      for (int i = 0; i < Rows; ++i) rows[i] = dense[i * stride];
      interleave(rows);
    }
#pragma GCC unroll 4
    for (int i = 0; i < Rows; ++i) Direction::move(elements + i * kLanes, rows[i], kLanes);
    if constexpr (Direction::kFromTensor) {
      separate(rows);
      for (int i = 0; i < Rows; ++i) dense[i * stride] = rows[i];
    }
  }
}

template <class Direction, class Element, class Vector>
void copy(Matrix m, Element* elements, Vector* dense, int64_t stride) {
  if (m.row_stride == 1 && m.column_stride == m.rows && m.rows >= 2 && m.rows <= 4) {
    const int64_t whole = m.columns / kLanes;
    if (m.rows == 2) copy_interleaved<2, Direction>(elements, whole, dense, stride);
    if (m.rows == 3) copy_interleaved<3, Direction>(elements, whole, dense, stride);
    if (m.rows == 4) copy_interleaved<4, Direction>(elements, whole, dense, stride);
    elements += whole * kLanes * m.rows, dense += whole, m.columns %= kLanes;
  }
  // Turning a square costs about as much as moving two vectors lane by lane.
  if (m.column_stride != 1 && m.row_stride == 1 && m.rows > 2) {
    for (int64_t column = 0; column < m.columns; column += kLanes) {
      for (int64_t row = 0; row < m.rows; row += kLanes) {
        const int64_t rows = std::min<int64_t>(kLanes, m.rows - row);
        const int64_t columns = std::min<int64_t>(kLanes, m.columns - column);
        Element* corner = elements + row + column * m.column_stride;
        Vector* vectors = dense + row * stride + column / kLanes;
        if (rows == kLanes && columns == kLanes)
          turn_whole_square<Direction>(corner, m.column_stride, vectors, stride);
        else
          turn_square<Direction>(corner, m.column_stride, vectors, stride, rows, columns);
      }
    }
    return;
  }
  const int64_t whole = m.columns / kLanes, rest = m.columns % kLanes;
  const auto each_vector = [&](const auto& move) __attribute__((always_inline)) {
    for (int64_t row = 0; row < m.rows; ++row, elements += m.row_stride, dense += stride) {
      for (int64_t i = 0; i < whole; ++i) move(i, kLanes);
      if (rest) move(whole, rest);
    }
  };
  if (m.column_stride == 1 || m.columns == 1) {
    each_vector([&](int64_t i, int64_t count) { Direction::move(elements + i * kLanes, dense[i], count); });
  } else {
    each_vector([&](int64_t i, int64_t count) {
      Direction::move(elements + i * kLanes * m.column_stride, m.column_stride, dense[i], count);
    });
  }
}

}  // namespace

void Matrix::read(Floats* target, int64_t stride) const {
  with_element_type(dtype, [&](auto element) {
    copy<Reading>(*this, reinterpret_cast<const decltype(element)*>(data), target, stride);
  });
}

void Matrix::write(const Floats* source, int64_t stride) const {
  with_element_type(dtype, [&](auto element) {
    copy<Writing>(*this, reinterpret_cast<decltype(element)*>(data), source, stride);
  });
}

}  // namespace ssm
