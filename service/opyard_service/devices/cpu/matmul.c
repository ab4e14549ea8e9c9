/* A register-tiled matrix product over packed columns. The including source defines the types
   `stored` and `real`, LOAD and STORE between them, VECTOR_BYTES, and the tiling's constants. */

typedef real vector __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(real))));

enum { LANES = VECTOR_BYTES / sizeof(real), PANEL = VECTORS * LANES };

typedef struct {
  int64_t batches, k, n, row_stride, column_stride, depth, loops[];
} Packing;

/* Lays the right operand out as [batch][panel][k][PANEL], with the last panel padded by zeros. */
int pack(char *const *data, const int64_t *params, int threads) {
  const Packing *p = (const Packing *)params;
  const int64_t panels = (p->n + PANEL - 1) / PANEL;
#pragma omp parallel for num_threads(threads) schedule(static)
  for (int64_t task = 0; task < p->batches * panels; task++) {
    int64_t at;
    locate(task / panels, p->loops, p->depth, 1, &at);
    const int64_t first = task % panels * PANEL, width = least(PANEL, p->n - first);
    const stored *from = (const stored *)data[0] + at + first * p->column_stride;
    real *to = (real *)data[1] + task * p->k * PANEL;
    for (int64_t i = 0; i < p->k; i++, from += p->row_stride, to += PANEL) {
      if (width == PANEL && p->column_stride == 1) {
#pragma omp simd
        for (int j = 0; j < PANEL; j++) to[j] = LOAD(from[j]);
      } else {
        for (int j = 0; j < PANEL; j++) to[j] = j < width ? LOAD(from[j * p->column_stride]) : 0;
      }
    }
  }
  return 0;
}

typedef struct {
  const real *left, *right;
  int64_t depth;
  real *partial; /* this tile's sum over the blocks of k so far */
  int resumes, finishes;
  stored *out;
  int64_t out_stride, width;
} Tile;

static void __attribute__((noinline)) store_lanes(stored *out, const real *lanes, int64_t width) {
  for (int64_t j = 0; j < width; j++) out[j] = STORE(lanes[j]);
}

INLINE void multiply_tile(const Tile *t, const int rows) {
  vector sums[ROWS][VECTORS] = {0};
  const real *left = t->left;
  const vector *right = (const vector *)t->right;
#pragma GCC unroll 2
  for (int64_t i = 0; i < t->depth; i++, left++, right += VECTORS) {
    __builtin_prefetch(right + 32 * VECTORS);
    for (int r = 0; r < rows; r++)
      for (int v = 0; v < VECTORS; v++) sums[r][v] += left[r * PITCH] * right[v];
  }
#pragma GCC unroll 8
  for (int r = 0; r < rows; r++) {
    union { vector vectors[VECTORS]; real lanes[PANEL]; } row;
    vector *partial = (vector *)t->partial + r * VECTORS;
    for (int v = 0; v < VECTORS; v++) row.vectors[v] = t->resumes ? sums[r][v] + partial[v] : sums[r][v];
    stored *out = t->out + r * t->out_stride;
    if (!t->finishes) {
      for (int v = 0; v < VECTORS; v++) partial[v] = row.vectors[v];
    } else if (sizeof(stored) == sizeof(real) && t->width == PANEL) {
      for (int v = 0; v < VECTORS; v++) ((vector *)out)[v] = row.vectors[v];
    } else {
      store_lanes(out, row.lanes, t->width);
    }
  }
}

/* Each count of rows gets code of its own, so that all its sums stay in registers. */
static void __attribute__((noinline)) multiply_rows(const Tile *t, int64_t rows) {
  _Static_assert(ROWS == 6, "one case for each count of rows");
  switch (rows) {
    case 1: multiply_tile(t, 1); break;
    case 2: multiply_tile(t, 2); break;
    case 3: multiply_tile(t, 3); break;
    case 4: multiply_tile(t, 4); break;
    case 5: multiply_tile(t, 5); break;
    default: multiply_tile(t, 6);
  }
}

typedef struct {
  int64_t batches, m, k, n, row_stride, column_stride;
  int64_t height, span; /* the rows and columns of the result that one task makes */
  int64_t scratch_bytes, depth, loops[];
} Product;

/* Moves partial sums into the totals that follow them, and before the last block moves them back. */
static void carry(real *partial, int64_t count, int is_first, int is_last) {
  double *total = (double *)(partial + count);
  for (int64_t i = 0; i < count; i++) {
    total[i] = (is_first ? 0 : total[i]) + partial[i];
    partial[i] = is_last ? total[i] : 0;
  }
}

/* A thread's scratch holds its rows of the left operand, and then its tiles' partial sums. */
static void multiply_block(char *const *data, const Product *p, int64_t task, real *scratch) {
  const int64_t across = (p->n + p->span - 1) / p->span, down = (p->m + p->height - 1) / p->height;
  const int64_t batch = task / across / down;
  const int64_t top = task / across % down * p->height, rows = least(p->height, p->m - top);
  const int64_t first = task % across * p->span, end = least(first + p->span, p->n);
  int64_t at[2];
  locate(batch, p->loops, p->depth, 2, at);
  const stored *left = (const stored *)data[0] + at[0] + top * p->row_stride;
  stored *out = (stored *)data[2] + (batch * p->m + top) * p->n;
  real *partial = scratch + p->height * PITCH;

  for (int64_t k = 0; k < p->k; k += DEPTH) {
    const int64_t depth = least(DEPTH, p->k - k);
    const int is_last = k + DEPTH >= p->k;
    if (k >= CARRY && (k % CARRY == 0 || is_last)) carry(partial, p->height * p->span, k == CARRY, is_last);
    for (int64_t r = 0; r < rows; r++) {
      const stored *from = left + r * p->row_stride + k * p->column_stride;
      real *to = scratch + r * PITCH;
      if (p->column_stride == 1) {
#pragma omp simd
        for (int64_t i = 0; i < depth; i++) to[i] = LOAD(from[i]);
      } else {
        for (int64_t i = 0; i < depth; i++) to[i] = LOAD(from[i * p->column_stride]);
      }
    }
    for (int64_t column = first; column < end; column += PANEL) {
      for (int64_t r = 0; r < rows; r += ROWS) {
        const Tile tile = {
            .left = scratch + r * PITCH,
            .right = (const real *)data[4] + at[1] + column * p->k + k * PANEL,
            .depth = depth,
            .partial = partial + (column - first) * p->height + r * PANEL,
            .resumes = k > 0,
            .finishes = is_last,
            .out = out + r * p->n + column,
            .out_stride = p->n,
            .width = least(PANEL, p->n - column),
        };
        multiply_rows(&tile, rows - r);
      }
    }
  }
}

int multiply(char *const *data, const int64_t *params, int threads) {
  const Product *p = (const Product *)params;
  const int64_t tasks = p->batches * ((p->m + p->height - 1) / p->height) * ((p->n + p->span - 1) / p->span);
#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (int64_t task = 0; task < tasks; task++)
    multiply_block(data, p, task, (real *)(data[3] + omp_get_thread_num() * p->scratch_bytes));
  return 0;
}
