/* The register tile that products and convolutions share, and the way out for its sums. The
   including source defines the types `stored` and `real`, LOAD and STORE between them, the integer
   `bits` that is as wide as `real`, VECTOR_BYTES, and the tiling's constants. */

typedef real vector __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(real))));

enum { LANES = VECTOR_BYTES / sizeof(real), PANEL = VECTORS * LANES };

/* Memory to bring into the L2 cache, `pace` bytes for each step of a tile. */
typedef struct { const char *from; int64_t pace; } Ahead;

/* Adds to `sums` the product of a few rows, whose element [r][i] is left[r * pitch + i * step],
   and the first `vectors` of a panel that is `across` vectors wide. All five last arguments must be
   constants, so that the sums stay in registers. */
INLINE void accumulate(vector sums[ROWS][VECTORS], const real *left, const real *panel, Ahead ahead, int64_t depth,
                       const int pitch, const int step, const int rows, const int vectors, const int across) {
  const vector *right = (const vector *)panel;
#pragma GCC unroll 2
  for (int64_t i = 0; i < depth; i++, left += step, right += across) {
    /* Weights come from far away: a product's are its panels, and a convolution's its rows. */
    if (step > 1) __builtin_prefetch(left + 128 * step);
    else for (int line = 0; line < across * VECTOR_BYTES; line += 64) __builtin_prefetch((const char *)(right + 32 * across) + line);
    __builtin_prefetch(ahead.from + i * ahead.pace, 0, 2);
    for (int r = 0; r < rows; r++)
      for (int v = 0; v < vectors; v++) sums[r][v] += left[r * pitch] * right[v];
  }
}

/* One line of a panel that is `panel` wide, padded by zeros if only `width` elements are left. */
INLINE void pack_line(real *to, const stored *from, int64_t stride, int64_t width, const int panel) {
  if (width >= panel && stride == 1) {
#pragma omp simd
    for (int j = 0; j < panel; j++) to[j] = LOAD(from[j]);
    return;
  }
  for (int v = 0; v < panel / LANES; v++) ((vector *)to)[v] = (vector){0};
  for (int j = 0; j < least(width, panel); j++) to[j] = LOAD(from[j * stride]);
}

/* Before pass `pass`, from time to time, moves partial sums into the totals that follow them.
   Before the last pass it moves them back. */
static void carry(real *partial, int64_t count, int64_t pass, int is_last) {
  if (pass < CARRY || (pass % CARRY && !is_last)) return;
  double *total = (double *)(partial + count);
  for (int64_t i = 0; i < count; i++) {
    total[i] = (pass == CARRY ? 0 : total[i]) + partial[i];
    partial[i] = is_last ? total[i] : 0;
  }
}

static void __attribute__((noinline)) store_lanes(stored *out, const real *lanes, int64_t width) {
  for (int64_t j = 0; j < width; j++) out[j] = STORE(lanes[j]);
}

typedef int Epilogue(char *const *data, const int64_t *params, int64_t at, int64_t count, const void *sums);

/* What a kernel's parameters start with. */
typedef struct {
  int64_t epilogue, epilogue_params; /* its address or 0, and the index of its first parameter */
  int64_t scratch;                   /* in `data`, after the outputs and before the constant buffer */
} Ending;

/* Takes `count` finished sums, from element `at` of the result on. Gives 0, or a fault. */
INLINE int finish(char *const *data, const Ending *e, int64_t at, int64_t count, const real *sums) {
  if (e->epilogue) return ((Epilogue *)e->epilogue)(data, (const int64_t *)e + e->epilogue_params, at, count, sums);
  store_lanes((stored *)data[e->scratch - 1] + at, sums, count);
  return 0;
}
