/* Scalar helpers that several kernels use, in what C and CUDA C++ share. The dialect defines INLINE,
   the integer types, the math library, a float's bits, the 16-bit floats, and float exp, tanh and erf. */

/* Rounds toward zero and sets the last bit if that lost anything. Rounding the result to 16 bits
   is then the same as rounding the double directly. */
INLINE float to_odd_float(double x) {
  const float nearest = x;
  return float_of((bits_of(nearest) - (fabs((double)nearest) > fabs(x))) | (nearest != x));
}

#if defined __FP_FAST_FMA || defined __CUDACC__
INLINE float multiply_addf(float a, float b, float c) { return fmaf(a, b, c); }
INLINE double multiply_add(double a, double b, double c) { return fma(a, b, c); }
#else
INLINE float multiply_addf(float a, float b, float c) { return a * b + c; }
INLINE double multiply_add(double a, double b, double c) { return a * b + c; }
#endif

/* Before AVX-512, x86 converts only vectors of 32-bit integers. */
#if defined __x86_64__ && !defined __AVX512DQ__
INLINE double to_double(int64_t x) { return (int32_t)(x >> 32) * 0x1p32 + ((int32_t)(x ^ 0x80000000) + 0x1p31); }
#else
INLINE double to_double(int64_t x) { return x; }
#endif

/* Python's // and %, whose remainder has the divisor's sign. A quotient that is small enough to hold
   a fraction is at most one too large, and a fused multiply-add then leaves the exact rest. */
#define FLOOR_DIVISION(real, f)                                                                 \
  INLINE real rest##f##_general(real a, real b) { return fmod##f(a, b); }                       \
  INLINE int rest##f##_is_hard(real a, real b) {                                                \
    return (fabs##f(a / b) >= (sizeof a == 4 ? 0x1p23f : 0x1p52f)) | (fabs##f(b) == INFINITY);  \
  }                                                                                             \
  INLINE real rest##f##_quick(real a, real b) {                                                 \
    const real r = fma##f(-trunc##f(fabs##f(a / b)), fabs##f(b), fabs##f(a));                   \
    return copysign##f(r < 0 ? r + fabs##f(b) : r, a);                                          \
  }                                                                                             \
  WITH_QUICK_PATH(real, rest##f)                                                                \
  INLINE real floor_remainder##f(real a, real b) {                                              \
    const real r = rest##f(a, b);                                                               \
    return choose##f(r == 0, copysign##f(r, b), choose##f((r < 0) != (b < 0), r + b, r));       \
  }                                                                                             \
  INLINE real floor_divide##f(real a, real b) {                                                 \
    const real r = rest##f(a, b), exact = (a - r) / b - ((r != 0) & ((r < 0) != (b < 0)));      \
    const real whole = floor##f(exact), nearest = whole + (exact - whole > (real)0.5);          \
    return choose##f(b == 0, a / b, choose##f(exact == 0, copysign##f(exact, a / b), nearest)); \
  }

/* Vectors divide only floats, and doubles divide small integers exactly. Those are the low bits of a
   double near 0x1.8p52. The hardware traps on a zero divisor, and on the least integer over -1. */
#define INTEGER_DIVISION(type, name)                                                                              \
  INLINE int64_t name##_general(type a, type b) {                                                                 \
    if (b == 0 || (b < 0 && b + 1 == 0)) return b ? -(uint64_t)a : 0;                                             \
    return a / b - (a % b && (a < 0) != (b < 0));                                                                 \
  }                                                                                                               \
  INLINE int name##_is_hard(type a, type b) { return ((a < 0 ? ~a : a) | (b < 0 ? ~b : b)) >> 50 != 0; }          \
  INLINE int64_t name##_quick(uint64_t a, uint64_t b) {                                                           \
    union { uint64_t bits; double value; } zero = {0x4338000000000000}, x = {zero.bits + a}, y = {zero.bits + b}; \
    x.value = floor((x.value - zero.value) / (y.value - zero.value)) + zero.value;                                \
    return (x.bits - zero.bits) & -(uint64_t)(b != 0);                                                            \
  }                                                                                                               \
  WITH_QUICK_PATH(int64_t, name)

INLINE double inline_exp(double x) { return exp(x); }
INLINE double inline_tanh(double x) { return tanh(x); }
INLINE double inline_erf(double x) { return erf(x); }
