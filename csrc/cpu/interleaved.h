// A few rows whose elements alternate in memory, as the taps of short filters do.
#pragma once

#include "lanes.h"

namespace ssm {
namespace detail {

// Lane i of the result is element Where::of(i) of the `Count` vectors laid end to end.
template <class Where, int Count, int... I>
SSM_INLINE Floats collect(const Floats* vectors, std::integer_sequence<int, I...> lanes) {
  if constexpr (Count == 2) {
    return shuffle<(Where::of(I) % (2 * kLanes))...>(vectors[0], vectors[1]);
  } else {
    return shuffle<(Where::of(I) / kLanes == Count - 1 ? kLanes + Where::of(I) % kLanes : I)...>(
        collect<Where, Count - 1>(vectors, lanes), vectors[Count - 1]);
  }
}

template <int Rows, int Row>
struct InMemory {
  static constexpr int of(int lane) { return lane * Rows + Row; }
};

template <int Rows, int Vector>
struct InRows {
  static constexpr int of(int lane) {
    const int element = Vector * kLanes + lane;
    return element % Rows * kLanes + element / Rows;
  }
};

template <template <int, int> class Where, int... I>
SSM_INLINE void reorder(Floats* vectors, std::integer_sequence<int, I...>) {
  constexpr int kRows = sizeof...(I);
  const Floats given[] = {vectors[I]...};
  ((vectors[I] = collect<Where<kRows, I>, kRows>(given, kEachLane)), ...);
}

}  // namespace detail

// From the order of memory to one vector for each row.
template <int Rows>
SSM_INLINE void separate(Floats (&vectors)[Rows]) {
  detail::reorder<detail::InMemory>(vectors, std::make_integer_sequence<int, Rows>{});
}

// The reverse of `separate`.
template <int Rows>
SSM_INLINE void interleave(Floats (&vectors)[Rows]) {
  detail::reorder<detail::InRows>(vectors, std::make_integer_sequence<int, Rows>{});
}

}  // namespace ssm
