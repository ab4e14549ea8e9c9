/* What every CPU kernel starts with. <math.h> is left out, since reading it doubles a compile. */
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))
#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")

/* libmvec has all of these from glibc 2.35, on x86-64. Elsewhere they stay scalar. */
#if defined __x86_64__ && !defined __clang__ && __GLIBC__ == 2 && __GLIBC_MINOR__ >= 35
#define HAS_VECTOR_CALLS
#define VECTOR __attribute__((simd("notinbranch"), const))
#else
#define VECTOR
#endif
#define UNARY(how, name) how float name##f(float); how double name(double);
#define BINARY(how, name) how float name##f(float, float); how double name(double, double);
UNARY(, sqrt) UNARY(, fabs) UNARY(, floor) UNARY(, ceil) UNARY(, trunc) UNARY(, rint)
UNARY(, round) UNARY(, logb) UNARY(, lgamma) UNARY(, tgamma)
BINARY(, fmax) BINARY(, fmin) BINARY(, fdim) BINARY(, remainder) BINARY(, nextafter)
BINARY(, copysign) BINARY(, fmod) BINARY(VECTOR, pow) BINARY(VECTOR, atan2) BINARY(VECTOR, hypot)
UNARY(VECTOR, exp) UNARY(VECTOR, exp2) UNARY(VECTOR, expm1) UNARY(VECTOR, cbrt)
UNARY(VECTOR, log) UNARY(VECTOR, log2) UNARY(VECTOR, log10) UNARY(VECTOR, log1p)
UNARY(VECTOR, tan) UNARY(VECTOR, erf) UNARY(VECTOR, erfc)
UNARY(VECTOR, asin) UNARY(VECTOR, acos) UNARY(VECTOR, atan)
UNARY(VECTOR, sinh) UNARY(VECTOR, cosh) UNARY(VECTOR, tanh)
UNARY(VECTOR, asinh) UNARY(VECTOR, acosh) UNARY(VECTOR, atanh)
float fmaf(float, float, float);
double fma(double, double, double);

/* GCC would merge the sine and the cosine of one angle into a call that has no vector form. It does
   not know them by other names. */
#define RENAMED(real, name) VECTOR real library_##name(real) __asm__(LABEL(__USER_LABEL_PREFIX__) #name);
#define LABEL(prefix) QUOTED(prefix)
#define QUOTED(text) #text
RENAMED(float, sinf) RENAMED(double, sin) RENAMED(float, cosf) RENAMED(double, cos)
#define sinf library_sinf
#define sin library_sin
#define cosf library_cosf
#define cos library_cos

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }

/* Where each operand is at step `index` of nested loops. A loop is its extent, and then a stride
   for each operand. */
INLINE void locate(int64_t index, const int64_t *loops, int64_t depth, int operands, int64_t *at) {
  for (int operand = 0; operand < operands; operand++) at[operand] = 0;
  while (depth--) {
    const int64_t *loop = loops + depth * (operands + 1);
    int64_t step = index;
    if (depth) step = index % loop[0], index /= loop[0];
    for (int operand = 0; operand < operands; operand++) at[operand] += step * loop[operand + 1];
  }
}
