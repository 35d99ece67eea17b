// The short convolution of new tokens, which moves its state on in place.
#pragma once

#include "strided.h"

namespace ssm {

// What ssmkernels/ops/causal_conv1d_update/native.py packs.
struct ConvUpdate {
  int64_t threads, slots, channels, kept, batch, length, width, silu;
  Strided<3> state;   // (slots, channels, kept)
  Strided<3> x;       // (batch, channels, length)
  Strided<2> weight;  // (channels, width)
  Strided<1> bias, counts, indices;
  Strided<3> out;
};

void update(const ConvUpdate& problem);

}  // namespace ssm
