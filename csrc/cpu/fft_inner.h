// All that happens between two outer passes: cyclic transforms that never mix lanes, and the products of
// spectra. `points` is what an outer pass left or will read. Spectra stay in the order that decimation in
// frequency gives them, which is the one that decimation in time takes.
#pragma once

#include "fft_lookahead.h"
#include "fft_plan.h"

namespace ssm::fft {

// Makes `points` (their spectrum + offset) · scale.
void analyse(const Plan& plan, Point* points, Floats offset, float scale, Lookahead& lookahead);

// Makes `points`, a spectrum, the unnormalised inverse of that times `scale`.
void synthesise(const Plan& plan, Point* points, float scale, Lookahead& lookahead);

// Convolves `points` with a filter's spectrum. Their own goes to `spectrum`, unless that is null.
void convolve(const Plan& plan, Point* points, const Point* filter, Point* spectrum, Lookahead& lookahead);

// The adjoint of `convolve`, which also adds conj(input) · the spectrum of `points` to `sums`.
void correlate(const Plan& plan, Point* points, const Point* filter, const Point* input, Point* sums,
               Lookahead& lookahead);

}  // namespace ssm::fft
