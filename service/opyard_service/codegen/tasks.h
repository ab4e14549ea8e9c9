/* Runs a loop nest on the CPU's threads. The renderer gives `run_task`. */

INLINE int run_task(char *const *data, const Geometry *g, int64_t task, char *scratch);

int kernel(char *const *data, const int64_t *params, int threads) {
  const Geometry *g = (const Geometry *)params;
  int fault = 0;
#pragma omp parallel for num_threads(threads) schedule(dynamic) reduction(max : fault)
  for (int64_t first = 0; first < g->tasks; first += g->grain) {
    char *scratch = data[SCRATCH] + omp_get_thread_num() * g->scratch_bytes;
    for (int64_t task = first; task < least(first + g->grain, g->tasks); task++)
      fault = most(fault, run_task(data, g, task, scratch));
  }
  return fault;
}
