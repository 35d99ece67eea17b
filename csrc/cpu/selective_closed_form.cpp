// At length 1 from a zero state:   out = (Δ·u·⟨B, C⟩ + D·u)·silu(z)
//
// A thread owns a range of batch rows. Rows take the place of steps, so the scan's own code does the work for
// each token, and one product stands in for the walk over the state.
#include "selective_sums.h"
#include "selective_tokens.h"

namespace ssm::selective {
namespace {

// So few rows are in work at once, and the next as many are fetched meanwhile.
constexpr int64_t kRows = 8;

void let_rows_be_steps(Sequence& tensor) { tensor.time_stride = tensor.batch_stride; }
void let_rows_be_steps(Coefficients& tensor) { tensor.time_stride = tensor.batch_stride; }

template <class... Tensors>
void let_rows_be_steps(Problem& p, Tensors&... others) {
  let_rows_be_steps(p.u), let_rows_be_steps(p.delta), let_rows_be_steps(p.z);
  let_rows_be_steps(p.B), let_rows_be_steps(p.C), (let_rows_be_steps(others), ...);
}

int64_t count_threads(const Problem& p) {
  const int64_t threads = useful_threads(p.threads, p.batch * (p.channels + p.groups * p.state) / 4);
  return std::clamp<int64_t>(p.batch, 1, threads);
}

// Calls body(thread, patch) for a chunk of rows in each group.
template <class Body>
void for_each_chunk(const Problem& p, int64_t threads, const Body& body) {
  parallel_for(threads, threads, [&](int64_t thread) {
    const int64_t end = p.batch * (thread + 1) / threads;
    for (int64_t row = p.batch * thread / threads; row < end; row += kRows) {
      for (int64_t group = 0; group < p.groups; ++group)
        body(thread,
             Patch{0, group * p.group_channels(), p.group_channels(), row, std::min(kRows, end - row)});
    }
  });
}

// Calls body(tile's number among all groups, patch) for each tile of a group's chunk.
template <class Body>
void for_each_tile(const Patch& chunk, const Body& body) {
  const int64_t tiles = ceil_div(chunk.channels, kLanes);
  for (int64_t tile = 0; tile < tiles; ++tile) {
    Patch at = chunk;
    at.channel += tile * kLanes, at.channels = std::min<int64_t>(kLanes, chunk.channels - tile * kLanes);
    body(chunk.channel / chunk.channels * tiles + tile, at);
  }
}

void look_ahead(const Problem& p, Patch chunk, Sequences sequences, CoefficientTensors coefficients,
                PrefetchQueue& queue) {
  chunk.time += chunk.steps, chunk.steps = std::min(kRows, p.batch - chunk.time);
  queue.clear();
  if (chunk.steps) queue_patch(p, chunk, sequences, coefficients, false, queue);
}

// B and C of one chunk, row by row, with their inner products.
struct Pairing {
  int64_t vectors;
  Scratch<Floats> B, C;
  float product[kRows];

  explicit Pairing(const Problem& p)
      : vectors(ceil_div(p.state, kLanes)), B(kRows * vectors), C(kRows * vectors) {}

  void read(const Problem& p, const Patch& chunk) {
    p.slice(p.B, chunk).transposed().read(B, vectors), p.slice(p.C, chunk).transposed().read(C, vectors);
    for (int64_t k = 0; k < chunk.steps; ++k) {
      Floats sum = {};
      for (int64_t i = k * vectors; i < (k + 1) * vectors; ++i) sum += B[i] * C[i];
      product[k] = sum_lanes(sum);
    }
  }
};

}  // namespace

void closed_form_forward(const ForwardCall& given) {
  ForwardCall call = given;
  const Problem& p = call.problem;
  let_rows_be_steps(call.problem, call.out);
  const int64_t threads = count_threads(p);
  const auto pairings = one_for_each_thread<Pairing>(threads, p);
  for_each_chunk(p, threads, [&](int64_t thread, const Patch& chunk) {
    Pairing& pairing = *pairings[thread];
    pairing.read(p, chunk);
    Tokens<ChannelLanes> tokens;
    PrefetchQueue queue;
    look_ahead(p, chunk, {&p.u, &p.delta, &p.z, &call.out}, {&p.B, &p.C}, queue);
    for_each_tile(chunk, [&](int64_t, const Patch& at) {
      tokens.open(call, at);
      for (int64_t k = 0; k < at.steps; ++k) queue.turn<3>(), tokens.begin(k);
      for (int64_t k = 0; k < at.steps; ++k) {
        tokens.y[k] = tokens.drive[k] * pairing.product[k];
        queue.turn<3>(), tokens.end(k);
      }
      tokens.close(call, at);
    });
  });
}

void closed_form_backward(const BackwardCall& given) {
  BackwardCall call = given;
  const Problem& p = call.problem;
  p.prepare_to_fill(call.d_B), p.prepare_to_fill(call.d_C);
  let_rows_be_steps(call.problem, call.d_out, call.d_u, call.d_delta, call.d_z, call.d_B, call.d_C);
  const int64_t threads = count_threads(p), tiles = p.groups * ceil_div(p.group_channels(), kLanes);
  const auto pairings = one_for_each_thread<Pairing>(threads, p);
  std::vector<ChannelSums> channel_sums(threads * tiles);

  for_each_chunk(p, threads, [&](int64_t thread, const Patch& chunk) {
    Pairing& pairing = *pairings[thread];
    pairing.read(p, chunk);
    TokensWithGradients<ChannelLanes> tokens;
    PrefetchQueue queue;
    look_ahead(p, chunk, {&p.u, &p.delta, &p.z, &call.d_out, &call.d_u, &call.d_delta, &call.d_z},
               {&p.B, &p.C, &call.d_B, &call.d_C}, queue);
    Floats d_product[kRows] = {};
    for_each_tile(chunk, [&](int64_t tile, const Patch& at) {
      tokens.open(call, at);
      for (int64_t k = 0; k < at.steps; ++k) queue.turn<6>(), tokens.begin(k);
      for (int64_t k = 0; k < at.steps; ++k) {
        tokens.y[k] = tokens.drive[k] * pairing.product[k];
        tokens.d_drive[k] = tokens.d_y[k] * pairing.product[k];
        d_product[k] += tokens.d_y[k] * tokens.drive[k];
        queue.turn<5>(), tokens.end(k);
      }
      tokens.close(call, at, channel_sums[thread * tiles + tile]);
    });
    for (int64_t k = 0; k < chunk.steps; ++k) {
      const float factor = sum_lanes(d_product[k]);
      for (int64_t i = k * pairing.vectors; i < (k + 1) * pairing.vectors; ++i)
        pairing.B[i] *= factor, pairing.C[i] *= factor;
    }
    p.slice(call.d_B, chunk).transposed().write(pairing.C, pairing.vectors);
    p.slice(call.d_C, chunk).transposed().write(pairing.B, pairing.vectors);
  });

  std::fill_n(call.d_A, p.channels * p.state, 0.0f);
  for (int64_t group = 0; group < p.groups; ++group) {
    for_each_tile({0, group * p.group_channels(), p.group_channels(), 0, 0}, [&](int64_t tile,
                                                                                 const Patch& at) {
      ChannelSums total = {};
      for (int64_t thread = 0; thread < threads; ++thread) total += channel_sums[thread * tiles + tile];
      total.store<ChannelLanes>(call.d_D ? call.d_D + at.channel : nullptr,
                                call.d_delta_bias ? call.d_delta_bias + at.channel : nullptr, at.channels);
    });
  }
}

}  // namespace ssm::selective
