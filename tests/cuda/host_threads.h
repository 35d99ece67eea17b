// Runs a CUDA block, or a cluster of them, on one CPU thread, with a coroutine for each of its threads.
//
// The schedule is as unkind as CUDA allows. A thread runs until it must wait, a warp until it must wait for
// the block, and a block until it must wait for the cluster, so a missing barrier shows as a wrong result in
// one of the two orders.
#pragma once

#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <functional>

struct Index {
  unsigned x;
};
inline Index threadIdx, blockIdx;

namespace host {

inline void require(bool condition, const char* complaint) {
  if (condition) return;
  std::fprintf(stderr, "block %u, thread %u: %s\n", blockIdx.x, threadIdx.x, complaint);
  std::abort();
}

enum class Wait { kWarp, kBlock, kCluster, kEnd };

struct Coroutine {
  void* resume_at[5];
  Wait wait;
  bool started;
};

constexpr int kWarpSize = 32, kMostThreads = 256, kMostBlocks = 8, kStackBytes = 128 << 10;

// Coroutines are numbered in the order in which they run. The last one is the caller of `run_cluster`.
constexpr int kCaller = kMostThreads * kMostBlocks;
inline Coroutine coroutines[kCaller + 1];
inline int running, block_threads, cluster_threads, first_block;
inline bool descending;
inline std::function<void()> thread_body;

inline void wait_for(Wait wait);

inline void run_threads_forever() {
  for (;;) {
    thread_body();
    wait_for(Wait::kEnd);
  }
}

// swapcontext makes a system call, so ucontext only starts a coroutine. The sanitizers would take these jumps
// for the end of a stack frame.
[[gnu::noipa, gnu::no_sanitize("address", "undefined")]] inline void resume(int index) {
  if (coroutines[index].started) __builtin_longjmp(coroutines[index].resume_at, 1);
  alignas(64) static char stacks[kCaller][kStackBytes];
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack.ss_sp = stacks[index], start.uc_stack.ss_size = kStackBytes;
  makecontext(&start, run_threads_forever, 0);
  setcontext(&start);
}

[[gnu::noipa, gnu::no_sanitize("address", "undefined")]] inline void switch_to(int index) {
  Coroutine& own = coroutines[running];
  own.started = true;
  running = index;
  const int thread = descending ? cluster_threads - 1 - index : index;
  threadIdx.x = thread % block_threads, blockIdx.x = first_block + thread / block_threads;
  if (!__builtin_setjmp(own.resume_at)) resume(index);
}

inline void wait_for(Wait wait) {
  coroutines[running].wait = wait;
  const int together = wait == Wait::kWarp    ? kWarpSize
                       : wait == Wait::kBlock ? block_threads
                                              : cluster_threads;
  const int rank = running % together;
  if (rank) require(coroutines[running - 1].wait == wait, "threads disagree about a barrier");
  if (rank + 1 < together) return switch_to(running + 1);
  switch_to(wait == Wait::kEnd ? kCaller : running - rank);
}

inline void run_cluster(int first, int blocks, int threads, bool in_descending_order) {
  require(threads % kWarpSize == 0 && threads <= kMostThreads, "a block must be a few whole warps");
  first_block = first, block_threads = threads, cluster_threads = blocks * threads;
  descending = in_descending_order, running = kCaller;
  switch_to(0);
}

}  // namespace host
