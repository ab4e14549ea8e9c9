/* The CPU's 16-bit floats, exp, tanh and erf. None of them branches, so loops vectorise. */

#ifdef __FP_FAST_FMAF
#define MULADD __builtin_fmaf
#else
#define MULADD(a, b, c) ((a) * (b) + (c))
#endif

INLINE uint32_t bits_of(float x) { union { float f; uint32_t u; } pun = {.f = x}; return pun.u; }
INLINE float float_of(uint32_t x) { union { uint32_t u; float f; } pun = {.u = x}; return pun.f; }

/* The compiler takes seconds to untangle a long chain of `?:`, and no time over these masks. */
INLINE uint32_t pick(int first, uint32_t a, uint32_t b) { return b ^ ((a ^ b) & -(uint32_t)first); }

/* With `?:`, one maximum of another becomes branches, and its loop no longer vectorises. */
INLINE float choosef(int first, float a, float b) { return float_of(pick(first, bits_of(a), bits_of(b))); }
INLINE double choose(int first, double a, double b) {
  union { double d; uint64_t u; } x = {a}, y = {b};
  y.u ^= (x.u ^ y.u) & -(uint64_t)first;
  return y.d;
}

/* Integers in the order of these floats, with both zeros alike, and NaN at one end. */
#define RANKED(real, f, width)                                                     \
  INLINE int##width##_t ranked##f(real x, const int is_nan_highest) {              \
    const union { real x; int##width##_t bits; } pun = {x + (real)0};              \
    const int##width##_t rank = pun.bits ^ (pun.bits >> (width - 1) & INT##width##_MAX); \
    return x == x ? rank : is_nan_highest ? INT##width##_MAX : INT##width##_MIN;   \
  }
RANKED(float, f, 32)
RANKED(double, , 64)

/* For each 16-bit float: the nearest of its values, still as a float, and its bits to and fro. */
INLINE float round_bfloat16(float x) {
  const uint32_t bits = bits_of(x), nearest_even = bits + 0x7fff + (bits >> 16 & 1);
  return float_of(pick(x != x, bits | 0x400000, nearest_even) & 0xffff0000);
}

INLINE uint16_t to_bfloat16(float x) { return bits_of(round_bfloat16(x)) >> 16; }
INLINE float from_bfloat16(uint16_t x) { return float_of((uint32_t)x << 16); }

INLINE float round_float16(float x) {
  /* Floats near `bias` are spaced as float16 is near x, so adding it rounds. */
  const int32_t exponent = bits_of(x) & 0x7f800000, low = exponent < 113 << 23 ? 113 << 23 : exponent;
  const float bias = float_of((low > 143 << 23 ? 143 << 23 : low) + (13 << 23));
  /* What float16 cannot hold overflows on the way up. */
  return copysignf((fabsf(x) + bias - bias) * 0x1p112f * 0x1p-112f, x);
}

INLINE uint16_t to_float16(float x) {
  const uint32_t bits = bits_of(x);
  const int32_t magnitude = bits & 0x7fffffff;
  /* Floats near 0.5 are spaced as float16's subnormals are, so this addition rounds to one. */
  const uint32_t subnormal = bits_of(float_of(magnitude) + 0.5f) - bits_of(0.5f);
  const uint32_t normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const uint32_t finite = pick(magnitude < 113 << 23, subnormal, normal);
  const uint32_t special = pick(magnitude > 0x7f800000, 0x7e00, 0x7c00);
  return (bits >> 16 & 0x8000) | pick(magnitude < 143 << 23, finite, special);
}

INLINE float from_float16(uint16_t x) {
  const int32_t magnitude = x & 0x7fff;
  const uint32_t normal = (magnitude << 13) + pick(magnitude >= 0x7c00, 224u << 23, 112u << 23);
  const uint32_t sign = (uint32_t)(x & 0x8000) << 16;
  return float_of(sign | pick(magnitude < 0x400, bits_of(magnitude * 0x1p-24f), normal));
}

/* The library's vector expf falls back to scalar code for the very negative scores that a mask
   makes, and a call spills every register. Here exp(x) is 2^n * exp(r) with |r| <= ln(2) / 2, and
   the polynomial is a minimax fit. The error is about 1 ulp. */
typedef struct { float rest; uint32_t exponent; } Power;

/* Gives exp(r) - 1, and n + bias in the low bits of the exponent. */
INLINE Power reduced_expf(float x, const int bias) {
  /* Adding this rounds to an integer. */
  const float magic = 0x1.8p23f + bias, shifted = MULADD(x, 1.44269504f, magic), n = shifted - magic;
  const float r = MULADD(n, -1.42860677e-6f, MULADD(n, -0.693145752f, x)), square = r * r;
  /* In pairs, since a loop's speed is set by how long one element takes from end to end. */
  const float high = MULADD(0.00138145592f, square, MULADD(0.00836873613f, r, 0.041668389f));
  const float p = MULADD(high, square, MULADD(0.166665211f, r, 0.49999994f));
  return (Power){MULADD(p, square, r), bits_of(shifted)};
}

INLINE float inline_expf(float x) {
  /* Two factors reach both the subnormals and infinity. */
  const Power p = reduced_expf(x, 254);
  const uint32_t half = p.exponent >> 1;
  const float first = float_of(half << 23), result = MULADD(p.rest, first, first) * float_of((p.exponent - half) << 23);
  return float_of(bits_of(x > 89.0f ? INFINITY : result) & -(uint32_t)!(x < -104.0f));
}

/* For x <= 0, or NaN. With no overflow to reach, the second factor is a constant. */
INLINE float exp_of_negativef(float x) {
  const Power p = reduced_expf(x, 127 + 64);
  const float first = float_of(p.exponent << 23);
  return float_of(bits_of(MULADD(p.rest, first, first) * 0x1p-64f) & -(uint32_t)!(x < -104.0f));
}

/* With e = exp(2|x|) - 1, it is e / (e + 2), within 3 ulp. Beyond 9.1, it rounds to 1. */
INLINE float inline_tanhf(float x) {
  const Power p = reduced_expf(2 * fabsf(x), 127);
  const float scale = float_of(p.exponent << 23), e = MULADD(p.rest, scale, scale - 1);
  return copysignf(choosef(fabsf(x) > 9.1f, 1, e / (e + 2)), x);
}

/* A minimax rational fit, within 6 ulp. Beyond 3.92, erf rounds to 1. */
INLINE float inline_erff(float x) {
  const float t = x * x;
  float p = MULADD(MULADD(2.04197454e-6f, t, 0.000284808048f), t, 0.0037795864f);
  p = MULADD(MULADD(MULADD(p, t, 0.0527902171f), t, 0.190783307f), t, 1.12837911f);
  float q = MULADD(MULADD(3.80040838e-5f, t, 0.00116520713f), t, 0.014997392f);
  q = MULADD(MULADD(MULADD(q, t, 0.114257306f), t, 0.502409995f), t, 1.0f);
  const float size = fabsf(x) * p / q;
  return copysignf((size > 1.0f) | (t > 15.37f) ? 1.0f : size, x);
}
