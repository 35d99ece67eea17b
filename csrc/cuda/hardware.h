// All that the kernels ask of the GPU and its runtime. tests/cuda/host_hardware.h offers the same on a CPU.
#pragma once

#include <cstdint>

namespace ssm {

// Where a call runs, as ssmkernels/backends/cuda.py packs it.
struct Queue {
  int64_t device;
  void* stream;
};

}  // namespace ssm

#ifdef __CUDACC__

#define SSM_INLINE __device__ __forceinline__

namespace ssm {

SSM_INLINE float exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

SSM_INLINE float reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

SSM_INLINE float from_float16(uint16_t bits) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(bits));
  return result;
}

SSM_INLINE uint32_t to_float16_pair(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

SSM_INLINE uint32_t to_bfloat16_pair(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

SSM_INLINE char* shared_memory() {
  extern __shared__ float4 memory[];
  return reinterpret_cast<char*>(memory);
}

// Hides how a value was made, so that the compiler keeps it instead of making it again at each use.
SSM_INLINE int pinned(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

SSM_INLINE int64_t pinned(int64_t value) {
  asm volatile("" : "+l"(value));
  return value;
}

// Stores to global memory. As plain C++, each of these becomes a branch around its own address arithmetic.
SSM_INLINE void store_if(int wanted, int64_t address, float value) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.f32 [%1], %2; }" ::"r"(wanted),
               "l"(address), "f"(value));
}

SSM_INLINE void store_if(int wanted, int64_t address, uint16_t value) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.b16 [%1], %2; }" ::"r"(wanted),
               "l"(address), "h"(value));
}

SSM_INLINE void store_if(int wanted, int64_t address, uint32_t value) {
  store_if(wanted, address, __uint_as_float(value));
}

SSM_INLINE void store_if(int wanted, int64_t address, float2 value) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.f32 [%1], {%2, %3}; }" ::"r"(wanted),
               "l"(address), "f"(value.x), "f"(value.y));
}

// Loads from global memory, for the same reason. A `Word` has 2 or 4 bytes.
template <class Word>
SSM_INLINE uint32_t load_or_zero(int wanted, int64_t address) {
  uint32_t word = 0;
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p ld.global.u%3 %0, [%2]; }"
               : "+r"(word)
               : "r"(wanted), "l"(address), "n"(8 * sizeof(Word)));
  return word;
}

SSM_INLINE float2 load_point_or_zero(int wanted, int64_t address) {
  float2 point = {0.0f, 0.0f};
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.v2.f32 {%0, %1}, [%3]; }"
               : "+f"(point.x), "+f"(point.y)
               : "r"(wanted), "l"(address));
  return point;
}

SSM_INLINE void prefetch_if(int wanted, int64_t address) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p prefetch.global.L2 [%1]; }" ::"r"(wanted),
               "l"(address));
}

// Starts to fill 16 aligned bytes of shared memory with `bytes` from `source`, and zeros after them. L2 takes
// the whole 128-byte line, whose rest the next chunks of a time-last tensor will want.
SSM_INLINE void copy_granule(void* target, int64_t source, int bytes, bool wanted = true) {
  const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(target));
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %3, 0; @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2; }" ::
          "r"(address),
      "l"(source), "r"(bytes), "r"(int{wanted})
      : "memory");
}

// Starts to fill a float of shared memory from `source`, or else with zero.
SSM_INLINE void copy_float(float* target, int64_t source, bool present) {
  const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(target));
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(address), "l"(source),
               "r"(present ? 4 : 0)
               : "memory");
}

// Waits for this thread's copies. Other threads see them after a barrier.
SSM_INLINE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// The blocks of a cluster run at the same time, and can reach each other's shared memory.
#if __CUDA_ARCH__ >= 900
constexpr bool kHasClusters = true;

SSM_INLINE void sync_cluster() { __cluster_barrier_arrive(), __cluster_barrier_wait(); }

// Volatile, or the compiler keeps a pointer to every block in registers.
SSM_INLINE float2* in_block(float2* shared, int rank) {
  float2* remote;
  asm volatile("mapa.u64 %0, %1, %2;" : "=l"(remote) : "l"(shared), "r"(rank));
  return remote;
}
#else
constexpr bool kHasClusters = false;

SSM_INLINE void sync_cluster() { __trap(); }
SSM_INLINE float2* in_block(float2*, int) { return nullptr; }
#endif

// Null for success. Forgets the error, which would otherwise be blamed on the next launch.
inline const char* describe(cudaError_t status) {
  return status == cudaSuccess ? nullptr : (cudaGetLastError(), cudaGetErrorString(status));
}

// Why the device cannot run `kernel`, or null if it can.
template <class Call>
const char* probe(Queue queue, void (*kernel)(Call)) {
  if (const char* error = describe(cudaSetDevice(queue.device))) return error;
  cudaFuncAttributes attributes;
  return describe(cudaFuncGetAttributes(&attributes, kernel));
}

// Why the device will not give `kernel` its shared memory, or null.
template <class Call>
const char* prepare(Queue queue, void (*kernel)(Call), int shared_bytes) {
  constexpr int kSharedWithoutAsking = 48 << 10, kSharedOnEveryCard = 99 << 10;
  // On a thread where torch has launched nothing yet, no context is current.
  if (const char* error = describe(cudaSetDevice(queue.device))) return error;
  if (shared_bytes <= kSharedWithoutAsking) return nullptr;
  // Always the same limit, so that no thread lowers it under another's launch.
  return describe(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedOnEveryCard));
}

struct Grid : cudaLaunchConfig_t {
  cudaLaunchAttribute cluster{};

  Grid(Queue queue, int blocks, int threads, int shared_bytes, int cluster_blocks) : cudaLaunchConfig_t{} {
    gridDim = dim3(blocks), blockDim = dim3(threads), dynamicSmemBytes = shared_bytes;
    stream = static_cast<cudaStream_t>(queue.stream);
    if (cluster_blocks == 1) return;
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim.x = cluster_blocks, cluster.val.clusterDim.y = cluster.val.clusterDim.z = 1;
    attrs = &cluster, numAttrs = 1;
  }
};

// Why the device cannot run `kernel` in clusters of `blocks`, or null if it can.
template <class Call>
const char* probe_clusters(Queue queue, void (*kernel)(Call), int threads, int shared_bytes, int blocks) {
  if (const char* error = prepare(queue, kernel, shared_bytes)) return error;
  cudaFuncAttributes attributes;
  if (const char* error = describe(cudaFuncGetAttributes(&attributes, kernel))) return error;
  // A newer card may be running the PTX of an architecture that has none.
  if (attributes.ptxVersion < 90) return "its code was compiled without clusters";
  const Grid grid(queue, blocks, threads, shared_bytes, blocks);
  int clusters = 0;
  if (const char* error = describe(cudaOccupancyMaxActiveClusters(&clusters, kernel, &grid))) return error;
  return clusters ? nullptr : "no cluster fits";
}

// Why the launch failed, or null.
template <class Call>
const char* launch(Queue queue, void (*kernel)(Call), int64_t blocks, int threads, int shared_bytes,
                   Call call, int cluster_blocks = 1) {
  if (blocks > INT32_MAX) return "it needs more than 2^31 blocks";
  if (const char* error = prepare(queue, kernel, shared_bytes)) return error;
  const Grid grid(queue, blocks, threads, shared_bytes, cluster_blocks);
  void* arguments[] = {&call};
  return describe(cudaLaunchKernelExC(&grid, reinterpret_cast<const void*>(kernel), arguments));
}

}  // namespace ssm

#endif
