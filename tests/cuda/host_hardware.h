// csrc/cuda/hardware.h and CUDA's built-ins on a CPU. Given to gcc by -include, it makes the kernels plain
// C++.
//
// Shared memory is NaN as a block starts and once it ends, and so is the target of an asynchronous copy until
// its thread waits for it.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <mutex>
#include <vector>

#include "../../csrc/cuda/hardware.h"
#include "host_threads.h"

#define SSM_INLINE inline
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)

struct alignas(8) float2 {
  float x, y;
};

struct alignas(16) float4 {
  float x, y, z, w;
};

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

using std::max;
using std::min;

namespace host {

struct Copy {
  void* target;
  const void* source;
  int bytes, room;
};

inline std::vector<Copy> copies[kMostThreads];
inline std::vector<uint4> shared[kMostBlocks];
inline std::mutex device_lock;

inline void start_copy(void* target, const void* source, int bytes, int room) {
  require(0 <= bytes && bytes <= room, "a copy has a bad size");
  require((reinterpret_cast<uintptr_t>(target) | reinterpret_cast<uintptr_t>(source)) % room == 0,
          "a copy is misaligned");
  std::memset(target, 0xff, room);
  copies[threadIdx.x].push_back({target, source, bytes, room});
}

// Offers a value to the warp, and returns what all its lanes offered. Two sets take turns, because a lane may
// make its next offer before the others have read this one.
inline const float* offer(float value) {
  static float offers[2][kMostThreads];
  static bool turns[kMostThreads];
  float* const set = offers[turns[threadIdx.x] ^= 1];
  set[threadIdx.x] = value;
  wait_for(Wait::kWarp);
  return set + threadIdx.x / kWarpSize * kWarpSize;
}

// The float nearest to zero within `units` in the last place of `exact`. Subnormal results become zero.
inline float approximate(double exact, int units) {
  float result = exact;
  if (!std::isnormal(result)) return std::isfinite(result) ? 0.0f * result : result;
  for (int i = std::abs(result) < std::abs(exact); i < units; ++i) result = std::nextafter(result, 0.0f);
  return result;
}

template <class To, class From>
To same_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

inline uint32_t to_float16(float x) { return same_bits<uint16_t>(static_cast<_Float16>(x)); }

inline uint32_t to_bfloat16(float x) {
  const auto bits = same_bits<uint32_t>(x);
  return std::isnan(x) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

}  // namespace host

inline void __syncthreads() { host::wait_for(host::Wait::kBlock); }
inline void __syncwarp() { host::wait_for(host::Wait::kWarp); }
inline float __uint_as_float(uint32_t bits) { return host::same_bits<float>(bits); }
inline void sincospif(float half_turns, float* sine, float* cosine) {
  *sine = host::approximate(std::sin(M_PI * half_turns), 1);
  *cosine = host::approximate(std::cos(M_PI * half_turns), 1);
}
inline float __shfl_sync(unsigned, float value, int lane) {
  return host::offer(value)[lane % host::kWarpSize];
}
inline float __shfl_xor_sync(unsigned all, float value, int bits) {
  return __shfl_sync(all, value, threadIdx.x ^ bits);
}

inline unsigned __ballot_sync(unsigned, bool vote) {
  const float* votes = host::offer(vote);
  unsigned bits = 0;
  for (int lane = 0; lane < host::kWarpSize; ++lane) bits |= unsigned{votes[lane] != 0} << lane;
  return bits;
}

namespace ssm {

// PTX allows these two errors of 2 and 1 units in the last place. Here they add up from step to step.
inline float exp2(float x) { return x == 0 ? 1 : host::approximate(std::exp2(double{x}), 2); }
inline float reciprocal(float x) { return x == 1 ? 1 : host::approximate(1.0 / x, 1); }
inline float from_float16(uint16_t bits) { return host::same_bits<_Float16>(bits); }
inline uint32_t to_float16_pair(float low, float high) {
  return host::to_float16(low) | host::to_float16(high) << 16;
}
inline uint32_t to_bfloat16_pair(float low, float high) {
  return host::to_bfloat16(low) | host::to_bfloat16(high) << 16;
}

inline char* shared_memory(int rank = blockIdx.x - host::first_block) {
  return reinterpret_cast<char*>(host::shared[rank].data());
}

constexpr bool kHasClusters = true;

inline void sync_cluster() { host::wait_for(host::Wait::kCluster); }

inline float2* in_block(float2* shared, int rank) {
  host::require(rank * host::block_threads < host::cluster_threads, "the cluster has no such block");
  return reinterpret_cast<float2*>(shared_memory(rank) + (reinterpret_cast<char*>(shared) - shared_memory()));
}

template <class Integer>
Integer pinned(Integer value) {
  return value;
}

template <class Value>
void store_if(int wanted, int64_t address, Value value) {
  if (wanted) *reinterpret_cast<Value*>(address) = value;
}

template <class Word>
uint32_t load_or_zero(int wanted, int64_t address) {
  return wanted ? *reinterpret_cast<const Word*>(address) : 0;
}

inline float2 load_point_or_zero(int wanted, int64_t address) {
  return wanted ? *reinterpret_cast<const float2*>(address) : float2{};
}

// Reads a byte, for AddressSanitizer.
inline void prefetch_if(int wanted, int64_t address) {
  if (wanted) static_cast<void>(char{*reinterpret_cast<const volatile char*>(address)});
}

inline void copy_granule(void* target, int64_t source, int bytes, bool wanted = true) {
  if (wanted) host::start_copy(target, reinterpret_cast<const void*>(source), bytes, 16);
}

inline void copy_float(float* target, int64_t source, bool present) {
  host::start_copy(target, reinterpret_cast<const void*>(source), present ? 4 : 0, 4);
}

inline void wait_for_copies() {
  for (const host::Copy& copy : host::copies[threadIdx.x]) {
    std::memset(copy.target, 0, copy.room);
    if (copy.bytes) std::memcpy(copy.target, copy.source, copy.bytes);
  }
  host::copies[threadIdx.x].clear();
}

template <class Call>
const char* probe(Queue, void (*)(Call)) {
  return nullptr;
}

template <class Call>
const char* probe_clusters(Queue, void (*)(Call), int, int, int) {
  return nullptr;
}

// The stream names the order of the threads: 0 up, 1 down, and 2 for blocks that alternate.
template <class Call>
const char* launch(Queue queue, void (*kernel)(Call), int64_t blocks, int threads, int shared_bytes,
                   Call call, int cluster_blocks = 1) {
  if (blocks < 1 || blocks > INT32_MAX || shared_bytes > 99 << 10) return "invalid configuration argument";
  if (cluster_blocks > host::kMostBlocks || blocks % cluster_blocks) return "invalid cluster size";
  const std::lock_guard guard(host::device_lock);
  const auto order = reinterpret_cast<uintptr_t>(queue.stream);
  const auto spoil_shared_in_turn = [&](int turn) {
    if (shared_bytes && host::running % threads == turn) std::memset(shared_memory(), 0xff, shared_bytes);
  };
  host::thread_body = [&] {
    spoil_shared_in_turn(0);
    kernel(call);
    host::require(host::copies[threadIdx.x].empty(), "a copy outlives its thread");
    spoil_shared_in_turn(threads - 1);
  };
  // Of the exact size, for AddressSanitizer.
  for (int rank = 0; rank < cluster_blocks; ++rank)
    host::shared[rank] = std::vector<uint4>(shared_bytes / sizeof(uint4));
  for (int64_t cluster = 0; cluster < blocks / cluster_blocks; ++cluster) {
    host::run_cluster(cluster * cluster_blocks, cluster_blocks, threads, order == 2 ? cluster % 2 : order);
  }
  return nullptr;
}

}  // namespace ssm
