// Small discrete Fourier transforms in registers, on any lane type: X[k] = Σ x[j] · e^(∓2πi jk/Radix).
//
// Every index and twiddle is fixed at compile time, so reordering costs nothing.
#pragma once

#include <utility>

#include "complex.h"

namespace ssm::fft {

// Unnormalised, in natural order on both sides. Radix is any product of 2, 3 and 5.
template <int Radix, bool Inverse, class T>
SSM_INLINE void dft(Complex<T> (&x)[Radix]);

namespace detail {

template <int Count>
using Indices = std::make_integer_sequence<int, Count>;

// cos(2π · numerator / denominator), by its series.
constexpr double cosine_of_turns(int numerator, int denominator) {
  const double angle = 6.283185307179586 * (numerator % denominator) / denominator;
  double sum = 1, term = 1;
  for (int n = 2; n < 60; n += 2) sum += term *= -angle * angle / (n * (n - 1));
  return sum;
}

// Device code may read these constants, but not call the function.
template <int K, int N, bool Inverse>
struct Root {
  static constexpr double kCos = cosine_of_turns(K, N);
  static constexpr double kSin = cosine_of_turns(4 * K + (Inverse ? 3 : 1) * N, 4 * N);
};

constexpr int power_in(int n, int prime) { return n % prime ? 1 : prime * power_in(n / prime, prime); }

template <int Radix>
struct Factors {
  static constexpr int kPrime = Radix % 2 == 0 ? 2 : Radix % 3 == 0 ? 3 : 5;
  static constexpr int kPower = power_in(Radix, kPrime);
};

}  // namespace detail

// x · e^(∓2πi K/N), for K ≥ 0. Quarter turns are free.
template <int K, int N, bool Inverse, class T>
SSM_INLINE Complex<T> rotated(Complex<T> x) {
  if constexpr (4 * K % N == 0) {
    constexpr int kQuarters = (Inverse ? 1 : 3) * (4 * K / N) % 4;
    const Complex<T> turned = kQuarters % 2 ? Complex<T>{-x.im, x.re} : x;
    return kQuarters < 2 ? turned : Complex<T>{-turned.re, -turned.im};
  } else {
    constexpr float kCos = detail::Root<K, N, Inverse>::kCos, kSin = detail::Root<K, N, Inverse>::kSin;
    return {x.re * kCos - x.im * kSin, x.im * kCos + x.re * kSin};
  }
}

namespace detail {

// a ± b · e^(∓2πi K/N). With the cosine taken out as a common factor, this is six fused multiply-adds.
template <int K, int N, bool Inverse, class T>
SSM_INLINE void butterfly(Complex<T> a, Complex<T> b, Complex<T>& sum, Complex<T>& difference) {
  if constexpr (4 * K % N == 0) {
    b = rotated<K, N, Inverse>(b);
    sum = a + b, difference = a - b;
  } else {
    using W = Root<K, N, Inverse>;
    constexpr float kCos = W::kCos, kTan = W::kSin / W::kCos;
    const T re = b.re - b.im * kTan, im = b.im + b.re * kTan;
    sum = {a.re + re * kCos, a.im + im * kCos}, difference = {a.re - re * kCos, a.im - im * kCos};
  }
}

template <bool Inverse, class T, int... K>
SSM_INLINE void by_halves(Complex<T>* x, std::integer_sequence<int, K...>) {
  constexpr int kHalf = sizeof...(K);
  Complex<T> even[] = {x[2 * K]...}, odd[] = {x[2 * K + 1]...};
  dft<kHalf, Inverse>(even), dft<kHalf, Inverse>(odd);
  (butterfly<K, 2 * kHalf, Inverse>(even[K], odd[K], x[K], x[K + kHalf]), ...);
}

// centre ± i · factor · side
template <class T>
SSM_INLINE void spread(Complex<T> centre, Complex<T> side, float factor, Complex<T>& plus,
                       Complex<T>& minus) {
  plus = {centre.re - side.im * factor, centre.im + side.re * factor};
  minus = {centre.re + side.im * factor, centre.im - side.re * factor};
}

template <class T>
SSM_INLINE Complex<T> add_scaled(Complex<T> a, Complex<T> b, float factor) {
  return {a.re + b.re * factor, a.im + b.im * factor};
}

template <bool Inverse, class T>
SSM_INLINE void dft3(Complex<T>* x) {
  constexpr float kSin = Root<1, 3, Inverse>::kSin;
  const Complex<T> sum = x[1] + x[2];
  spread(add_scaled(x[0], sum, -0.5f), x[1] - x[2], kSin, x[1], x[2]);
  x[0] = x[0] + sum;
}

template <bool Inverse, class T>
SSM_INLINE void dft5(Complex<T>* x) {
  using First = Root<1, 5, Inverse>;
  using Second = Root<2, 5, Inverse>;
  constexpr float kSin = First::kSin, kRatio = Second::kSin / First::kSin;
  constexpr float kHalfGap = (First::kCos - Second::kCos) / 2;
  const Complex<T> outer = x[1] + x[4], inner = x[2] + x[3], outer_gap = x[1] - x[4], inner_gap = x[2] - x[3];
  const Complex<T> sum = outer + inner, gap = outer - inner, centre = add_scaled(x[0], sum, -0.25f);
  x[0] = x[0] + sum;
  spread(add_scaled(centre, gap, kHalfGap), add_scaled(outer_gap, inner_gap, kRatio), kSin, x[1], x[4]);
  spread(add_scaled(centre, gap, -kHalfGap), add_scaled(inner_gap, outer_gap, -kRatio), kSin, x[3], x[2]);
}

// A transform of size A · B as B of size A and then A of size B. Where A and B have no common factor,
// Good's order of the indices leaves no twiddles between the two.
template <int A, int B, bool Inverse>
struct TwoSteps {
  static constexpr bool kCoprime = B % Factors<A>::kPrime != 0;

  template <int Column, class T, int... I>
  static SSM_INLINE void column(const Complex<T>* x, Complex<T> (&rows)[A][B],
                                std::integer_sequence<int, I...>) {
    Complex<T> line[] = {x[(B * I + (kCoprime ? A : 1) * Column) % (A * B)]...};
    dft<A, Inverse>(line);
    ((rows[I][Column] = rotated<kCoprime ? 0 : I * Column, A * B, Inverse>(line[I])), ...);
  }

  template <class T, int... Row, int... Column, int... K>
  static SSM_INLINE void run(Complex<T>* x, std::integer_sequence<int, Row...>,
                             std::integer_sequence<int, Column...>, std::integer_sequence<int, K...>) {
    Complex<T> rows[A][B];
    (column<Column>(x, rows, Indices<A>{}), ...);
    (dft<B, Inverse>(rows[Row]), ...);
    ((x[K] = rows[K % A][kCoprime ? K % B : K / A]), ...);
  }
};

}  // namespace detail

template <int Radix, bool Inverse, class T>
SSM_INLINE void dft([[maybe_unused]] Complex<T> (&x)[Radix]) {
  using namespace detail;
  constexpr int kPrime = Factors<Radix>::kPrime, kPower = Factors<Radix>::kPower;
  static_assert(Radix == 1 || kPower > 1, "the radix must be a product of 2, 3 and 5");
  if constexpr (Radix == 3) {
    dft3<Inverse>(x);
  } else if constexpr (Radix == 5) {
    dft5<Inverse>(x);
  } else if constexpr (kPrime == 2 && kPower == Radix) {
    by_halves<Inverse>(x, Indices<Radix / 2>{});
  } else if constexpr (Radix > 1) {
    constexpr int kFirst = kPower == Radix ? kPrime : kPower, kSecond = Radix / kFirst;
    TwoSteps<kFirst, kSecond, Inverse>::run(x, Indices<kFirst>{}, Indices<kSecond>{}, Indices<Radix>{});
  }
}

}  // namespace ssm::fft
