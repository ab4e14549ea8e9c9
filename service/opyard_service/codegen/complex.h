/* Complex functions in which CuPy differs from NumPy, at zeros, at infinities or in accuracy. */

/* Smith's method, which neither overflows early nor turns a zero divisor into NaN. */
template <class R> INLINE complex<R> quotient(complex<R> x, complex<R> y) {
  const R a = x.real(), b = x.imag(), c = y.real(), d = y.imag();
  if (c == 0 && d == 0) return complex<R>(a / fabs(c), b / fabs(c));
  if (fabs(c) >= fabs(d)) return complex<R>(a + b * (d / c), b - a * (d / c)) / (c + d * (d / c));
  return complex<R>(a * (c / d) + b, b * (c / d) - a) / (d + c * (c / d));
}

/* Of an infinite number, where it points. Of any other, itself with zero for NaN. */
INLINE complex<double> boxed(complex<double> x) {
  const double a = x.real(), b = x.imag();
  if (isinf(a) || isinf(b))
    return complex<double>(copysign(1.0 * isinf(a), a), copysign(1.0 * isinf(b), b));
  return complex<double>(isnan(a) ? copysign(0.0, a) : a, isnan(b) ? copysign(0.0, b) : b);
}

/* As in C, where an infinity times a number is an infinity, even if parts of them are NaN. */
INLINE complex<double> product(complex<double> x, complex<double> y) {
  const complex<double> z = x * y;
  if (!isnan(z.real()) || !isnan(z.imag()) || !(isinf(x) || isinf(y))) return z;
  return boxed(x) * boxed(y) * (double)INFINITY;
}

/* An infinite part gives an infinite size, even beside a NaN. */
INLINE complex<double> natural_log(complex<double> x) {
  const complex<double> z = log(x);
  return isinf(x.real()) || isinf(x.imag()) ? complex<double>(INFINITY, z.imag()) : z;
}

/* A small whole power is a product, so that 1j ** 2 is just -1. */
template <class R> INLINE complex<R> complex_power(complex<R> x, complex<R> y) {
  const complex<R> zero(0), one(1);
  if (y == zero) return one;
  if (x == zero) return y.real() > 0 ? zero : complex<R>(NAN, NAN);
  if (y.imag() != 0 || !(fabs(y.real()) < 100) || y.real() != floor(y.real()))
    return complex<R>(exp(product(y, natural_log(x))));
  int rest = fabs(y.real());
  for (; rest % 2 == 0; rest /= 2) x *= x;
  /* Beyond the cube, NumPy starts from 1, which gives an infinity a NaN part. */
  complex<R> power = y.real() > 0 && y.real() <= 3 ? x : one * x;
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

/* Each part is scaled alone, so that an infinite one leaves the other as it is. */
INLINE complex<double> complex_log(complex<double> x, double base) {
  const complex<double> natural = natural_log(x);
  return complex<double>(natural.real() / log(base), natural.imag() / log(base));
}

INLINE complex<double> complex_expm1(complex<double> x) {
  const double a = x.real(), b = x.imag(), half = sin(b / 2);
  return complex<double>(expm1(a) * cos(b) - 2 * half * half, exp(a) * sin(b));
}
