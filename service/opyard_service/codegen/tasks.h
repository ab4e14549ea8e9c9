/* Runs a loop nest on the CPU's threads. The renderer gives `run_task`, and PHASES.

   If rows are cut into parts, each sweep that folds takes two phases. In the first, each part leaves
   its accumulators in the scratch. In the second they meet, and take the place of the first part's. */

/* A sum of floats moves into doubles after SHORT steps of a lane, and any other starts anew after LONG. */
enum { SHORT = 8, LONG = 256, CACHED_ROW = 16384, WHOLE = -1 };

#define ALIGNED __attribute__((aligned(64)))
#define EACH(i, count) _Pragma("omp simd") for (int64_t i = 0; i < (count); i++)
#define BY_HALVES _Pragma("GCC unroll 4") for (int half = LANES / 2; half; half /= 2) for (int j = 0; j < half; j++)
#define PARTIAL(type, field, part) ((type *)(data[SCRATCH] + (((part) * g->units + unit) * FIELDS + (field)) * 8 * SLOTS))

/* An operand's step to the next row, if two rows fit in the cache. */
INLINE int64_t to_next_row(const Geometry *g, int operand) {
  return g->outer_depth && g->lines == 1 && g->length <= CACHED_ROW ? line_loops(g)[operand - OPERANDS] : 0;
}

INLINE int run_task(char *const *data, const Geometry *g, int64_t unit, int64_t part, int64_t phase, char *kept);

typedef struct { const Geometry *g; int64_t phase, tasks; } Phase;

static int run_grain(char *const *data, const int64_t *params, int64_t grain, int thread) {
  const Phase p = *(const Phase *)params;
  const Geometry *g = p.g;
  char *kept = data[SCRATCH] + thread * g->kept_bytes;
  int fault = 0;
  int64_t task = grain * g->grain, part = task < g->units ? 0 : task / g->units, unit = task - part * g->units;
  for (const int64_t end = least(task + g->grain, p.tasks); task < end; task++) {
    fault = most(fault, run_task(data, g, unit, part, p.phase, kept));
    if (++unit == g->units) unit = 0, part++;
  }
  return fault;
}

static int run_phase(char *const *data, Scheduler *scheduler, Phase p) {
  return scheduler->share(scheduler, run_grain, data, (const int64_t *)&p, (p.tasks + p.g->grain - 1) / p.g->grain);
}

int kernel(char *const *data, const int64_t *params, Scheduler *scheduler) {
  const Geometry *g = (const Geometry *)params;
  if (!PHASES || g->parts == 1) return run_phase(data, scheduler, (Phase){g, WHOLE, g->units * g->parts});
  int fault = 0;
  for (int64_t phase = 0; phase < PHASES; phase++)
    fault = most(fault, run_phase(data, scheduler, (Phase){g, phase, phase % 2 ? g->units : g->units * g->parts}));
  return fault;
}
