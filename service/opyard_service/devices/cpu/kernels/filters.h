/* A tile of filters, packed as [depth][ROWS], times a panel of patches. */

typedef struct {
  const real *filters, *panel;
  int64_t depth;
  real *sums;
  int64_t pitch;
  const real *bias; /* in the first pass, which does not read `sums` */
} Tile;

INLINE void multiply_tile(const Tile *t, const int rows, const int vectors) {
  vector sums[ROWS][VECTORS] = {0};
#pragma GCC unroll 2
  for (int64_t i = 0; i < t->depth; i++) {
    __builtin_prefetch(t->filters + (i + 128) * ROWS);
    add_filter_products(sums, t->filters + i * ROWS, 1, (const vector *)(t->panel + i * PANEL), rows, vectors);
  }
  const real *bias = t->bias;
  real *to = t->sums;
  const int64_t pitch = t->pitch;
#pragma GCC unroll 8
  for (int r = 0; r < rows; r++, to += pitch)
#pragma GCC unroll 4
    for (int v = 0; v < vectors; v++) ((vector *)to)[v] = bias ? sums[r][v] + bias[r] : sums[r][v] + ((vector *)to)[v];
}

INLINE void multiply_vectors(const Tile *t, const int rows, int64_t width) {
  if (width <= LANES) multiply_tile(t, rows, 1);
  else if (VECTORS > 2 && width <= 2 * LANES) multiply_tile(t, rows, 2);
  else if (VECTORS > 3 && width <= 3 * LANES) multiply_tile(t, rows, 3);
  else multiply_tile(t, rows, VECTORS);
}

/* A count of rows that has no code of its own takes in some of the padding. */
static void __attribute__((noinline)) multiply_rows(const Tile *t, int64_t rows, int64_t width) {
  if (rows > 4) multiply_vectors(t, ROWS, width);
  else if (rows > 1) multiply_vectors(t, 4, width);
  else multiply_vectors(t, 1, width);
}
