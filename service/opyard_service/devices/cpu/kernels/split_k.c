/* A product whose summed axis is far longer than the others, as in x.T @ x of a long table. Each
   task takes a band of that axis, and packs only the slice of it that it is about to multiply. */

typedef struct {
  int64_t length, stride; /* of the axis that the result keeps */
  int64_t step;           /* the stride of the summed axis */
} Side;

typedef struct {
  Ending ending;
  int64_t k, slice, bands, scratch_bytes;
  Side left, right;
} Product;

INLINE int64_t padded(const Side *s) { return (s->length + PANEL - 1) / PANEL * PANEL; }

/* Lays `depth` steps of an operand out as [panel][depth][PANEL]. */
static void pack(real *to, const stored *from, const Side *s, int64_t depth) {
  for (int64_t i = 0; i < depth; i++)
    for (int64_t j = 0; j < s->length; j += PANEL)
      pack_line(to + j * depth + i * PANEL, from + i * s->step + j * s->stride, s->length - j, s->stride, 1, 0, PANEL);
}

INLINE void add_tile(real *partial, int64_t pitch, const real *left, const real *right, int64_t depth, const int rows) {
  vector sums[ROWS][VECTORS] = {0};
#pragma GCC unroll 2
  for (int64_t i = 0; i < depth; i++) add_products(sums, left + i * PANEL, 1, (const vector *)(right + i * PANEL), rows, VECTORS);
#pragma GCC unroll 8
  for (int r = 0; r < rows; r++)
    for (int v = 0; v < VECTORS; v++) ((vector *)(partial + r * pitch))[v] += sums[r][v];
}

/* Then the panels below the diagonal are left out. */
INLINE int is_gram(char *const *data, const Product *p) {
  const Side a = p->left, b = p->right;
  return data[0] == data[1] && a.length == b.length && a.stride == b.stride && a.step == b.step;
}

/* A band's scratch holds its partial sums, their totals in doubles, and then its two slices. */
static int sum_band(char *const *data, const int64_t *params, int64_t band, int thread) {
  const Product *p = (const Product *)params;
  const int is_symmetric = is_gram(data, p);
  const int64_t m = padded(&p->left), n = padded(&p->right);
  const int64_t start = p->k * band / p->bands, end = p->k * (band + 1) / p->bands;
  real *partial = (real *)(data[p->ending.scratch] + band * p->scratch_bytes);
  real *left = (real *)((double *)(partial + m * n) + m * n);
  real *right = is_symmetric ? left : left + m * p->slice;
  for (int64_t i = 0; i < m * n; i++) partial[i] = 0;
  for (int64_t k = start, pass = 0; k < end; k += p->slice, pass++) {
    const int64_t depth = least(p->slice, end - k);
    carry(partial, m * n, pass, k + depth == end);
    pack(left, (const stored *)data[0] + k * p->left.step, &p->left, depth);
    if (!is_symmetric) pack(right, (const stored *)data[1] + k * p->right.step, &p->right, depth);
    for (int64_t column = 0; column < n; column += PANEL) {
      for (int64_t top = 0; top < (is_symmetric ? column + PANEL : m); top += PANEL) {
        const real *rows = left + top * depth, *panel = right + column * depth;
        real *corner = partial + top * n + column;
        int r = 0;
        for (; r + ROWS <= PANEL; r += ROWS) add_tile(corner + r * n, n, rows + r, panel, depth, ROWS);
        add_tile(corner + r * n, n, rows + r, panel, depth, PANEL % ROWS);
      }
    }
  }
  return 0;
}

static int sum_row(char *const *data, const int64_t *params, int64_t i, int thread) {
  const Product *p = (const Product *)params;
  const int64_t n = p->right.length, pitch = padded(&p->right);
  const int is_symmetric = is_gram(data, p);
  real sums[n];
  for (int64_t j = 0; j < n; j++) {
    const int64_t at = is_symmetric && j < i ? j * pitch + i : i * pitch + j;
    double total = 0;
    for (int64_t band = 0; band < p->bands; band++)
      total += ((const real *)(data[p->ending.scratch] + band * p->scratch_bytes))[at];
    sums[j] = total;
  }
  return finish(data, &p->ending, i * n, n, sums);
}

int multiply(char *const *data, const int64_t *params, Scheduler *scheduler) {
  const Product *p = (const Product *)params;
  scheduler->share(scheduler, sum_band, data, params, p->bands);
  return scheduler->share(scheduler, sum_row, data, params, p->left.length);
}
