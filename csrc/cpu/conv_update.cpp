// out[t] = activation(bias + Σ weight[k]·window[t + k]), where the window is the old samples and then x.
//
// Lanes are channels. A task owns a run of channels in one batch row, and copies their whole window to
// float32 before it writes to the state.
#include "conv_update.h"

#include "exp2.h"
// The formulas need the lane type's functions first.
#include "../math/activations.h"

namespace ssm {
namespace {

constexpr int64_t kMostChannels = 256, kScratchBytes = 24 << 10;

class Run {
  const ConvUpdate& p_;
  const int64_t vectors_, history_;  // A row of the scratch has `vectors_` vectors.
  Floats *const bias_, *const taps_, *const window_, *const out_;
  int64_t first_of_filter_ = -1;

 public:
  // Without a ring every sample that is kept moves, so all of them join the window.
  static int64_t history(const ConvUpdate& p) { return p.counts.data || p.slots == 0 ? p.width - 1 : p.kept; }
  static int64_t scratch_rows(const ConvUpdate& p) { return 1 + p.width + history(p) + 2 * p.length; }

  Run(const ConvUpdate& p, int64_t vectors, Floats* scratch)
      : p_(p),
        vectors_(vectors),
        history_(history(p)),
        bias_(scratch),
        taps_(bias_ + vectors),
        window_(taps_ + p.width * vectors),
        out_(window_ + (history_ + p.length) * vectors) {}

  void update(int64_t row, int64_t first) {
    const int64_t count = std::min(vectors_ * kLanes, p_.channels - first);
    const int64_t slot = slot_of(row, p_.indices, p_.slots);
    if (slot < 0) {
      std::fill_n(out_, p_.length * vectors_, Floats{});
    } else {
      if (std::exchange(first_of_filter_, first) != first) {
        read(p_.weight.rectangle(count, p_.width, first, 0), taps_);
        if (p_.bias.data) p_.bias.line(count, first).read(bias_, 0);
      }
      read(p_.x.rectangle(count, p_.length, row, first, 0), window_ + history_ * vectors_);
      if (p_.counts.data)
        turn_ring(slot, first, count, integer(p_.counts, row));
      else
        shift(p_.state.rectangle(count, p_.kept, slot, first, 0));
      const int64_t next_slot = row + 1 < p_.batch ? slot_of(row + 1, p_.indices, p_.slots) : -1;
      convolve(ceil_div(count, kLanes), p_.state.at(next_slot < 0 ? slot : next_slot, first, 0));
    }
    write(p_.out.rectangle(count, p_.length, row, first, 0), out_);
  }

 private:
  // The tensors have channels first, and the scratch has them last.
  void read(const Matrix& matrix, Floats* target) const { matrix.transposed().read(target, vectors_); }
  void write(const Matrix& matrix, const Floats* source) const {
    matrix.transposed().write(source, vectors_);
  }

  void shift(const Matrix& state) const {
    read(state, window_);
    write(state, window_ + p_.length * vectors_);
  }

  void turn_ring(int64_t slot, int64_t first, int64_t count, int64_t tokens_before) const {
    if (p_.kept == 0) return;
    // Calls move(part of the ring, row of the window) for the window's rows from `begin` to `end`.
    const auto each_part = [&](int64_t begin, int64_t end, const auto& move) {
      while (begin < end) {
        const int64_t place = (tokens_before % p_.kept + 2 * p_.kept + begin - history_) % p_.kept;
        const int64_t samples = std::min(end - begin, p_.kept - place);
        move(p_.state.rectangle(count, samples, slot, first, place), window_ + begin * vectors_);
        begin += samples;
      }
    };
    const int64_t end = history_ + p_.length;
    each_part(0, history_, [&](const Matrix& part, Floats* rows) { read(part, rows); });
    each_part(end - std::min(p_.length, p_.kept), end,
              [&](const Matrix& part, Floats* rows) { write(part, rows); });
  }

  // Meanwhile it asks for the next task's state, which lies too far on for the hardware to foresee.
  void convolve(int64_t used_vectors, const char* next_state) const {
    const int64_t bytes_of_vector =
        std::min<int64_t>(p_.state.strides[1], 8) * element_bytes(p_.state.dtype) * kLanes;
    const int64_t width = p_.width, stride = vectors_;
    const bool has_bias = p_.bias.data, use_silu = p_.silu;
    for (int64_t t = 0; t < p_.length; ++t) {
      const Floats* samples = window_ + (history_ - (width - 1) + t) * stride;
      for (int64_t i = 0; i < used_vectors; ++i) {
        for (int64_t byte = 0; byte < bytes_of_vector; byte += 64)
          __builtin_prefetch(next_state + i * bytes_of_vector + byte, 1);
        Floats sum = has_bias ? bias_[i] : Floats{};
        for (int64_t k = 0; k < width; ++k) sum += taps_[k * stride + i] * samples[k * stride + i];
        out_[t * stride + i] = use_silu ? silu(sum).value : sum;
      }
    }
  }
};

}  // namespace

void update(const ConvUpdate& p) {
  if (p.batch == 0 || p.channels == 0 || p.length == 0) return;
  const int64_t rows = Run::scratch_rows(p);
  const int64_t vectors =
      std::clamp<int64_t>(kScratchBytes / sizeof(Floats) / rows, 1, kMostChannels / kLanes);
  const int64_t runs = ceil_div(p.channels, vectors * kLanes), tasks = p.batch * runs;
  const int64_t threads = std::min(tasks, useful_threads(p.threads, p.batch * p.channels * p.length));
  const Scratch<Floats> scratch(threads * rows * vectors);
  parallel_for(threads, threads, [&](int64_t share) {
    Run run(p, vectors, scratch + share * rows * vectors);
    for (int64_t task = tasks * share / threads; task < tasks * (share + 1) / threads; ++task)
      run.update(task % p.batch, task / p.batch * vectors * kLanes);
  });
}

SSM_EXPORT int causal_conv1d_update(const ConvUpdate* problem) {
  return status_of([&] { update(*problem); });
}

}  // namespace ssm
