// Runs a CUDA block on one CPU thread, with a coroutine for each of its threads.
//
// The schedule is as unkind as CUDA allows. A thread runs until it must wait, and a warp runs until it must
// wait for the block, so a missing barrier shows as a wrong result in one of the two orders.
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

enum class Wait { kWarp, kBlock, kEnd };

struct Coroutine {
  void* resume_at[5];
  Wait wait;
  bool started;
};

constexpr int kWarpSize = 32, kMostThreads = 256, kStackBytes = 128 << 10;

// Coroutines are numbered in the order in which they run. The last one is the caller of `run_block`.
inline Coroutine coroutines[kMostThreads + 1];
inline int running, block_threads;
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
  alignas(64) static char stacks[kMostThreads][kStackBytes];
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
  threadIdx.x = descending ? block_threads - 1 - index : index;
  if (!__builtin_setjmp(own.resume_at)) resume(index);
}

inline void wait_for(Wait wait) {
  coroutines[running].wait = wait;
  const int lane = running % kWarpSize;
  if (lane || (running && wait != Wait::kWarp)) {
    require(coroutines[running - 1].wait == wait, "threads disagree about a barrier");
  }
  if (wait == Wait::kWarp && lane == kWarpSize - 1) return switch_to(running - lane);
  if (running + 1 < block_threads) return switch_to(running + 1);
  switch_to(wait == Wait::kEnd ? kMostThreads : 0);
}

inline void run_block(int threads, bool in_descending_order) {
  require(threads % kWarpSize == 0 && threads <= kMostThreads, "a block must be a few whole warps");
  block_threads = threads, descending = in_descending_order, running = kMostThreads;
  switch_to(0);
}

}  // namespace host
