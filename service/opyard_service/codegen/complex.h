/* Complex functions in which CuPy differs from NumPy, at zeros, at infinities or in accuracy. */

/* Smith's method, which neither overflows early nor turns a zero divisor into NaN. */
template <class R> INLINE complex<R> quotient(complex<R> x, complex<R> y) {
  const R a = x.real(), b = x.imag(), c = y.real(), d = y.imag();
  if (c == 0 && d == 0) return complex<R>(a / fabs(c), b / fabs(c));
  if (fabs(c) >= fabs(d)) return complex<R>(a + b * (d / c), b - a * (d / c)) / (c + d * (d / c));
  return complex<R>(a * (c / d) + b, b * (c / d) - a) / (d + c * (c / d));
}

/* A small whole power is a product, so that 1j ** 2 is just -1. */
template <class R> INLINE complex<R> complex_power(complex<R> x, complex<R> y) {
  const complex<R> zero(0), one(1);
  if (y == zero) return one;
  if (x == zero) return y.real() > 0 ? zero : complex<R>(NAN, NAN);
  if (y.imag() != 0 || !(fabs(y.real()) < 100) || y.real() != floor(y.real()))
    return complex<R>(pow(complex<double>(x), complex<double>(y)));
  int rest = fabs(y.real());
  for (; rest % 2 == 0; rest /= 2) x *= x;
  complex<R> power = x;
  while (rest /= 2) {
    x *= x;
    if (rest % 2) power *= x;
  }
  return y.real() < 0 ? quotient(one, power) : power;
}

template <class R> INLINE complex<R> direction(complex<R> x) {
  const R a = x.real(), b = x.imag(), size = abs(x);
  if (isinf(a)) return isinf(b) ? complex<R>(NAN, NAN) : complex<R>(copysign((R)1, a), 0);
  if (isinf(b)) return complex<R>(0, copysign((R)1, b));
  return size == 0 ? complex<R>(0) : x / size;
}

INLINE complex<double> complex_expm1(complex<double> x) {
  const double a = x.real(), b = x.imag(), half = sin(b / 2);
  return complex<double>(expm1(a) * cos(b) - 2 * half * half, exp(a) * sin(b));
}
