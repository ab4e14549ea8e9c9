/* Scalar helpers that several kernels use, in what C and CUDA C++ share. The dialect defines INLINE,
   the integer types, the math library, a float's bits, the 16-bit floats, and float exp, tanh and erf. */

/* Rounds toward zero and sets the last bit if that lost anything. Rounding the result to 16 bits
   is then the same as rounding the double directly. */
INLINE float to_odd_float(double x) {
  const float nearest = x;
  return float_of((bits_of(nearest) - (fabs((double)nearest) > fabs(x))) | (nearest != x));
}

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
INLINE double inline_tanh(double x) { return tanh(x); }
INLINE double inline_erf(double x) { return erf(x); }
