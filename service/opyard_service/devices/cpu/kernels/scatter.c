/* Writes or combines values at the places that indices name. The values for one place go in their
   order on one thread, so threads share only the loops along which the result moves. */

enum { OUT, INDEX, VALUE, OPERANDS, TASKS_PER_THREAD = 4, LEAST_LANES = 64 };
enum { REPLACE, ADD, MULTIPLY, MAX, MIN };
enum { IS_SINGLE = IS_FLOAT && sizeof(stored) == 4 };

typedef struct { int64_t extent, step[OPERANDS]; } Loop;

typedef struct {
  int64_t values, reduce, widens, from_zero, size, threads;
  int64_t has_wide_indices, rank, coordinate_step;
  Loop turns, lanes; /* the innermost loop that stays at its places, and the one that moves on */
  int64_t outer, outer_depth, rounds, round_depth;
  int64_t tables[]; /* each indexed axis's length and stride, the outer loops, and those of rounds */
} Scatter;

enum { INDICES = 1 };
INLINE stored *result(char *const *data, const Scatter *s) { return (stored *)data[s->from_zero ? 2 : 3]; }
INLINE double *totals(char *const *data, const Scatter *s) { return (double *)data[s->from_zero ? 3 : 4]; }

/* Gives 0, or the number of the axis whose index is out of bounds. */
INLINE int find(const void *indices, const Scatter *s, const int64_t *tables, int64_t rank, int64_t at, int64_t *place) {
  *place = 0;
  for (int64_t axis = 0; axis < rank; axis++, at += s->coordinate_step) {
    int64_t index = s->has_wide_indices ? ((const int64_t *)indices)[at] : ((const int32_t *)indices)[at];
    index += index < 0 ? tables[2 * axis] : 0;
    if ((uint64_t)index >= (uint64_t)tables[2 * axis]) return axis + 1;
    *place += index * tables[2 * axis + 1];
  }
  return 0;
}

INLINE void combine(void *target, int64_t place, stored value, const int reduce, const int widens) {
  stored *out = (stored *)target + place;
  double *total = (double *)target + place;
  if (widens) *total = reduce == ADD ? *total + value : *total * value;
  else if (reduce == REPLACE) *out = value;
  else if (reduce == ADD) *out += value;
  else if (reduce == MULTIPLY) *out *= value;
  else if (value != value) *out = value;
  else *out = (reduce == MAX ? value > *out : value < *out) ? value : *out;
}

INLINE int run_turns(char *const *data, const Scatter *given, const int64_t *at, int64_t lanes, const int reduce, const int widens) {
  const Scatter s = *given; /* a copy, which no store can change */
  const int64_t table[] = {given->tables[0], given->tables[1]}, *by = s.turns.step, *across = s.lanes.step;
  const void *indices = data[INDICES];
  const stored *values = (const stored *)data[s.values] + at[VALUE];
  void *target = widens ? (void *)(totals(data, &s) + at[OUT]) : result(data, &s) + at[OUT];
  int64_t place, index = at[INDEX], fault;
  if (lanes == 1 && s.rank == 1) {
    for (int64_t turn = 0; turn < s.turns.extent; turn++, index += by[INDEX], values += by[VALUE]) {
      if (find(indices, &s, table, 1, index, &place)) return 1;
      combine(target, place, *values, reduce, widens);
    }
    return 0;
  }
  const int takes_rows = !across[INDEX] && across[OUT] == 1 && across[VALUE] == 1;
  for (int64_t turn = 0; turn < s.turns.extent; turn++, index += by[INDEX], values += by[VALUE]) {
    for (int64_t lane = 0; lane < (takes_rows ? 1 : lanes); lane++) {
      if ((fault = find(indices, &s, given->tables, s.rank, index + lane * across[INDEX], &place))) return fault;
      combine(target, place + lane * across[OUT], values[lane * across[VALUE]], reduce, widens);
    }
#pragma omp simd
    for (int64_t lane = 1; lane < (takes_rows ? lanes : 0); lane++) combine(target, place + lane, values[lane], reduce, widens);
  }
  return 0;
}

static int run_round(char *const *data, const Scatter *s, const int64_t *at, int64_t lanes) {
  switch (s->reduce) {
    case REPLACE: return run_turns(data, s, at, lanes, REPLACE, 0);
    case ADD: return run_turns(data, s, at, lanes, ADD, IS_SINGLE);
    case MULTIPLY: return run_turns(data, s, at, lanes, MULTIPLY, IS_SINGLE);
    case MAX: return run_turns(data, s, at, lanes, MAX, 0);
    default: return run_turns(data, s, at, lanes, MIN, 0);
  }
}

INLINE int64_t bands(const Scatter *s) { return least(s->outer, TASKS_PER_THREAD * s->threads); }
INLINE int64_t blocks(const Scatter *s) { return most(least(s->threads / s->outer, s->lanes.extent / LEAST_LANES), 1); }

static int scatter_part(char *const *data, const int64_t *params, int64_t task, int thread) {
  const Scatter *s = (const Scatter *)params;
  const int64_t *outer = s->tables + 2 * s->rank, *rounds = outer + s->outer_depth * (OPERANDS + 1);
  const int64_t band = task / blocks(s), block = task % blocks(s);
  const int64_t first = s->lanes.extent * block / blocks(s), end = s->lanes.extent * (block + 1) / blocks(s);
  int fault = 0;
  for (int64_t row = s->outer * band / bands(s), last = s->outer * (band + 1) / bands(s); row < last; row++) {
    int64_t start[OPERANDS], at[OPERANDS];
    locate(row, outer, s->outer_depth, OPERANDS, start);
    for (int64_t round = 0; round < s->rounds; round++) {
      locate(round, rounds, s->round_depth, OPERANDS, at);
      for (int i = 0; i < OPERANDS; i++) at[i] += start[i] + first * s->lanes.step[i];
      if ((fault = run_round(data, s, at, end - first))) return fault;
    }
  }
  return 0;
}

static int begin(char *const *data, const int64_t *params, int64_t part, int thread) {
  const Scatter s = *(const Scatter *)params;
  stored *out = result(data, &s);
  double *sums = totals(data, &s);
  for (int64_t i = s.size * part / s.threads, end = s.size * (part + 1) / s.threads; i < end; i++) {
    if (s.widens) sums[i] = s.from_zero ? 0 : out[i];
    else out[i] = 0;
  }
  return 0;
}

static int round_totals(char *const *data, const int64_t *params, int64_t part, int thread) {
  const Scatter s = *(const Scatter *)params;
  stored *out = result(data, &s);
  const double *sums = totals(data, &s);
  for (int64_t i = s.size * part / s.threads, end = s.size * (part + 1) / s.threads; i < end; i++) out[i] = sums[i];
  return 0;
}

int scatter(char *const *data, const int64_t *params, Scheduler *scheduler) {
  const Scatter *s = (const Scatter *)params;
  if (s->widens || s->from_zero) scheduler->share(scheduler, begin, data, params, s->threads);
  const int fault = scheduler->share(scheduler, scatter_part, data, params, bands(s) * blocks(s));
  if (s->widens && !fault) scheduler->share(scheduler, round_totals, data, params, s->threads);
  return fault;
}
