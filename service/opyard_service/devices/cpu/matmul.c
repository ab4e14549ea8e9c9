/* A matrix product over packed columns. */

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
  int64_t pitch;
  int resumes, stores;
  stored *out;
  int64_t out_stride, width;
} Tile;

INLINE void multiply_tile(const Tile *t, const int rows) {
  vector sums[ROWS][VECTORS] = {0};
  accumulate(sums, t->left, t->right, t->depth, PITCH, 1, rows, VECTORS);
#pragma GCC unroll 8
  for (int r = 0; r < rows; r++) {
    union { vector vectors[VECTORS]; real lanes[PANEL]; } row;
    vector *partial = (vector *)(t->partial + r * t->pitch);
    for (int v = 0; v < VECTORS; v++) row.vectors[v] = t->resumes ? sums[r][v] + partial[v] : sums[r][v];
    stored *out = t->out + r * t->out_stride;
    if (!t->stores) {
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
  Ending ending;
  int64_t batches, m, k, n, row_stride, column_stride;
  int64_t height, span; /* the rows and columns of the result that one task makes */
  int64_t pitch, scratch_bytes, depth, loops[];
} Product;

/* A thread's scratch holds its rows of the left operand, and then its tiles' partial sums. */
static int multiply_block(char *const *data, const Product *p, int64_t task, real *scratch) {
  const int64_t across = (p->n + p->span - 1) / p->span, down = (p->m + p->height - 1) / p->height;
  const int64_t batch = task / across / down;
  const int64_t top = task / across % down * p->height, rows = least(p->height, p->m - top);
  const int64_t first = task % across * p->span, end = least(first + p->span, p->n);
  int64_t at[2];
  locate(batch, p->loops, p->depth, 2, at);
  const stored *left = (const stored *)data[0] + at[0] + top * p->row_stride;
  const int64_t corner = (batch * p->m + top) * p->n;
  real *partial = scratch + p->height * PITCH;

  for (int64_t k = 0; k < p->k; k += DEPTH) {
    const int64_t depth = least(DEPTH, p->k - k);
    const int is_last = k + DEPTH >= p->k;
    carry(partial, p->height * p->pitch, k / DEPTH, is_last);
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
            .right = (const real *)data[p->ending.scratch + 1] + at[1] + column * p->k + k * PANEL,
            .depth = depth,
            .partial = partial + r * p->pitch + column - first,
            .pitch = p->pitch,
            .resumes = k > 0,
            .stores = is_last && !p->ending.epilogue,
            .out = (stored *)data[p->ending.scratch - 1] + corner + r * p->n + column,
            .out_stride = p->n,
            .width = least(PANEL, p->n - column),
        };
        multiply_rows(&tile, rows - r);
      }
    }
  }
  int fault = 0;
  for (int64_t r = 0; r < rows && p->ending.epilogue; r++)
    fault = most(fault, finish(data, &p->ending, corner + r * p->n + first, end - first, partial + r * p->pitch));
  return fault;
}

int multiply(char *const *data, const int64_t *params, int threads) {
  const Product *p = (const Product *)params;
  const int64_t tasks = p->batches * ((p->m + p->height - 1) / p->height) * ((p->n + p->span - 1) / p->span);
  int fault = 0;
#pragma omp parallel for num_threads(threads) schedule(dynamic) reduction(max : fault)
  for (int64_t task = 0; task < tasks; task++) {
    char *scratch = data[p->ending.scratch] + omp_get_thread_num() * p->scratch_bytes;
    fault = most(fault, multiply_block(data, p, task, (real *)scratch));
  }
  return fault;
}
