// How the selective scan is divided between threads, and the order in which a thread walks its share.
#pragma once

#include <numeric>

#include "prefetch.h"
#include "selective_tokens.h"

namespace ssm::selective {

// A block of one group's tiles, in a range of batch rows.
struct Task {
  int64_t row_part, block, first_row, end_row, first_channel, end_channel, tiles;
};

template <class Lanes>
struct Division {
  int64_t threads, group_tiles, blocks, row_parts;

  // A block has at least `fewest_channels` if its group does.
  Division(const Problem& p, int64_t fewest_channels)
      : threads(useful_threads(p.threads, p.batch * p.channels * p.length * (p.state + 4) / 16)),
        group_tiles(ceil_div(p.group_channels(), Lanes::kTileChannels)),
        p_(p) {
    const int64_t most_channels =
        std::min(kBlockChannels, kBlockStates / std::max<int64_t>(p.channel_floats(), 1));
    const int64_t most_blocks =
        std::max<int64_t>(std::min(group_tiles, p.group_channels() / fewest_channels), 1);
    blocks = std::clamp<int64_t>(ceil_div(p.group_channels(), std::max<int64_t>(most_channels, 1)), 1,
                                 most_blocks);
    // Rows are shared out as far as that is even, and blocks make up the rest.
    row_parts = p.batch >= 8 * threads ? threads : std::gcd(p.batch, threads);
    const int64_t ways = threads / row_parts, multiple = ways / std::gcd(ways, p.groups);
    blocks = std::min(ceil_div(blocks, multiple) * multiple, most_blocks);
    if (p.groups * blocks < ways) row_parts = std::min(p.batch, threads);
    row_parts = std::max<int64_t>(row_parts, 1);
    threads = std::min(threads, tasks());
  }

  int64_t block_tiles() const { return ceil_div(group_tiles, blocks); }

  // Runs body(thread, task) for every task.
  template <class Body>
  void run(const Body& body) const {
    parallel_for(threads, threads, [&](int64_t thread) {
      for (int64_t i = tasks() * thread / threads; i < tasks() * (thread + 1) / threads; ++i)
        body(thread, task(i));
    });
  }

 private:
  // A block's states have to stay in the second-level cache, and its channels' memory pages in the TLB.
  static constexpr int64_t kBlockStates = 32768, kBlockChannels = 512;
  const Problem& p_;

  int64_t tasks() const { return row_parts * p_.groups * blocks; }

  Task task(int64_t index) const {
    const int64_t block = index % blocks, group = index / blocks % p_.groups,
                  part = index / blocks / p_.groups;
    const int64_t first_tile = group_tiles * block / blocks, end_tile = group_tiles * (block + 1) / blocks;
    const auto channel = [&](int64_t tile) {
      return group * p_.group_channels() + std::min(tile * Lanes::kTileChannels, p_.group_channels());
    };
    return {part,
            block,
            p_.batch * part / row_parts,
            p_.batch * (part + 1) / row_parts,
            channel(first_tile),
            channel(end_tile),
            end_tile - first_tile};
  }
};

// A thread visits each tile of its block in one chunk before it takes the next chunk.
template <class Lanes>
struct Route {
  const Problem& p;
  const Task& task;
  bool descending;  // in time

  Patch tile(int64_t row, int64_t index) const {
    const int64_t channel = task.first_channel + index * Lanes::kTileChannels;
    return {row, channel, std::min(Lanes::kTileChannels, task.end_channel - channel), 0, 0};
  }

  Patch patch(int64_t row, int64_t visit, int64_t index) const {
    Patch at = tile(row, index);
    at.time = (descending ? p.chunks() - 1 - visit : visit) * kChunkSteps;
    at.steps = std::min(kChunkSteps, p.length - at.time);
    return at;
  }

  // Queues the following patch's part of `sequences`, its checkpoint, and its coefficients if they are new.
  void look_ahead(int64_t row, int64_t visit, int64_t index, Sequences sequences,
                  CoefficientTensors coefficients, PrefetchQueue& queue, float* checkpoints) const {
    queue.clear();
    if (++index == task.tiles) index = 0, ++visit;
    if (visit == p.chunks()) visit = 0, ++row;
    if (row == task.end_row) return;
    const Patch next = patch(row, visit, index);
    queue_patch(p, next, sequences, index == 0 ? coefficients : CoefficientTensors{}, descending, queue);
    const int64_t order = descending == bool(p.reverse) ? visit : p.chunks() - 1 - visit;
    if (float* state = p.state_before(order, checkpoints, next))
      queue.add(
          {reinterpret_cast<char*>(state), DType::kFloat32, 1, next.channels * p.channel_floats(), 0, 1},
          false);
  }
};

// Calls body(count, first) on runs of slots that cover `slots`: of `Most` as far as possible, then of fewer.
// With no slots there is one empty run, to carry the work for each token.
template <int Most, class Body>
SSM_INLINE void in_runs(int64_t slots, const Body& body, int64_t first = 0) {
  for (; first + Most <= slots; first += Most) body(std::integral_constant<int, Most>{}, first);
  if constexpr (Most > 1)
    in_runs<Most / 2>(slots, body, first);
  else if (slots == 0)
    body(std::integral_constant<int, 0>{}, 0);
}

// As many slots as leave room in the registers, given the vectors that each one keeps there.
template <class Number>
constexpr int slots_in_a_run(int kept_numbers) {
  return std::max<int>(kVectorRegisters / 2 / kept_numbers / (sizeof(Number) / sizeof(Floats)), 1);
}

}  // namespace ssm::selective
