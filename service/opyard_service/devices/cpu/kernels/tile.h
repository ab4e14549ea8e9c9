/* The register tile that products, convolutions and attention share, and the way out for its sums. */

enum { PANEL = VECTORS * LANES };

/* One step of a tile: row r of `sums` gains the word left[r * pitch] times the first `vectors` of
   `right`. The last three must be constants, so that the sums stay in registers. */
INLINE void step_tile(vector sums[ROWS][VECTORS], const real *left, int64_t pitch, const vector *right,
                      const int rows, const int vectors, const int is_x_left) {
#pragma GCC unroll 8
  for (int r = 0; r < rows; r++) {
    const vector word = broadcast(left + r * pitch);
#pragma GCC unroll 4
    for (int v = 0; v < vectors; v++) sums[r][v] = is_x_left ? add_dots(sums[r][v], word, right[v]) : add_dots(sums[r][v], right[v], word);
  }
}

/* A matrix product has x on the left. A convolution has its filters there. */
#define add_products(...) step_tile(__VA_ARGS__, 1)
#define add_filter_products(...) step_tile(__VA_ARGS__, 0)

/* Before pass `pass`, from time to time, moves partial sums into the totals that follow them.
   Before the last pass it moves them back. */
static void carry(real *partial, int64_t count, int64_t pass, int is_last) {
  if (ARE_INTEGERS || pass < CARRY || (pass % CARRY && !is_last)) return;
  double *total = (double *)(partial + count);
  for (int64_t i = 0; i < count; i++) {
    total[i] = (pass == CARRY ? 0 : total[i]) + partial[i];
    partial[i] = is_last ? total[i] : 0;
  }
}

static void __attribute__((noinline)) store_lanes(result *out, const real *lanes, int64_t width) {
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
    const result *row = (const result *)data[__builtin_ctzll(rest)] + at;
    for (int r = 0; r < ROWS; r++, row += pitch)
      for (int byte = 0; byte < PANEL * sizeof(result); byte += 64) __builtin_prefetch((const char *)row + byte, 0, 2);
  }
}

/* Takes `count` finished sums, from element `at` of the result on. Gives 0, or a fault. */
INLINE int finish(char *const *data, const Ending *e, int64_t at, int64_t count, const real *sums) {
  if (e->epilogue) return ((Epilogue *)e->epilogue)(data, (const int64_t *)e + e->epilogue_params, at, count, sums);
  store_lanes((result *)data[e->scratch - 1] + at, sums, count);
  return 0;
}
