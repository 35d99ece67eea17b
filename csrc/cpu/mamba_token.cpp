// One token through a whole Mamba layer:
//
//   x, z = in_proj(token)      u = silu(conv(x))      low_rank, B, C = x_proj(u)
//   y = state update(u, dt_proj(low_rank), -exp(A_log), B, C, D, z)      out = out_proj(y)
//
// The time goes into reading each weight once. All that passes between the stages is float32.
#include "conv_update.h"
#include "exp2.h"
#include "state_update.h"
// The formulas need the lane type's functions first.
#include "../math/activations.h"

namespace ssm {

// What ssmkernels/ops/mamba_token/native.py packs. The parameters are contiguous.
struct MambaToken {
  int64_t threads, batch, features, channels, width, rank, size;
  Strided<3> conv_state, ssm_state;
  Strided<2> token, in_weight;
  Strided<1> in_bias;
  Strided<2> conv_weight;
  Strided<1> conv_bias;
  Strided<2> x_weight;
  Strided<1> x_bias;
  Strided<2> dt_weight;
  Strided<1> dt_bias;
  Strided<2> A_log;
  Strided<1> D;
  Strided<2> out_weight;
  Strided<1> out_bias;
  Strided<2> out;
};

namespace {

// Float32 (batch, columns), with each row padded to whole vectors.
class Activations {
  const int64_t stride_;
  const Scratch<Floats> data_;

 public:
  Activations(int64_t batch, int64_t columns) : stride_(ceil_div(columns, kLanes)), data_(batch * stride_) {}

  void fill(const Matrix& source) const { source.read(data_, stride_); }

  // From `column` on: as (batch, columns), (batch, 1, columns) and (batch, columns, 1).
  Strided<2> rows(int64_t column = 0) const { return view<2>(column, 1, 0); }
  Strided<3> one_head(int64_t column = 0) const { return view<3>(column, 0, 1); }
  Strided<3> one_token() const { return view<3>(0, 1, 0); }

 private:
  template <int Rank>
  Strided<Rank> view(int64_t column, int64_t second, int64_t third) const {
    float* first = reinterpret_cast<float*>(data_ + 0) + column;
    return {reinterpret_cast<char*>(first), DType::kFloat32, {stride_ * kLanes, second, third}};
  }
};

// From the last-level cache, four streams are read almost twice as fast as one. Prefetching adds nothing.
constexpr int kRowsAtOnce = 4;

// sums[i] gets the products of x with row i of `weight`, to be added over their lanes.
template <class Element>
SSM_INLINE void multiply_rows(const Element* weight, int64_t rows, int64_t columns, const float* x,
                              Floats* sums) {
  const Element* row[kRowsAtOnce];
  Floats sum[kRowsAtOnce] = {};
  SSM_UNROLL for (int i = 0; i < kRowsAtOnce; ++i) row[i] = weight + std::min<int64_t>(i, rows - 1) * columns;
  const auto add = [&](int64_t column, int64_t count) __attribute__((always_inline)) {
    const Floats factor = widen(x + column, count);
    SSM_UNROLL for (int i = 0; i < kRowsAtOnce; ++i) sum[i] += widen(row[i] + column, count) * factor;
  };
  int64_t column = 0;
  for (; column + kLanes <= columns; column += kLanes) add(column, kLanes);
  if (column < columns) add(column, columns - column);
  SSM_UNROLL for (int i = 0; i < kRowsAtOnce; ++i) sums[i] = sum[i];
}

// out = weight·x + bias for each row of the batch. A task owns a run of outputs.
void project(const MambaToken& p, const Strided<2>& weight, const Strided<1>& bias, int64_t outputs,
             int64_t inputs, const Strided<2>& x, const Strided<2>& out) {
  const int64_t threads = useful_threads(p.threads, p.batch * outputs * ceil_div(inputs, 8));
  const int64_t tiles = ceil_div(outputs, kLanes);
  with_element_type(weight.dtype, [&](auto element) {
    parallel_for(threads, tiles, [&](int64_t tile) {
      const int64_t first = tile * kLanes, count = std::min<int64_t>(kLanes, outputs - first);
      const auto* rows = reinterpret_cast<const decltype(element)*>(weight.data) + first * inputs;
      Floats offset = {};
      if (bias.data) bias.line(count, first).read(&offset, 0);
      for (int64_t row = 0; row < p.batch; ++row) {
        const float* factors = reinterpret_cast<float*>(x.at(row, 0));
        Floats sums[kLanes];
        for (int i = 0; i < kLanes; i += kRowsAtOnce) {
          const int64_t start = std::min<int64_t>(i, count - 1);
          multiply_rows(rows + start * inputs, count - start, inputs, factors, sums + i);
        }
        with_element_type(out.dtype, [&](auto result) {
          narrow(reinterpret_cast<decltype(result)*>(out.at(row, first)), sum_lanes_of_each(sums) + offset,
                 count);
        });
      }
    });
  });
}

// A = -exp(A_log)
void fill_rates(const MambaToken& p, Floats* A) {
  constexpr int64_t kRun = 1024;
  const int64_t total = p.channels * p.size;
  const Strided<1> A_log{p.A_log.data, p.A_log.dtype, {1}};
  parallel_for(useful_threads(p.threads, total / 8), ceil_div(total, kRun), [&](int64_t task) {
    const int64_t count = std::min(kRun, total - task * kRun);
    Floats* run = A + task * kRun / kLanes;
    A_log.line(count, task * kRun).read(run, 0);
    for (int64_t i = 0; i < ceil_div(count, kLanes); ++i) run[i] = -exp2(run[i] * kLog2E);
  });
}

// With an axis of size 1 for the head, before the last `Kept` axes.
template <int Kept, int Rank>
Strided<Rank + 1> with_head(const Strided<Rank>& tensor) {
  Strided<Rank + 1> result{tensor.data, tensor.dtype, {}};
  for (int axis = 0; axis < Rank; ++axis) result.strides[axis + (axis >= Rank - Kept)] = tensor.strides[axis];
  return result;
}

void decode(const MambaToken& p) {
  const int64_t batch = p.batch, channels = p.channels, selected = p.rank + 2 * p.size;
  const Activations token(batch, p.features), xz(batch, 2 * channels), u(batch, channels);
  const Activations selection(batch, selected), dt(batch, channels), y(batch, channels);
  const Scratch<Floats> rates(ceil_div(channels * p.size, kLanes));
  const Strided<3> A{reinterpret_cast<char*>(rates + 0), DType::kFloat32, {0, p.size, 1}};

  token.fill(p.token.rectangle(batch, p.features, 0, 0));
  project(p, p.in_weight, p.in_bias, 2 * channels, p.features, token.rows(), xz.rows());
  update({p.threads, batch, channels, p.width, batch, /*length=*/1, p.width, /*silu=*/true, p.conv_state,
          xz.one_token(), p.conv_weight, p.conv_bias, /*counts=*/{}, /*indices=*/{}, u.one_token()});
  project(p, p.x_weight, p.x_bias, selected, channels, u.rows(), selection.rows());
  project(p, p.dt_weight, {}, channels, p.rank, selection.rows(), dt.rows());
  fill_rates(p, rates);
  update({p.threads, batch, batch, /*heads=*/1, /*heads_per_group=*/1, channels, p.size, /*softplus=*/true,
          with_head<2>(p.ssm_state), u.one_head(), dt.one_head(), A, selection.one_head(p.rank),
          selection.one_head(p.rank + p.size), with_head<1>(p.D), xz.one_head(channels),
          with_head<1>(p.dt_bias),
          /*indices=*/{}, y.one_head()});
  project(p, p.out_weight, p.out_bias, p.features, channels, y.rows(), p.out);
}

}  // namespace

SSM_EXPORT int mamba_token(const MambaToken* problem) {
  return status_of([&] { decode(*problem); });
}

}  // namespace ssm
