// The long convolution, with capitals for spectra:
//
//   Y = K·U      out = y·silu(gate)
//   dY = spectrum of d_out·silu(gate)      dU = conj(K)·dY      dK = Σ conj(U)·dY
//
// A block walks a run of items. Each thread keeps its 16 frequencies of K and of dK in registers throughout,
// so the sum has a fixed order. The `Ends` are the caller's tensors, or the workspace of a long transform.
#include <type_traits>

#include "fft_cluster.h"
#include "fft_points.h"
#include "fft_samples.h"

namespace ssm::fft_conv {

constexpr int kResidentBlocks = 2;

// A thread's frequencies, of which the first `kPairs` pairs wait in shared memory and the rest in registers.
template <int kPairs>
class Kept {
 public:
  using Shared = float4[kPairs][kThreads];

  SSM_INLINE explicit Kept(Shared& shared) : shared_(shared) {}

  SSM_INLINE void put(const Column& x) {
    registers_ = x;
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) put_pair(shared_[pair][threadIdx.x], x, pair);
  }

  SSM_INLINE Column get() const {
    Column x = registers_;
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) take_pair(shared_[pair][threadIdx.x], x, pair);
    return x;
  }

 private:
  Shared& shared_;
  Column registers_{};
};

// All of K in registers would spill. With more of it in a lone block's memory, an A100 would hold only one.
template <class Tile>
using KeptFilter = Kept<std::is_same_v<Tile, ClusterTile> ? 5 : 2>;
using KeptInput = Kept<kSlots / 2>;

template <class Tile>
struct BackwardShared : Tile::Shared {
  typename KeptFilter<Tile>::Shared filter;
  KeptInput::Shared input;
  unsigned run;  // which only the last store needs, and the loop before it has no register for
};

SSM_INLINE Column product(const Column& a, const Column& b) {
  Column result;
#pragma unroll
  for (int i = 0; i < kSlots; ++i) result[i] = a[i] * b[i];
  return result;
}

template <class Tile>
SSM_INLINE Column spectrum_of(const Tile& tile, const Column& x) {
  tile.scatter(x);
  const Column spectrum = tile.spectrum();
  tile.release();
  return spectrum;
}

template <class Ends, class Tile>
static __global__ void __launch_bounds__(kThreads, kResidentBlocks)
    fft_forward(const __grid_constant__ Call call) {
  if (!Tile::kIsCompiled) return;
  const Place place(call, Tile::width(call));
  const Ends ends(call, place);
  Item item = place.first_item;
  ends.prefetch(item, false);
  const Tile tile(*reinterpret_cast<typename Tile::Shared*>(shared_memory()), call, place);
  const Column filter = spectrum_of(tile, ends.filter());

  for (unsigned left = place.items; left; --left, item = following(call, item)) {
    const Column u = ends.input(item);
    if (left > 1) ends.prefetch(following(call, item), false);
    tile.scatter(u);
    if (tile.is_busy()) tile.put_spectrum(product(filter, tile.spectrum()));
    const auto gate = ends.fetch_gate(item);
    ends.put_output(item, tile.gather(), gate);
  }
  tile.release();
}

// Without `d_gate` it leaves out y, and without `d_u` all that follows y. A row of several windows needs one
// launch of each kind, because y takes samples from before a window and the other gradients from after it.
template <class Ends, class Tile>
static __global__ void __launch_bounds__(kThreads, kResidentBlocks)
    fft_backward(const __grid_constant__ Call call) {
  if (!Tile::kIsCompiled) return;
  const Place place(call, Tile::width(call));
  const Ends ends(call, place);
  Item item = place.first_item;
  ends.prefetch(item, true);
  auto& shared = *reinterpret_cast<BackwardShared<Tile>*>(shared_memory());
  if (threadIdx.x == 0) shared.run = place.run;
  const Tile tile(shared, call, place);
  KeptFilter<Tile> kept_filter(shared.filter);
  KeptInput kept_input(shared.input);
  kept_filter.put(spectrum_of(tile, ends.filter()));
  Column d_filter{};

  for (unsigned left = place.items; left; --left, item = following(call, item)) {
    const Column u = ends.input(item);
    if (left > 1) ends.prefetch(following(call, item), true);
    tile.scatter(u);
    if (tile.is_busy()) {
      const Column spectrum = tile.spectrum();
      kept_input.put(spectrum);
      if (call.d_gate.address) tile.put_spectrum(product(kept_filter.get(), spectrum));
    }
    if (!call.d_gate.address) tile.release();
    const Column d_y = call.d_gate.address ? ends.d_y(item, tile.gather()) : ends.d_y(item);
    if (!call.d_u.address) continue;

    tile.scatter(d_y);
    if (tile.is_busy()) {
      Column spectrum = tile.spectrum();
      const Column input = kept_input.get(), filter = kept_filter.get();
#pragma unroll
      for (int i = 0; i < kSlots; ++i) {
        d_filter[i] = mul_add(conj(input[i]), spectrum[i], d_filter[i]);
        spectrum[i] = conj_mul(filter[i], spectrum[i]);
      }
      tile.put_spectrum(spectrum);
    }
    ends.put_d_input(item, tile.gather());
  }

  if (call.d_u.address) {
    tile.release();
    tile.put_spectrum(d_filter);
    ends.put_d_filter(shared.run, tile.gather());
  }
  tile.release();
}

using WholeTile = BlockTile<AllRadices, true>;
using CoreTile = BlockTile<CoreRadices, false>;

template <class Ends, class Tile>
const char* start(const Arguments& arguments) {
  const Call call(arguments);
  const bool backward = call.d_u.address || call.d_gate.address;
  const auto kernel = backward ? fft_backward<Ends, Tile> : fft_forward<Ends, Tile>;
  const int shared_bytes = backward ? sizeof(BackwardShared<Tile>) : sizeof(typename Tile::Shared);
  return launch(arguments.queue, kernel, call.blocks, kThreads, shared_bytes, call, call.width.groups);
}

SSM_EXPORT const char* fft_conv_blocks(const Arguments* arguments) {
  return start<Samples, WholeTile>(*arguments);
}

SSM_EXPORT const char* fft_conv_clusters(const Arguments* arguments) {
  return start<Samples, ClusterTile>(*arguments);
}

SSM_EXPORT const char* fft_conv_core(const Arguments* arguments) {
  return start<Points, CoreTile>(*arguments);
}

// Why the device cannot run every size of cluster, or null if it can.
SSM_EXPORT const char* fft_conv_probe_clusters(const Queue* queue) {
  const char* error = nullptr;
  ClusterSizes::on_host([&](int blocks) {
    const int shared_bytes = sizeof(BackwardShared<ClusterTile>);
    if (!error)
      error = probe_clusters(*queue, fft_backward<Samples, ClusterTile>, kThreads, shared_bytes, blocks);
  });
  return error;
}

// For bench/ to report: forward and backward, for a block alone and in a cluster.
SSM_EXPORT void fft_conv_shared_bytes(const void*, int64_t* answers) {
  answers[0] = sizeof(WholeTile::Shared), answers[1] = sizeof(BackwardShared<WholeTile>);
  answers[2] = sizeof(ClusterTile::Shared), answers[3] = sizeof(BackwardShared<ClusterTile>);
}

}  // namespace ssm::fft_conv
