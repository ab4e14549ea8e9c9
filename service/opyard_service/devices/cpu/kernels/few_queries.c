/* Attention for too few queries to fill a vector, as when text is generated. Its time is that of
   reading the keys and the values, so each task reads one block of them for all the queries, and
   leaves a softmax of that block alone. Then the blocks of each query are merged in order. */

enum { KEYS = 64 }; /* of a block, as in attention.py */

typedef struct {
  OF_ANY_ATTENTION
  int64_t blocks, pitch, value_pitch; /* the widths, in whole vectors */
  int64_t scratch_bytes, parts_at, depth, loops[];
} Attention;

/* One query's weighted values in one block. They and `total` are relative to `largest`. */
typedef struct { real largest, total, unused[64 / sizeof(real) - 2], sums[]; } Part;

INLINE Part *part_of(char *const *data, const Attention *p, int64_t task, int64_t query) {
  return (Part *)(data[p->ending.scratch] + p->parts_at + (task * p->queries + query) * (sizeof(Part) + p->value_pitch * sizeof(real)));
}

typedef struct { const real *first; int64_t pitch; } Rows;

/* Rows of whole vectors: where they lie if they are such, and otherwise in `room`. */
static Rows rows_at(const stored *from, Steps steps, int64_t count, int64_t width, int64_t pitch, real *room) {
  if (sizeof(stored) == sizeof(real) && steps.column == 1 && width == pitch) return (Rows){(const real *)from, steps.row};
  for (int64_t r = 0; r < count && pitch; r++) *(vector *)(room + (r + 1) * pitch - LANES) = (vector){0};
  copy_rows(room, pitch, from, count, width, steps.row, steps.column);
  return (Rows){room, pitch};
}

#define FOLD(run) \
  _Pragma("GCC unroll 8") for (int j = 0; j < run && run < LANES; j++) \
    sums[j] = SHUFFLED(sums[j], sums[(j + run) % LANES], UPPER, run) + SHUFFLED(sums[j], sums[(j + run) % LANES], LOWER, run);

/* Lane j is the query times key j, or times the last of `count` keys. */
INLINE vector products(const real *query, const real *keys, int64_t pitch, int64_t count, int64_t width) {
  vector sums[LANES] = {0};
  for (int64_t column = 0; column < width; column += LANES) {
    const real *key = keys + column;
#pragma GCC unroll 16
    for (int j = 0; j < LANES; key += ++j < count ? pitch : 0) sums[j] += *(const vector *)(query + column) * *(const vector *)key;
  }
  FOLD(8) FOLD(4) FOLD(2) FOLD(1)
  return sums[0];
}

/* Turns one query's products into weights. It is `lead` keys ahead of the block's first. */
static void weigh(const Attention *p, real *scores, const real *masks, int64_t keys, int64_t lead, Part *part) {
  const vector hidden = -INFINITY - (vector){0}, filler = (real)p->filler - (vector){0};
  Lanes largest = {hidden}, total = {0};
  for (int64_t i = 0; i < keys; i += LANES) {
    vector score = *(vector *)(scores + i) * (real)p->scale;
    if (p->is_causal) score = chosen(LANE_NUMBERS > (bits)most(lead - i, -1), hidden, score);
    if (p->mask == BOOL_MASK) score = chosen(*(const vector *)(masks + i) == 0, filler, score);
    if (p->mask == FLOAT_MASK) score += *(const vector *)(masks + i);
    *(vector *)(scores + i) = score = chosen(LANE_NUMBERS < (bits)(keys - i), score, hidden);
    largest.vector = chosen(score > largest.vector, score, largest.vector);
  }
  real shift = -INFINITY, sum = 0;
#pragma omp simd reduction(max : shift)
  for (int j = 0; j < LANES; j++) shift = largest.lanes[j] > shift ? largest.lanes[j] : shift;
  part->largest = shift;
  shift = shift == -INFINITY ? 0 : shift;
  for (int64_t i = 0; i < keys; i += LANES)
    total.vector += *(vector *)(scores + i) = exponentials(*(vector *)(scores + i) - shift) * unit_for(p->keys);
#pragma omp simd reduction(+ : sum)
  for (int j = 0; j < LANES; j++) sum += total.lanes[j];
  part->total = sum;
}

INLINE void add_values(real *out, const real *weights, const real *values, int64_t pitch, int64_t keys, const int vectors) {
  vector sums[ROWS][VECTORS] = {0};
  for (int64_t i = 0; i < keys; i++) add_products(sums, weights + i, 0, (const vector *)(values + i * pitch), 1, vectors);
  for (int v = 0; v < vectors; v++) ((vector *)out)[v] = sums[0][v];
}

/* Starts to fetch `count` rows, so that memory is busy while the queries take their turns. */
INLINE void expect_rows(const stored *row, Steps steps, int64_t count, int64_t width) {
  for (int64_t r = 0; r < count && steps.column == 1; r++, row += steps.row)
    for (int64_t byte = 0; byte < width * sizeof(stored); byte += 64) __builtin_prefetch((const char *)row + byte, 0, 2);
}

/* A thread's scratch holds a block's masks, its scores, and any copies of the queries and of the
   keys or the values. */
static int attend_block(char *const *data, const int64_t *params, int64_t task, int thread) {
  const Attention *p = (const Attention *)params;
  real *masks = (real *)(data[p->ending.scratch] + thread * p->scratch_bytes), *scores = masks + KEYS;
  real *of_queries = scores + p->queries * KEYS, *room = of_queries + p->queries * p->pitch;
  const int64_t first = task % p->blocks * KEYS, count = least(KEYS, p->keys - first);
  int64_t at[4];
  locate(task / p->blocks, p->loops, p->depth, 4, at);
  const stored *k = (const stored *)data[K] + at[K] + first * p->steps[K].row;
  const stored *v = (const stored *)data[V] + at[V] + first * p->steps[V].row;

  const Rows queries = rows_at((const stored *)data[Q] + at[Q], p->steps[Q], p->queries, p->width, p->pitch, of_queries);
  const Rows keys = rows_at(k, p->steps[K], count, p->width, p->pitch, room);
  for (int64_t i = 0; i < count; i += LANES) {
    expect_rows(v + i * p->steps[V].row, p->steps[V], least(LANES, count - i), p->value_width);
    for (int64_t query = 0; query < p->queries; query++)
      *(vector *)(scores + query * KEYS + i) = products(queries.first + query * queries.pitch, keys.first + i * keys.pitch, keys.pitch, count - i, p->pitch);
  }

  const Rows values = rows_at(v, p->steps[V], count, p->value_width, p->value_pitch, room);
  const int64_t following = least(KEYS, p->keys - first - count), share = (following + p->queries - 1) / p->queries;
  for (int64_t query = 0; query < p->queries; query++) {
    expect_rows(k + (count + query * share) * p->steps[K].row, p->steps[K], share, p->width);
    const int64_t corner = at[MASK] + query * p->steps[MASK].row + first * p->steps[MASK].column;
    if (p->mask != NO_MASK && (!query || p->steps[MASK].row))
      for (int64_t i = 0; i < count; i++) masks[i] = mask_at(data[MASK], corner + i * p->steps[MASK].column, p->mask == BOOL_MASK);
    Part *part = part_of(data, p, task, query);
    real *weights = scores + query * KEYS;
    weigh(p, weights, masks, count, query - first, part);
    int64_t j = 0;
    for (; j + PANEL <= p->value_pitch; j += PANEL) add_values(part->sums + j, weights, values.first + j, values.pitch, count, VECTORS);
    for (; j < p->value_pitch; j += LANES) add_values(part->sums + j, weights, values.first + j, values.pitch, count, 1);
  }
  return 0;
}

/* What weights of zero make of the values: NaN in each column that is not all finite. */
static void weigh_by_zeros(char *const *data, const Attention *p, int64_t batch, double *sums) {
  int64_t at[4];
  locate(batch, p->loops, p->depth, 4, at);
  for (int64_t j = 0; j < p->value_width; j++) {
    const stored *value = (const stored *)data[V] + at[V] + j * p->steps[V].column;
    sums[j] = 0;
    for (int64_t i = 0; i < p->keys; i++, value += p->steps[V].row) sums[j] += LOAD(*value) * 0;
  }
}

/* In doubles, so that very many blocks do not drift. */
static int merge_blocks(char *const *data, const int64_t *params, int64_t batch, int thread) {
  const Attention *p = (const Attention *)params;
  double *sums = (double *)(data[p->ending.scratch] + thread * p->scratch_bytes);
  const int64_t first = batch * p->blocks, end = first + p->blocks;
  for (int64_t query = 0; query < p->queries; query++) {
    real largest = -INFINITY;
    for (int64_t task = first; task < end; task++) {
      const real own = part_of(data, p, task, query)->largest;
      largest = own > largest ? own : largest;
    }
    double total = 0;
    for (int64_t j = 0; j < p->value_pitch; j++) sums[j] = 0;
    for (int64_t task = first; task < end; task++) {
      const Part *part = part_of(data, p, task, query);
      const double fade = exponential(part->largest - (largest == -INFINITY ? 0 : largest));
      total += fade * part->total;
#pragma omp simd
      for (int64_t j = 0; j < p->value_pitch; j++) sums[j] += fade * part->sums[j];
    }
    if (total != total && p->zeros == ZEROS_FOR_ALL) weigh_by_zeros(data, p, batch, sums), total = 1;
    const double factor = total == 0 && p->zeros != ZEROS_FOR_NONE ? 1 : 1 / total;
    stored *out = (stored *)data[OUT] + (batch * p->queries + query) * p->value_width;
#pragma omp simd
    for (int64_t j = 0; j < p->value_width; j++) out[j] = STORE((real)(sums[j] * factor));
  }
  return 0;
}

int attention(char *const *data, const int64_t *params, Scheduler *scheduler) {
  const Attention *p = (const Attention *)params;
  scheduler->share(scheduler, attend_block, data, params, p->batches * p->blocks);
  return scheduler->share(scheduler, merge_blocks, data, params, p->batches);
}
