/* bfloat16 on a GPU. A value is held as the float that it equals. At two bytes an element, a kernel
   has about thirty instructions for each before it falls behind memory, so the commonest ops have
   forms that compute no more than their eight bits need. */

#if __CUDA_ARCH__ >= 800
/* These instructions work on a pair. Such a float is a pair too: the value, beside a zero. */
INLINE float round_bfloat16(float x) { uint32_t pair; asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(x), "f"(0.0f)); return float_of(pair); }
INLINE float fma_bfloat16(float a, float b, float c) { uint32_t pair; asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(bits_of(a)), "r"(bits_of(b)), "r"(bits_of(c))); return float_of(pair); }
INLINE float multiply_bfloat16(float a, float b) { return fma_bfloat16(a, b, float_of(0x80008000)); /* adding -0 changes nothing */ }
#else
INLINE float round_bfloat16(float x) { return x != x ? NAN : float_of((bits_of(x) + 0x7fff + (bits_of(x) >> 16 & 1)) & 0xffff0000); }
INLINE float fma_bfloat16(float a, float b, float c) { return round_bfloat16(fmaf(a, b, c)); }
INLINE float multiply_bfloat16(float a, float b) { return round_bfloat16(a * b); }
#endif
INLINE uint16_t to_bfloat16(float rounded) { return bits_of(rounded) >> 16; }
INLINE float from_bfloat16(uint16_t h) { return float_of((uint32_t)h << 16); }

/* Its error is 2^-22, and a normal quotient of two bfloat16s is at least 2^-17 from any tie. */
INLINE float divide_bfloat16(float a, float b) { asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return round_bfloat16(a); }

INLINE float exp_bfloat16(float x) { x *= 1.44269504f; asm("ex2.approx.f32 %0, %0;" : "+f"(x)); return round_bfloat16(x); }

/* An odd polynomial with a relative error of 5e-7, up to where erf rounds to 1. */
INLINE float erf_bfloat16(float x) {
  x = fabsf(x) > 2.25f ? copysignf(2.25f, x) : x;
  const float terms[] = {-5.84888994e-6f, 8.29490382e-5f, -7.54620938e-4f, 5.05817123e-3f,
                         -2.67062951e-2f, 0.112758383f, -0.376110703f, 1.12837863f};
  float sum = 1.93829919e-7f;
  UNROLLED (int i = 0; i < 8; i++) sum = fmaf(sum, x * x, terms[i]);
  return round_bfloat16(sum * x);
}
