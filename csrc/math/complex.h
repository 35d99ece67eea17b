// Complex arithmetic on any lane type.
//
// The headers in math/ ask their includer for SSM_INLINE and, on the lane type, for arithmetic, comparison,
// `?:`, splat, abs, at_least, at_most, power_of_two and kRoundingShift. cpu/lanes.h is one such set.
#pragma once

namespace ssm {

template <class T>
struct Complex {
  T re, im;
};

template <class T>
SSM_INLINE Complex<T> operator+(Complex<T> a, Complex<T> b) {
  return {a.re + b.re, a.im + b.im};
}

template <class T>
SSM_INLINE Complex<T> operator-(Complex<T> a, Complex<T> b) {
  return {a.re - b.re, a.im - b.im};
}

template <class T>
SSM_INLINE Complex<T> operator*(Complex<T> a, T factor) {
  return {a.re * factor, a.im * factor};
}

template <class T>
SSM_INLINE Complex<T> operator*(Complex<T> a, Complex<T> b) {
  return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}

// a·b + c in four fused multiply-adds.
template <class T>
SSM_INLINE Complex<T> mul_add(Complex<T> a, Complex<T> b, Complex<T> c) {
  return {a.re * b.re + (c.re - a.im * b.im), a.re * b.im + (c.im + a.im * b.re)};
}

template <class T>
SSM_INLINE Complex<T> conj(Complex<T> a) {
  return {a.re, -a.im};
}

// conj(a)·b
template <class T>
SSM_INLINE Complex<T> conj_mul(Complex<T> a, Complex<T> b) {
  return {a.re * b.re + a.im * b.im, a.re * b.im - a.im * b.re};
}

template <class T>
SSM_INLINE T squared_norm(Complex<T> a) {
  return a.re * a.re + a.im * a.im;
}

template <class T>
SSM_INLINE Complex<T> reciprocal(Complex<T> a) {
  // Scaled first, so that the squares neither overflow nor vanish.
  const T shrink = 1.0f / at_least(abs(a.re), abs(a.im));
  const Complex<T> unit = a * shrink;
  return conj(unit) * (shrink / squared_norm(unit));
}

template <class Mask, class T>
SSM_INLINE Complex<T> where(Mask condition, Complex<T> a, Complex<T> b) {
  return {condition ? a.re : b.re, condition ? a.im : b.im};
}

}  // namespace ssm
