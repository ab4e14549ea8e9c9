/* The register tile that products, convolutions and attention share, and the way out for its sums. */

enum { PANEL = VECTORS * LANES };

/* One step of a tile: row r of `sums` gains left[r * pitch] times the first `vectors` of `right`.
   Both counts must be constants, so that the sums stay in registers. */
INLINE void add_products(vector sums[ROWS][VECTORS], const real *left, int64_t pitch, const vector *right,
                         const int rows, const int vectors) {
  for (int r = 0; r < rows; r++)
    for (int v = 0; v < vectors; v++) sums[r][v] += left[r * pitch] * right[v];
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
  int64_t alike;                     /* a bit for each of `data` that is laid out as the result is */
} Ending;

/* Starts to fetch what `finish` will read and write for a tile, whose rows lie `pitch` apart. */
INLINE void expect_tile(char *const *data, const Ending *e, int64_t at, int64_t pitch) {
  for (uint64_t rest = e->alike; rest; rest &= rest - 1) {
    const stored *row = (const stored *)data[__builtin_ctzll(rest)] + at;
    for (int r = 0; r < ROWS; r++, row += pitch)
      for (int byte = 0; byte < PANEL * sizeof(stored); byte += 64) __builtin_prefetch((const char *)row + byte, 0, 2);
  }
}

/* Takes `count` finished sums, from element `at` of the result on. Gives 0, or a fault. */
INLINE int finish(char *const *data, const Ending *e, int64_t at, int64_t count, const real *sums) {
  if (e->epilogue) return ((Epilogue *)e->epilogue)(data, (const int64_t *)e + e->epilogue_params, at, count, sums);
  store_lanes((stored *)data[e->scratch - 1] + at, sums, count);
  return 0;
}
