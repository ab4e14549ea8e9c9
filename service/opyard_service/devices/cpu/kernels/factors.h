/* The factors of a product. A word is as wide as a sum and holds GROUP factors, which are
   neighbours along the summed axis. One step of a tile takes a word of each row and column.

   factors.py defines the types `x_factor` and `weight_factor`, and X_FACTOR and WEIGHT_FACTOR, which
   make them from `stored` and `stored_weight`. Each instruction has a portable form too, so that any
   machine can test the layouts of the others. */

INLINE int64_t words_of(int64_t factors) { return (factors + GROUP - 1) / GROUP; }

/* Makes `width` words from elements that lie `stride` apart. A word's own lie `step` apart, and
   where only `count` of those are left, `fill` follows them. */
#define INTERLEAVE(name, factor, type, FACTOR)                                                                \
  INLINE void name(factor *restrict to, const type *restrict from, int64_t width, int64_t stride,             \
                   int64_t count, int64_t step, factor fill) {                                                \
    if (stride == 1 && (GROUP == 1 || count >= GROUP)) {                                                      \
      _Pragma("omp simd") for (int64_t j = 0; j < width; j++)                                                 \
        for (int g = 0; g < GROUP; g++) to[j * GROUP + g] = FACTOR(from[j + g * step]);                       \
      return;                                                                                                 \
    }                                                                                                         \
    for (int g = 0; g < GROUP; g++)                                                                           \
      for (int64_t j = 0; j < width; j++) to[j * GROUP + g] = !g || g < count ? FACTOR(from[j * stride + g * step]) : fill; \
  }
INTERLEAVE(interleave_x, x_factor, stored, X_FACTOR)
INTERLEAVE(interleave_weights, weight_factor, stored_weight, WEIGHT_FACTOR)

/* One line of a panel that is `panel` words wide, padded by zeros if only `width` are left. */
INLINE void pack_line(weight_factor *to, const stored_weight *from, int64_t width, int64_t stride, int64_t count,
                      int64_t step, const int panel) {
  if (width >= panel && stride == 1) return interleave_weights(to, from, panel, 1, count, step, 0);
  for (int j = 0; j < panel * GROUP; j++) to[j] = 0;
  interleave_weights(to, from, least(width, panel), stride, count, step, 0);
}

/* Reads along whichever axis is contiguous. `pitch` counts factors. */
INLINE void copy_rows(x_factor *to, int64_t pitch, const stored *from, int64_t rows, int64_t columns, int64_t row_stride, int64_t column_stride) {
  for (int64_t r = 0; GROUP > 1 && columns % GROUP && r < rows; r++)
    for (int g = 0; g < GROUP; g++) to[r * pitch + columns / GROUP * GROUP + g] = 0;
  if (column_stride == 1) {
    for (int64_t r = 0; r < rows; r++)
#pragma omp simd
      for (int64_t i = 0; i < columns; i++) to[r * pitch + i] = X_FACTOR(from[r * row_stride + i]);
    return;
  }
  /* So few columns at a time that their lines stay in the cache, even if they share a set. */
  for (int64_t first = 0; first < columns; first += 8)
    for (int64_t r = 0; r < rows; r++)
#pragma GCC unroll 8
      for (int64_t i = first; i < least(first + 8, columns); i++) to[r * pitch + i] = X_FACTOR(from[r * row_stride + i * column_stride]);
}

/* A vector of packed weights, as `add_dots` takes it. */
INLINE vector load_weights(const weight_factor *from) {
#ifdef FLOATS_BY_HALVES
  typedef uint16_t halves __attribute__((vector_size(VECTOR_BYTES / 2), aligned(2)));
#if defined __AVX2__ && defined __F16C__ && (VECTOR_BYTES == 32 || (VECTOR_BYTES == 64 && defined __AVX512BW__))
  vector wide;
  if (HAS_FLOAT16_WEIGHTS) __asm__("vcvtph2ps %1, %0" : "=v"(wide) : "m"(*(const halves *)from));
  else __asm__("vpmovzxwd %1, %0\n\tvpslld $16, %0, %0" : "=v"(wide) : "m"(*(const halves *)from));
  return wide;
#else
  if (!HAS_FLOAT16_WEIGHTS) return (vector)(__builtin_convertvector(*(const halves *)from, mask) << 16);
#ifdef __aarch64__
  vector wide;
  __asm__("fcvtl %0.4s, %1.4h" : "=w"(wide) : "w"(*(const halves *)from));
  return wide;
#else
  Lanes wide;
#pragma omp simd
  for (int j = 0; j < LANES; j++) wide.lanes[j] = from_float16(from[j]);
  return wide.vector;
#endif
#endif
#else
  return *(const vector *)from;
#endif
}

/* The same word in every lane. */
INLINE vector broadcast(const real *word) {
  return GROUP > 1 ? (vector)(*(const bits __attribute__((may_alias, aligned(1))) *)word + (mask){0}) : *word - (vector){0};
}

/* A vector with this factor everywhere. */
INLINE vector word_of(x_factor factor) {
  union { x_factor factors[GROUP]; real word; } same;
  for (int g = 0; g < GROUP; g++) same.factors[g] = factor;
  return broadcast(&same.word);
}

/* The instruction for bfloat16 takes subnormals as zero, in its factors and in its sums. This form
   does not, and only a factor below 2^-56 can make the two differ in that. */
INLINE vector add_halves(vector sums, vector x, vector weights) {
  sums += (vector)((mask)x >> 16 << 16) * (vector)((mask)weights >> 16 << 16);
  return sums + (vector)((mask)x << 16) * (vector)((mask)weights << 16);
}

INLINE int has_tiny(const x_factor *factors, int64_t count) {
  uint16_t lowest = UINT16_MAX; /* less one, so that zero is the highest */
  for (int64_t i = 0; i < count; i++) {
    const uint16_t magnitude = ((uint16_t)factors[i] & 0x7fff) - 1;
    lowest = magnitude < lowest ? magnitude : lowest;
  }
  return lowest < ((127 - 56) << 7) - 1;
}

/* Each lane of `sums` gains the products of the factors in that lane's two words. */
INLINE vector add_dots(vector sums, vector x, vector weights) {
#if GROUP == 1
  sums += x * weights;
#elif defined BFLOAT16_PAIRS && defined __AVX512BF16__ && VECTOR_BYTES == 64
  __asm__("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(x), "v"(weights));
#elif defined BFLOAT16_PAIRS
  sums = add_halves(sums, x, weights);
#elif defined MIXED_QUADS && defined __AVX512VNNI__ && VECTOR_BYTES == 64
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(x), "v"(weights));
#elif defined MIXED_QUADS && defined __AVXVNNI__ && VECTOR_BYTES == 32
  __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(x), "x"(weights));
#elif defined SIGNED_QUADS && defined __aarch64__ && VECTOR_BYTES == 16
  __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(x), "w"(weights));
#elif defined INT16_PAIRS && ((defined __AVX2__ && VECTOR_BYTES == 32) || (defined __AVX512BW__ && VECTOR_BYTES == 64))
  vector products; /* in one statement, or GCC would make all the products first, and run out of registers */
  __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sums), "=&v"(products) : "v"(x), "v"(weights));
#else
  enum { BITS = 32 / GROUP, OF_X = (x_factor)-1 < 0 ? -1 : (x_factor)-1 };
  for (int above = 0; above < 32; above += BITS) sums += (x << above >> (32 - BITS) & OF_X) * (weights << above >> (32 - BITS));
#endif
  return sums;
}

/* Of a product of integers, whose `data` has them after its two operands. The tile multiplies the
   factors as they are, and what their zero points add is then taken off:
   sum((x - x0) * (w - w0)) = sum(x * w) - x0 * sum(w) - w0 * sum(x - x0). */
typedef struct { int64_t has_x, has_weight, step; } ZeroPoints;

INLINE x_factor zero_of_x(char *const *data, const ZeroPoints *z) {
  return ARE_INTEGERS ? X_FACTOR(z->has_x ? *(const stored *)data[2] : 0) : 0;
}

/* Those of `count` columns or filters from `first` on. Gives whether any is not zero. */
INLINE int load_zeros_of_weights(real *to, char *const *data, const ZeroPoints *z, int64_t first, int64_t count) {
  static const stored_weight none;
  const stored_weight *from = z->has_weight ? (const stored_weight *)data[3] + first * z->step : &none;
  bits any = 0;
  if (z->step == 1) {
    for (int64_t j = 0; j < count; j++) any |= (bits)(to[j] = WEIGHT_FACTOR(from[j]));
  } else {
    for (int64_t j = 0; j < count; j++) any |= (bits)(to[j] = WEIGHT_FACTOR(from[j * z->step]));
  }
  return any != 0;
}
