/* Attention, a panel of queries against a block of keys at a time, so that no more scores than
   those are ever stored. A query is a lane: its largest score and its sum need no fold across a
   vector, and the weights come out as the panel that the second product wants. */

typedef struct {
  OF_ANY_ATTENTION
  int64_t span, pass;                /* the queries of a task, and the keys of a pass */
  int64_t block, pitch, value_pitch; /* `pass`, with room for whole tiles; and the widths, for whole vectors */
  int64_t scratch_bytes, depth, loops[];
} Attention;

typedef struct { vector at[VECTORS]; } Line; /* one number for each query of a panel */

/* A panel's softmax so far. Its sums are relative to its largest score. */
typedef struct { Line largest, total; } Running;

typedef struct {
  real *keys, *values, *rows; /* copies, each row of which is padded to whole vectors */
  real *spoilt;               /* for each column of the values, what weights of zero make of it */
  Line *scores, *mask, *queries, *sums;
  Running *running;
} Scratch;

/* A panel's are followed by room for the rows that its last tile adds. */
INLINE Line *sums_of(const Attention *p, const Scratch *s, int64_t panel) { return s->sums + panel * (p->value_pitch + 3); }

/* attention.py reserves what this lays out. */
static Scratch laid_out(const Attention *p, char *memory) {
  Scratch s = {.keys = (real *)memory};
  s.values = s.keys + p->block * p->pitch;
  s.rows = s.values + p->block * p->value_pitch;
  s.spoilt = s.rows + PANEL * most(most(p->pitch, p->value_pitch), p->block);
  s.scores = (Line *)(s.spoilt + p->value_pitch);
  s.mask = s.scores + p->block;
  s.queries = s.mask + p->block;
  s.sums = s.queries + p->span / PANEL * p->pitch;
  s.running = (Running *)sums_of(p, &s, p->span / PANEL);
  return s;
}

#define EACH_VECTOR _Pragma("GCC unroll 4") for (int v = 0; v < VECTORS; v++)

INLINE void multiply_tile(Line *out, const Line *fade, const real *left, int64_t pitch, int64_t step,
                          const Line *right, int64_t depth, const int rows) {
  vector sums[ROWS][VECTORS] = {0};
#pragma GCC unroll 2
  for (int64_t i = 0; i < depth; i++) add_products(sums, left + i * step, pitch, right[i].at, rows, VECTORS);
#pragma GCC unroll 8
  for (int r = 0; r < rows; r++) EACH_VECTOR out[r].at[v] = fade ? out[r].at[v] * fade->at[v] + sums[r][v] : sums[r][v];
}

/* Line r of `out` becomes the sum of left[r * pitch + i * step] * right[i], plus its faded self.
   Tiles have six or four rows, so up to three more than `count` are read and written. */
INLINE void multiply(Line *out, int64_t count, const Line *fade, const real *left, int64_t pitch, int64_t step,
                     const Line *right, int64_t depth) {
  int64_t r = 0;
  for (; count - r > 8 || count - r == 6 || count - r == 5; r += 6) multiply_tile(out + r, fade, left + r * pitch, pitch, step, right, depth, 6);
  for (; r < count; r += 4) multiply_tile(out + r, fade, left + r * pitch, pitch, step, right, depth, 4);
}

/* Turns `rows` into `count` lines. Only its first `queries` rows are filled so far. */
static void to_lines(Line *lines, real *rows, int64_t pitch, int64_t queries, int64_t count) {
  for (int64_t i = queries * pitch; i < PANEL * pitch; i++) rows[i] = 0;
  transpose((real *)lines, PANEL, rows, pitch, PANEL, count);
}

/* A mask that is the same for every query has a number for each key, and not a line. */
INLINE void load_mask(const Attention *p, const Scratch *s, const char *memory, int64_t at, int64_t queries, int64_t keys, const int is_bool) {
  const Steps steps = p->steps[MASK];
  if (!steps.row) {
    for (int64_t i = 0; i < keys; i++) ((real *)s->mask)[i] = mask_at(memory, at + i * steps.column, is_bool);
    return;
  }
  for (int64_t r = 0; r < queries; r++, at += steps.row) {
    real *row = s->rows + r * p->block;
    if (steps.column == 1) {
#pragma omp simd
      for (int64_t i = 0; i < keys; i++) row[i] = mask_at(memory, at + i, is_bool);
    } else {
      for (int64_t i = 0; i < keys; i++) row[i] = mask_at(memory, at + i * steps.column, is_bool);
    }
  }
  to_lines(s->mask, s->rows, p->block, queries, keys);
}

/* Scales and masks the scores, and gives their largest. Key i is ahead of the queries whose lanes
   are below i - lead. */
INLINE Line finish_scores(const Attention *p, const Scratch *s, Line largest, int64_t keys, int64_t lead, const int kind) {
  const vector hidden = -INFINITY - (vector){0}, filler = (real)p->filler - (vector){0};
  const real scale = p->scale;
  const int has_lines = p->steps[MASK].row != 0;
  Line *const scores = s->scores, *const masks = s->mask;
  for (int64_t i = 0; i < keys; i++) EACH_VECTOR {
    const vector masked = has_lines ? masks[i].at[v] : broadcast((const real *)masks + i);
    vector score = scores[i].at[v] * scale;
    if (i > lead) score = chosen(LANE_NUMBERS < (bits)(i - lead - v * LANES), hidden, score);
    if (kind == BOOL_MASK) score = chosen(masked == 0, filler, score);
    if (kind == FLOAT_MASK) score += masked;
    scores[i].at[v] = score;
    largest.at[v] = chosen(score > largest.at[v], score, largest.at[v]);
  }
  return largest;
}

/* Turns the scores into weights, and gives the factor by which the earlier weights have shrunk.
   A NaN is never the largest, but it reaches the total. */
INLINE Line weigh(Line *scores, int64_t keys, Line largest, real unit, Running *running) {
  Line fade, shift, total = {0};
  EACH_VECTOR shift.at[v] = chosen(largest.at[v] == -INFINITY, (vector){0}, largest.at[v]);
  for (int64_t i = 0; i < keys; i++) EACH_VECTOR total.at[v] += scores[i].at[v] = exponentials(scores[i].at[v] - shift.at[v]) * unit;
  EACH_VECTOR {
    fade.at[v] = exponentials(running->largest.at[v] - shift.at[v]);
    running->total.at[v] = running->total.at[v] * fade.at[v] + total.at[v];
  }
  running->largest = largest;
  return fade;
}

/* Rounds the weights to bfloat16, with those of two keys in each word. */
INLINE void pair_weights(Line *weights, int64_t keys) {
  typedef uint32_t words __attribute__((vector_size(VECTOR_BYTES)));
  if (keys % 2) weights[keys] = (Line){0};
  for (int64_t i = 0; i < words_of(keys); i++) EACH_VECTOR {
    const words low = (words)weights[2 * i].at[v] + 0x8000, high = (words)weights[2 * i + 1].at[v] + 0x8000;
    weights[i].at[v] = (vector)(low >> 16 | (high & 0xffff0000));
  }
}

static void attend(const Attention *p, const Scratch *s, int64_t panel, int64_t keys, int64_t lead, int is_first) {
  Running *running = s->running + panel;
  multiply(s->scores, keys, 0, s->keys, p->pitch, 1, s->queries + panel * p->pitch, words_of(p->width));
  const Line largest = p->mask == FLOAT_MASK  ? finish_scores(p, s, running->largest, keys, lead, FLOAT_MASK)
                       : p->mask == BOOL_MASK ? finish_scores(p, s, running->largest, keys, lead, BOOL_MASK)
                                              : finish_scores(p, s, running->largest, keys, lead, NO_MASK);
  const Line fade = weigh(s->scores, keys, largest, unit_for(p->keys), running);
  if (GROUP > 1) pair_weights(s->scores, keys);
  multiply(sums_of(p, s, panel), p->value_width, is_first ? 0 : &fade, s->values, 1, p->value_pitch, s->scores, words_of(keys));
}

/* Zero times an infinite value is NaN, also for a key that a query does not see. Gives whether all
   the values so far are finite. */
static int note_spoilt(const Attention *p, const Scratch *s, int64_t keys) {
  for (int64_t column = 0; column < p->value_width; column += LANES) {
    mask is_spoilt = {0};
    for (int64_t i = 0; i < words_of(keys); i++)
      is_spoilt |= add_dots((vector){0}, *(const vector *)(s->values + i * p->value_pitch + column), (vector){0}) != 0;
    *(vector *)(s->spoilt + column) += chosen(is_spoilt, NAN - (vector){0}, (vector){0});
  }
  int are_finite = 1;
  for (int64_t j = 0; j < p->value_width; j++) are_finite &= s->spoilt[j] == 0;
  return are_finite;
}

static void store_panel(const Attention *p, const Scratch *s, int64_t panel, stored *out, int64_t queries) {
  transpose(s->rows, p->value_pitch, (real *)sums_of(p, s, panel), PANEL, p->value_width, PANEL);
  for (int64_t r = 0; r < queries; r++, out += p->value_width) {
    const real total = ((const real *)&s->running[panel].total)[r];
    const real factor = total == 0 && p->zeros != ZEROS_FOR_NONE ? 1 : 1 / total;
    const int is_dropped = total != total && p->zeros == ZEROS_FOR_ALL;
    const real *sums = s->rows + r * p->value_pitch;
#pragma omp simd
    for (int64_t j = 0; j < p->value_width; j++) out[j] = STORE(sums[j] * factor);
    if (is_dropped) store_lanes(out, s->spoilt, p->value_width);
  }
}

/* A word holds neighbours along the axis that is summed: the keys of V, and the width of the others. */
INLINE void copy_from(char *const *data, const Attention *p, const int64_t *at, int which, int64_t first, int64_t count, real *to) {
  const Steps steps = p->steps[which];
  const stored *from = (const stored *)data[which] + at[which] + first * steps.row;
  if (GROUP > 1 && which == V) {
    for (int64_t i = 0; i < count; i += GROUP, to += p->value_pitch)
      interleave_x((x_factor *)to, from + i * steps.row, p->value_width, steps.column, count - i, steps.row, 0);
  } else {
    copy_rows((x_factor *)to, (which == V ? p->value_pitch : p->pitch) * GROUP, from, count,
              which == V ? p->value_width : p->width, steps.row, steps.column);
  }
}

static int attend_span(char *const *data, const int64_t *params, int64_t task, int thread) {
  const Attention *p = (const Attention *)params;
  const Scratch s = laid_out(p, data[p->ending.scratch] + thread * p->scratch_bytes);
  const int64_t down = (p->queries + p->span - 1) / p->span, batch = task / down;
  const int64_t top = task % down * p->span, end = least(top + p->span, p->queries);
  int64_t at[4];
  locate(batch, p->loops, p->depth, 4, at);

  for (int64_t query = top, panel = 0; query < end; query += PANEL, panel++) {
    copy_from(data, p, at, Q, query, least(PANEL, end - query), s.rows);
    to_lines(s.queries + panel * p->pitch, s.rows, p->pitch, least(PANEL, end - query), words_of(p->width));
    EACH_VECTOR s.running[panel].largest.at[v] = -INFINITY - (s.running[panel].total.at[v] = (vector){0});
  }
  for (int64_t j = 0; j < p->value_width; j++) s.spoilt[j] = 0;

  for (int64_t key = 0; key < p->keys; key += p->pass) {
    const int64_t keys = least(p->pass, p->keys - key);
    copy_from(data, p, at, K, key, keys, s.keys);
    copy_from(data, p, at, V, key, keys, s.values);
    /* A float mask may put NaN among the hidden scores, so then none is left out. */
    int may_skip = p->is_causal && p->mask != FLOAT_MASK;
    if (may_skip || p->zeros == ZEROS_FOR_ALL) may_skip &= note_spoilt(p, &s, keys);
    for (int64_t query = top, panel = 0; query < end; query += PANEL, panel++) {
      const int64_t queries = least(PANEL, end - query), seen = may_skip ? least(keys, query + queries - key) : keys;
      if (seen <= 0) continue;
      const int64_t corner = at[MASK] + query * p->steps[MASK].row + key * p->steps[MASK].column;
      if (p->mask == BOOL_MASK) load_mask(p, &s, data[MASK], corner, queries, seen, 1);
      if (p->mask == FLOAT_MASK) load_mask(p, &s, data[MASK], corner, queries, seen, 0);
      attend(p, &s, panel, seen, p->is_causal ? query - key : seen, key == 0);
    }
  }

  stored *out = (stored *)data[OUT] + batch * p->queries * p->value_width;
  for (int64_t query = top, panel = 0; query < end; query += PANEL, panel++)
    store_panel(p, &s, panel, out + query * p->value_width, least(PANEL, end - query));
  return 0;
}

int attention(char *const *data, const int64_t *params, Scheduler *scheduler) {
  const Attention *p = (const Attention *)params;
  return scheduler->share(scheduler, attend_span, data, params, p->batches * ((p->queries + p->span - 1) / p->span));
}
