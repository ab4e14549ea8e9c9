/* Runs a loop nest on the CPU's threads. The renderer gives the constants and `run_task`. */

typedef struct {
  int64_t tasks, grain, blocks, lines, length, scratch_bytes, row_depth, line_depth;
  int64_t step[OPERANDS];
  int64_t loops[]; /* those over rows, those over a row's lines, and then each table's axis */
} Geometry;

INLINE const int64_t *line_loops(const Geometry *g) { return g->loops + g->row_depth * (OPERANDS + 1); }
INLINE const int64_t *tables(const Geometry *g) { return line_loops(g) + g->line_depth * (OPERANDS + 1); }

INLINE int run_task(char *const *data, const Geometry *g, int64_t task, char *scratch);

int kernel(char *const *data, const int64_t *params, int threads) {
  const Geometry *g = (const Geometry *)params;
  int fault = 0;
#pragma omp parallel for num_threads(threads) schedule(dynamic) reduction(max : fault)
  for (int64_t first = 0; first < g->tasks; first += g->grain) {
    char *scratch = data[SCRATCH] + omp_get_thread_num() * g->scratch_bytes;
    for (int64_t task = first; task < least(first + g->grain, g->tasks); task++) {
      const int found = run_task(data, g, task, scratch);
      fault = found > fault ? found : fault;
    }
  }
  return fault;
}
