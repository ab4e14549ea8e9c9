/* What every CUDA kernel starts with. It includes nothing, so NVRTC needs no toolkit. */
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long long int64_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned int uint32_t;
typedef unsigned long long uint64_t;

#define INLINE static __device__ __forceinline__
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fc00000)
#define UNROLLED _Pragma("unroll") for

INLINE uint32_t bits_of(float x) { return __float_as_uint(x); }
INLINE float float_of(uint32_t x) { return __uint_as_float(x); }
INLINE float choosef(int first, float a, float b) { return first ? a : b; }
INLINE double choose(int first, double a, double b) { return first ? a : b; }
INLINE float inline_expf(float x) { return expf(x); }
INLINE float inline_tanhf(float x) { return tanhf(x); }
INLINE float inline_erff(float x) { return erff(x); }

INLINE uint16_t to_float16(float x) { uint16_t h; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(x)); return h; }
INLINE float from_float16(uint16_t h) { float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(h)); return x; }
INLINE float round_float16(float x) { return from_float16(to_float16(x)); }

/* NVRTC has no -fwrapv. Hiding a result keeps it from reasoning that the result did not overflow. */
INLINE int32_t wrapped_int32(int32_t x) { asm("" : "+r"(x)); return x; }
INLINE int64_t wrapped_int64(int64_t x) { asm("" : "+l"(x)); return x; }
