// One step of the selective scan, in place.
#pragma once

#include "strided.h"

namespace ssm {

// What ssmkernels/ops/selective_state_update/native.py packs.
struct StateUpdate {
  int64_t threads, slots, batch, heads, heads_per_group, width, size, softplus;
  Strided<4> state;  // (slots, heads, width, size)
  Strided<3> x, dt;  // (batch, heads, width)
  Strided<3> A;      // (heads, width, size)
  Strided<3> B, C;   // (batch, groups, size)
  Strided<2> D;      // (heads, width)
  Strided<3> z;
  Strided<2> dt_bias;
  Strided<1> indices;
  Strided<3> out;
};

void update(const StateUpdate& problem);

}  // namespace ssm
