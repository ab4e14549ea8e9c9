/* Scalar helpers for generated kernels, in what C and CUDA C++ share. The dialect defines INLINE,
   the integer types, the math library, a float's bits, the 16-bit floats, and float exp and erf. */

/* Rounds toward zero and sets the last bit if that lost anything. Rounding the result to 16 bits
   is then the same as rounding the double directly. */
INLINE float to_odd_float(double x) {
  const float nearest = x;
  return float_of((bits_of(nearest) - (fabs((double)nearest) > fabs(x))) | (nearest != x));
}

INLINE uint64_t integer_power(uint64_t base, uint64_t exponent) {
  uint64_t power = 1;
  for (; exponent; exponent >>= 1, base *= base) power *= exponent & 1 ? base : 1;
  return power;
}

/* Threefry-2x32, with 20 rounds. They are written out, so that a loop around them vectorises. */
#define MIX(bits) a += b, b = (b << bits | b >> (32 - bits)) ^ a
INLINE uint64_t threefry(uint64_t key, uint64_t counter) {
  const uint32_t k0 = key >> 32, k1 = key, k2 = k0 ^ k1 ^ 0x1bd11bda;
  uint32_t a = (uint32_t)(counter >> 32) + k0, b = (uint32_t)counter + k1;
  MIX(13), MIX(15), MIX(26), MIX(6), a += k1, b += k2 + 1;
  MIX(17), MIX(29), MIX(16), MIX(24), a += k2, b += k0 + 2;
  MIX(13), MIX(15), MIX(26), MIX(6), a += k0, b += k1 + 3;
  MIX(17), MIX(29), MIX(16), MIX(24), a += k1, b += k2 + 4;
  MIX(13), MIX(15), MIX(26), MIX(6), a += k2, b += k0 + 5;
  return (uint64_t)a << 32 | b;
}
#undef MIX

/* NumPy's power by a scalar, which for 0.5 is a square root. The two differ at -0 and -inf. A call
   under a condition would not vectorise, so those are mended around it. */
#define SCALAR_POWER(real, f)                                                          \
  INLINE real scalar_power##f(real base, real exponent) {                              \
    const int is_root = exponent == (real)0.5;                                         \
    const real power = pow##f(is_root & (base < 0) ? NAN : base, exponent);            \
    return copysign##f(power, is_root ? base : power);                                 \
  }
SCALAR_POWER(float, f)
SCALAR_POWER(double, )

/* Python's // and %, whose remainder has the divisor's sign. */
#define FLOOR_DIVISION(real, f)                                                        \
  INLINE real floor_remainder##f(real a, real b) {                                     \
    const real rest = fmod##f(a, b);                                                   \
    return rest == 0 ? copysign##f((real)0, b) : (rest < 0) != (b < 0) ? rest + b : rest;    \
  }                                                                                    \
  INLINE real floor_divide##f(real a, real b) {                                        \
    if (b == 0) return a / b;                                                          \
    const real rest = fmod##f(a, b);                                                   \
    const real quotient = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0));       \
    const real whole = floor##f(quotient);                                             \
    return quotient == 0 ? copysign##f((real)0, a / b) : whole + (quotient - whole > 0.5);   \
  }
FLOOR_DIVISION(float, f)
FLOOR_DIVISION(double, )

INLINE double inline_exp(double x) { return exp(x); }
INLINE double inline_erf(double x) { return erf(x); }
