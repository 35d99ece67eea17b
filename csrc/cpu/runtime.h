// What every CPU kernel needs from the system: threads, the floating-point mode and cheap fresh memory.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <exception>
#include <memory>
#include <new>
#include <vector>

#ifndef _OPENMP
#include <future>
#endif
#ifdef __SSE__
#include <xmmintrin.h>
#endif

#define SSM_EXPORT extern "C" __attribute__((visibility("default")))

namespace ssm {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// A decaying state passes through subnormal numbers, which many x86 cores handle a hundred times slower.
class FlushSubnormals {
#ifdef __SSE__
  const unsigned saved_ = _mm_getcsr();

 public:
  FlushSubnormals() { _mm_setcsr(saved_ | 0x8040); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }
#endif
};

// How many of `available` threads repay their start on `elements` units of a few nanoseconds or less.
inline int64_t useful_threads(int64_t available, int64_t elements) {
#ifdef _OPENMP
  constexpr int64_t kElementsPerThread = 4096;  // torch's pool is already awake
#else
  constexpr int64_t kElementsPerThread = 131072;
#endif
  return std::clamp<int64_t>(elements / kElementsPerThread, 1, available);
}

// Runs body(task) for each task below `tasks`. The body must not throw, and its result must not depend on
// which thread runs it.
template <class Body>
void parallel_for(int64_t threads, int64_t tasks, const Body& body) {
  threads = std::max<int64_t>(1, std::min(threads, tasks));
  // Fixed shares keep traffic sequential, and leave a small input in the cache that the backward pass reads.
  const auto work = [&](int64_t share) {
    [[maybe_unused]] const FlushSubnormals flush;
    for (int64_t task = tasks * share / threads; task < tasks * (share + 1) / threads; ++task) body(task);
  };
  // Also keeps a forked data-loader worker, which has one thread, out of its parent's dead OpenMP pool.
  if (threads == 1) return work(0);
#ifdef _OPENMP
#pragma omp parallel for num_threads(threads) schedule(static, 1)
  for (int64_t share = 0; share < threads; ++share) work(share);
#else
  std::vector<std::future<void>> helpers;
  for (int64_t share = 1; share < threads; ++share)
    helpers.push_back(std::async(std::launch::async, work, share));
  work(0);
#endif
}

// A large tensor arrives as unmapped memory, and faulting it in 4 KB at a time takes longer than the scan.
inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  if (bytes < int64_t{2 * kHugePage}) return;
  const uintptr_t start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = (start + kHugePage - 1) & -kHugePage, last = (start + bytes) & -kHugePage;
  madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

// An uninitialised array that is aligned for vectors, and converts to a pointer.
template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t count) : data_(static_cast<T*>(operator new(count * sizeof(T), kAlignment))) {
    prefer_huge_pages(data_, count * sizeof(T));
  }
  Scratch(const Scratch&) = delete;
  ~Scratch() { operator delete(data_, kAlignment); }

  operator T*() const { return data_; }

 private:
  static constexpr std::align_val_t kAlignment{64};
  T* const data_;
};

// Working memory is made before the threads start, because they must not throw.
template <class T, class... Arguments>
std::vector<std::unique_ptr<T>> one_for_each_thread(int64_t threads, const Arguments&... arguments) {
  std::vector<std::unique_ptr<T>> all(threads);
  for (std::unique_ptr<T>& one : all) one = std::make_unique<T>(arguments...);
  return all;
}

// The status of an exported function: 0, or 1 if memory or threads ran out. No exception may cross into
// Python.
template <class Body>
int status_of(const Body& body) {
  try {
    body();
    return 0;
  } catch (const std::exception&) {
    return 1;
  }
}

}  // namespace ssm
