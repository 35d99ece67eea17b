// The long convolution, with capitals for spectra:
//
//   Y = K·U      out = y·silu(gate)
//   dY = spectrum of d_out·silu(gate)      dU = conj(K)·dY      dK = Σ conj(U)·dY
//
// A block walks a run of items. Each thread keeps its 16 frequencies of K and of dK in registers throughout,
// so the sum has a fixed order. The `Ends` are the caller's tensors, or the workspace of a long transform.
#include "fft_points.h"
#include "fft_samples.h"
#include "fft_tile.h"

namespace ssm::fft_conv {

constexpr int kResidentBlocks = 2;

struct BackwardShared : TileShared {
  float4 inputs[kSlots / 2][kThreads];  // U, until dY is there
};

SSM_INLINE Column product(const Column& a, const Column& b) {
  Column result;
#pragma unroll
  for (int i = 0; i < kSlots; ++i) result[i] = a[i] * b[i];
  return result;
}

template <class Radices>
SSM_INLINE Column spectrum_of(const Tile<Radices>& tile, const Column& x) {
  tile.scatter(x);
  __syncthreads();
  const Column spectrum = tile.spectrum();
  __syncthreads();
  return spectrum;
}

template <class Ends>
static __global__ void __launch_bounds__(kThreads, kResidentBlocks)
    fft_forward(const __grid_constant__ Call call) {
  const Place place(call, kThreads);
  const Ends ends(call, place);
  Item item = place.first_item;
  ends.prefetch(item, false);
  auto& shared = *reinterpret_cast<TileShared*>(shared_memory());
  const Tile<typename Ends::Radices> tile(shared, call.radix, place.used_slots, Ends::kTwist);
  const Column filter = spectrum_of(tile, ends.filter());

  for (int left = place.items; left; --left, item = following(call, item)) {
    const Column u = ends.input(item);
    if (left > 1) ends.prefetch(following(call, item), false);
    tile.scatter(u);
    __syncthreads();
    if (tile.is_busy()) tile.put_spectrum(product(filter, tile.spectrum()));
    const auto gate = ends.fetch_gate(item);
    __syncthreads();
    ends.put_output(item, tile.gather(), gate);
  }
}

// Without `d_gate` it leaves out y, and without `d_u` all that follows y. A row of several windows needs one
// launch of each kind, because y takes samples from before a window and the other gradients from after it.
template <class Ends>
static __global__ void __launch_bounds__(kThreads, kResidentBlocks)
    fft_backward(const __grid_constant__ Call call) {
  const Place place(call, kThreads);
  const Ends ends(call, place);
  Item item = place.first_item;
  ends.prefetch(item, true);
  auto& shared = *reinterpret_cast<BackwardShared*>(shared_memory());
  const Tile<typename Ends::Radices> tile(shared, call.radix, place.used_slots, Ends::kTwist);
  const Column filter = spectrum_of(tile, ends.filter());
  Column d_filter{};

  for (int left = place.items; left; --left, item = following(call, item)) {
    const Column u = ends.input(item);
    if (left > 1) ends.prefetch(following(call, item), true);
    tile.scatter(u);
    __syncthreads();
    if (tile.is_busy()) {
      const Column spectrum = tile.spectrum();
#pragma unroll
      for (int pair = 0; pair < kSlots / 2; ++pair)
        put_pair(shared.inputs[pair][threadIdx.x], spectrum, pair);
      if (call.d_gate.address) tile.put_spectrum(product(filter, spectrum));
    }
    __syncthreads();
    const Column d_y = call.d_gate.address ? ends.d_y(item, tile.gather()) : ends.d_y(item);
    if (!call.d_u.address) continue;

    tile.scatter(d_y);
    __syncthreads();
    if (tile.is_busy()) {
      Column spectrum = tile.spectrum(), input;
#pragma unroll
      for (int i = 0; i < kSlots; ++i) {
        if (i % 2 == 0) take_pair(shared.inputs[i / 2][threadIdx.x], input, i / 2);
        d_filter[i] = mul_add(conj(input[i]), spectrum[i], d_filter[i]);
        spectrum[i] = conj_mul(filter[i], spectrum[i]);
      }
      tile.put_spectrum(spectrum);
    }
    __syncthreads();
    ends.put_d_input(item, tile.gather());
  }

  if (!call.d_u.address) return;
  __syncthreads();
  tile.put_spectrum(d_filter);
  __syncthreads();
  ends.put_d_filter(tile.gather());
}

inline const char* start(void (*kernel)(Call), int shared_bytes, const Arguments& arguments) {
  const Call call(arguments);
  return launch(arguments.queue, kernel, call.blocks, kThreads, shared_bytes, call);
}

SSM_EXPORT const char* fft_conv_forward(const Arguments* arguments) {
  return start(fft_forward<Samples>, sizeof(TileShared), *arguments);
}

SSM_EXPORT const char* fft_conv_backward(const Arguments* arguments) {
  return start(fft_backward<Samples>, sizeof(BackwardShared), *arguments);
}

SSM_EXPORT const char* fft_conv_forward_core(const Arguments* arguments) {
  return start(fft_forward<Points>, sizeof(TileShared), *arguments);
}

SSM_EXPORT const char* fft_conv_backward_core(const Arguments* arguments) {
  return start(fft_backward<Points>, sizeof(BackwardShared), *arguments);
}

// For bench/ to report.
SSM_EXPORT void fft_conv_shared_bytes(const void*, int64_t* answers) {
  answers[0] = sizeof(TileShared), answers[1] = sizeof(BackwardShared);
}

}  // namespace ssm::fft_conv
