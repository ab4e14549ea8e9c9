/* Runs a loop nest on the CPU's threads. The renderer gives `run_task`. */

/* A reduction goes along its row LANES elements at a time. A sum of floats moves into doubles
   after each SHORT. */
enum { LANES = 16, SHORT = 8 * LANES, CACHED_ROW = 16384 };

#define EACH_LANE _Pragma("omp simd") for (int j = 0; j < LANES; j++)
#define BY_HALVES _Pragma("GCC unroll 4") for (int half = LANES / 2; half; half /= 2) for (int j = 0; j < half; j++)

/* An operand's step to the next row, if two rows fit in the cache. */
INLINE int64_t to_next_row(const Geometry *g, int operand) {
  return g->row_depth && g->lines == 1 && g->length <= CACHED_ROW ? line_loops(g)[operand - OPERANDS] : 0;
}

INLINE int run_task(char *const *data, const Geometry *g, int64_t task, char *scratch);

static int run_grain(char *const *data, const int64_t *params, int64_t grain, int thread) {
  const Geometry *g = (const Geometry *)params;
  char *scratch = data[SCRATCH] + thread * g->scratch_bytes;
  int fault = 0;
  for (int64_t task = grain * g->grain; task < least((grain + 1) * g->grain, g->tasks); task++)
    fault = most(fault, run_task(data, g, task, scratch));
  return fault;
}

int kernel(char *const *data, const int64_t *params, Scheduler *scheduler) {
  const Geometry *g = (const Geometry *)params;
  return scheduler->share(scheduler, run_grain, data, params, (g->tasks + g->grain - 1) / g->grain);
}
