/* A matrix product over packed columns. */

/* A matrix that is one vector wide or less has a panel of that width. */
INLINE int is_narrow(int64_t n) { return n <= LANES; }

typedef struct {
  int64_t batches, k, n, row_stride, column_stride, depth, loops[];
} Packing;

/* A panel has a line for each word of k. One of integers has another, with its columns' sums. So has
   one that is checked for tiny factors, with the answer. */
INLINE int64_t lines_of(int64_t k) { return words_of(k) + (ARE_INTEGERS || CHECKS_FOR_TINY); }

/* Lays the right operand out as [batch][panel][line][PANEL], with the last panel padded by zeros. */
static int pack_panel(char *const *data, const int64_t *params, int64_t task, int thread) {
  const Packing *p = (const Packing *)params;
  const int64_t panels = (p->n + PANEL - 1) / PANEL, first = task % panels * PANEL;
  const int64_t line = (is_narrow(p->n) ? LANES : PANEL) * GROUP;
  int64_t at;
  locate(task / panels, p->loops, p->depth, 1, &at);
  const stored_weight *from = (const stored_weight *)data[0] + at + first * p->column_stride;
  weight_factor *const panel = (weight_factor *)data[1] + task * lines_of(p->k) * line, *to = panel;
  for (int64_t left = p->k; left > 0; left -= GROUP, from += GROUP * p->row_stride, to += line) {
    if (is_narrow(p->n)) pack_line(to, from, p->n, p->column_stride, left, p->row_stride, LANES);
    else pack_line(to, from, p->n - first, p->column_stride, left, p->row_stride, PANEL);
  }
  for (int64_t column = 0; ARE_INTEGERS && column < line; column += LANES * GROUP) {
    vector sums = {0};
    for (const weight_factor *words = panel; words < to; words += line) sums = add_dots(sums, word_of(1), load_weights(words + column));
    *(vector *)(to + column) = sums;
  }
  if (CHECKS_FOR_TINY) *to = has_tiny((const x_factor *)panel, to - panel);
  return 0;
}

int pack(char *const *data, const int64_t *params, Scheduler *scheduler) {
  const Packing *p = (const Packing *)params;
  return scheduler->share(scheduler, pack_panel, data, params, p->batches * ((p->n + PANEL - 1) / PANEL));
}

enum { ONE_ROW_AHEAD = 6144 }; /* bytes */

/* Memory to bring into the L2 cache, `pace` bytes for each step of a tile. */
typedef struct { const char *from; int64_t pace; } Ahead;

typedef struct {
  const real *left;
  const weight_factor *right;
  Ahead ahead;
  int64_t left_pitch, depth;
  real *partial; /* this tile's sum over the blocks of k so far */
  int64_t pitch;
  int resumes, stores, streams;
  result *out;
  int64_t out_stride, width;
} Tile;

INLINE void multiply_tile(const Tile *t, const int rows, const int vectors, const int is_tiny) {
  vector sums[ROWS][VECTORS] = {0};
  const weight_factor *right = t->right;
  const int factors = vectors * LANES * GROUP, bytes = factors * sizeof *right;
#pragma GCC unroll 2
  for (int64_t i = 0; i < t->depth; i++, right += factors) {
    /* The hardware keeps up with one line for each step, but not with more. A single row has no
       arithmetic behind which to fetch, and gains only if its weights are too long for the caches. */
    for (int line = 0; rows > 1 && bytes > 64 && line < bytes; line += 64) __builtin_prefetch((const char *)(right + 32 * factors) + line);
    if (rows > 1) __builtin_prefetch(t->ahead.from + i * t->ahead.pace, 0, 2);
    for (int line = 0; rows == 1 && t->streams && line < bytes; line += 64) __builtin_prefetch((const char *)right + ONE_ROW_AHEAD + line);
    vector weights[VECTORS];
#pragma GCC unroll 4
    for (int v = 0; v < vectors; v++) weights[v] = load_weights(right + v * LANES * GROUP);
    if (!is_tiny) add_products(sums, t->left + i, t->left_pitch, weights, rows, vectors);
    else for (int v = 0; v < vectors; v++) sums[0][v] = add_halves(sums[0][v], broadcast(t->left + i), weights[v]);
  }
#pragma GCC unroll 8
  for (int r = 0; r < rows; r++) {
    union { vector vectors[VECTORS]; real lanes[PANEL]; } row;
    vector *partial = (vector *)(t->partial + r * t->pitch);
    for (int v = 0; v < vectors; v++) row.vectors[v] = t->resumes ? sums[r][v] + partial[v] : sums[r][v];
    result *out = t->out + r * t->out_stride;
    if (!t->stores) {
      for (int v = 0; v < vectors; v++) partial[v] = row.vectors[v];
    } else if (sizeof(result) == sizeof(real) && t->width == vectors * LANES) {
      for (int v = 0; v < vectors; v++) ((vector *)out)[v] = row.vectors[v];
    } else {
      store_lanes(out, row.lanes, t->width);
    }
  }
}

/* Each count of rows gets code of its own, so that all its sums stay in registers. */
INLINE void multiply_rows(const Tile *t, int64_t rows, const int vectors) {
  _Static_assert(ROWS == 6, "one case for each count of rows");
  switch (rows) {
    case 1: multiply_tile(t, 1, vectors, 0); break;
    case 2: multiply_tile(t, 2, vectors, 0); break;
    case 3: multiply_tile(t, 3, vectors, 0); break;
    case 4: multiply_tile(t, 4, vectors, 0); break;
    case 5: multiply_tile(t, 5, vectors, 0); break;
    default: multiply_tile(t, 6, vectors, 0);
  }
}

static void __attribute__((noinline)) multiply_wide(const Tile *t, int64_t rows) { multiply_rows(t, rows, VECTORS); }
static void __attribute__((noinline)) multiply_narrow(const Tile *t, int64_t rows) { multiply_rows(t, rows, 1); }

/* A row at a time, since this is rare. */
static void multiply_tiny(Tile t, int64_t rows, int is_narrow) {
  for (int64_t r = 0; r < least(rows, ROWS); r++, t.left += t.left_pitch, t.partial += t.pitch, t.out += t.out_stride) {
    if (is_narrow) multiply_tile(&t, 1, 1, 1);
    else multiply_tile(&t, 1, VECTORS, 1);
  }
}

typedef struct {
  Ending ending;
  ZeroPoints zero_points;
  int64_t batches, m, k, n, row_stride, column_stride;
  int64_t down, height, span; /* the tasks that share the rows evenly; and the most rows and columns of one */
  int64_t copies, copy_pitch; /* the left operand, unless it is read where it lies */
  int64_t pitch, scratch_bytes, depth, loops[];
} Product;

/* From the sums of these rows and columns. `totals` is the last line of their first panel. */
static void subtract_zero_points(char *const *data, const Product *p, const stored *left, int64_t rows, int64_t first,
                                 int64_t width, const real *totals, real *sums) {
  const real x0 = zero_of_x(data, &p->zero_points);
  real zeros[width], offsets[width];
  const int has_zeros = load_zeros_of_weights(zeros, data, &p->zero_points, first, width);
  for (int64_t column = 0; column < width; column += PANEL, totals += PANEL * lines_of(p->k))
    for (int64_t j = 0; j < least(PANEL, width - column); j++) offsets[column + j] = x0 * totals[j];
  for (int64_t r = 0; r < rows && (x0 || has_zeros); r++, left += p->row_stride, sums += p->pitch) {
    real total = 0;
    for (int64_t i = 0; has_zeros && i < p->k; i++) total += X_FACTOR(left[i * p->column_stride]) - x0;
#pragma omp simd
    for (int64_t j = 0; j < width; j++) sums[j] -= offsets[j] + total * zeros[j];
  }
}

/* A thread's scratch holds its copy of the left operand's rows, and then its tiles' partial sums. */
static int multiply_block(char *const *data, const int64_t *params, int64_t task, int thread) {
  const Product *p = (const Product *)params;
  real *scratch = (real *)(data[p->ending.scratch] + thread * p->scratch_bytes);
  const int64_t across = (p->n + p->span - 1) / p->span, down = p->down;
  const int64_t batch = task / across / down;
  const int64_t tiles = (p->m + ROWS - 1) / ROWS, band = task / across % down;
  const int64_t top = tiles * band / down * ROWS, rows = least(tiles * (band + 1) / down * ROWS, p->m) - top;
  const int64_t first = task % across * p->span, end = least(first + p->span, p->n);
  int64_t at[2];
  locate(batch, p->loops, p->depth, 2, at);
  const stored *left = (const stored *)data[0] + at[0] + top * p->row_stride;
  const weight_factor *panels = (const weight_factor *)data[p->ending.scratch + 1] + at[1] * GROUP;
  const int64_t words = words_of(p->k), of_a_column = lines_of(p->k) * GROUP;
  const int is_direct = !(ARE_INTEGERS || p->ending.epilogue);
  const int64_t corner = (batch * p->m + top) * p->n;
  real *partial = scratch + p->height * p->copy_pitch;
  const int64_t left_pitch = p->copies ? p->copy_pitch : p->row_stride / GROUP;

  /* A loop that multiplies one row by the same weights finds their last panels in the L1 cache. */
  static _Thread_local int was_forward;
  const int is_forward = rows > 1 || (was_forward = !was_forward);
  const int64_t last = first + (end - first - 1) / PANEL * PANEL;

  for (int64_t k = 0; k < words; k += DEPTH) {
    const int64_t depth = least(DEPTH, words - k);
    const int is_last = k + DEPTH >= words;
    carry(partial, p->height * p->pitch, k / DEPTH, is_last);
    if (p->copies) copy_rows((x_factor *)scratch, p->copy_pitch * GROUP, left + k * GROUP * p->column_stride, rows,
                             least(DEPTH * GROUP, p->k - k * GROUP), p->row_stride, p->column_stride);
    const real *lines = p->copies ? scratch : (const real *)left + k;
    int is_left_tiny = 0;
    for (int64_t r = 0; CHECKS_FOR_TINY && r < rows; r++) is_left_tiny |= has_tiny((const x_factor *)(lines + r * left_pitch), depth * GROUP);
    /* Each tile fetches its part of the panel that comes next. */
    const int64_t line = (is_narrow(p->n) ? LANES : PANEL) * GROUP, pace = line * sizeof *panels / ((rows + ROWS - 1) / ROWS);
    for (int64_t done = 0; first + done < end; done += PANEL) {
      const int64_t column = is_forward ? first + done : last - done;
      const weight_factor *right = panels + column * of_a_column + k * line;
      const weight_factor *next = column + PANEL < end ? right + PANEL * of_a_column
                                  : is_last            ? right + depth * line
                                                       : panels + first * of_a_column + (k + DEPTH) * line;
      const int is_tiny = CHECKS_FOR_TINY && (is_left_tiny || panels[column * of_a_column + words * line]);
      for (int64_t r = 0; r < rows; r += ROWS) {
        const Tile tile = {
            .left = lines + r * left_pitch,
            .left_pitch = left_pitch,
            .right = right,
            .ahead = {(const char *)next + r / ROWS * pace * depth, pace},
            .depth = depth,
            .partial = partial + r * p->pitch + column - first,
            .pitch = p->pitch,
            .resumes = k > 0,
            .stores = is_last && is_direct,
            .streams = words > DEPTH,
            .out = (result *)data[p->ending.scratch - 1] + corner + r * p->n + column,
            .out_stride = p->n,
            .width = least(PANEL, p->n - column),
        };
        if (is_last && rows > 1) expect_tile(data, &p->ending, corner + r * p->n + column, p->n);
        if (is_tiny) multiply_tiny(tile, rows - r, is_narrow(p->n));
        else (is_narrow(p->n) ? multiply_narrow : multiply_wide)(&tile, rows - r);
      }
    }
  }
  if (is_direct) return 0;
  if (ARE_INTEGERS) {
    const real *totals = (const real *)(panels + first * of_a_column) + words * (is_narrow(p->n) ? LANES : PANEL);
    subtract_zero_points(data, p, left, rows, first, end - first, totals, partial);
  }
  if (is_narrow(p->n)) { /* end to end, short rows fill the epilogue's vectors */
    for (int64_t r = 0; r < rows; r++) *(vector *)(scratch + r * p->n) = *(vector *)(partial + r * p->pitch);
    return finish(data, &p->ending, corner, rows * p->n, scratch);
  }
  int fault = 0;
  for (int64_t r = 0; r < rows; r++)
    fault = most(fault, finish(data, &p->ending, corner + r * p->n + first, end - first, partial + r * p->pitch));
  return fault;
}

int multiply(char *const *data, const int64_t *params, Scheduler *scheduler) {
  const Product *p = (const Product *)params;
  const int64_t tasks = p->batches * p->down * ((p->n + p->span - 1) / p->span);
  return scheduler->share(scheduler, multiply_block, data, params, tasks);
}
